//! Generates verbs requests that are nearly valid, so that the fuzzer spends its input on the
//! deeper checks.

use abi::cast::low_u16;
use abi::verbs::{
    ATTR_MANDATORY, COMMAND_EXTENDED, ExtendedHeader, INLINE_LEN, IoctlAttr, IoctlHeader,
    WriteHeader,
};
use proxycore::schema::{
    AttrKind, CORE_IN, CORE_OUT, Driver, Payload, UHW_IN, UHW_OUT, WRITE_CMD, WriteCommand, methods,
};
use zerocopy::IntoBytes;

use crate::choices::Choices;

/// The address for the response of a written command.
const RESPONSE: u64 = 8;

fn any_command(choices: &mut Choices<'_>, driver: &Driver) -> &'static WriteCommand {
    choices.among(&driver.all_commands().collect::<Vec<_>>())
}

/// Generates the bytes of a payload, usually of a length that it allows.
fn content(choices: &mut Choices<'_>, payload: Payload) -> Vec<u8> {
    let len = match choices.byte() {
        0..160 => payload.min,
        160..224 => payload.size.min(payload.min + 256),
        224..250 => payload.min + usize::from(choices.byte()),
        250..254 => usize::from(choices.byte()),
        _ => usize::from(choices.word()),
    };
    let mut bytes = choices.sparse(len);
    for field in payload.fields {
        if choices.sometimes() {
            field.write(&mut bytes, choices.number());
        }
    }
    bytes
}

/// Generates an ioctl, as an address space that has the header at address 0.
pub fn ioctl(choices: &mut Choices<'_>, driver: &Driver) -> Vec<u8> {
    let command = choices.sometimes().then(|| any_command(choices, driver));
    let method = match command {
        Some(_) => &methods::INVOKE_WRITE,
        None => choices.among(&driver.all_methods().collect::<Vec<_>>()),
    };
    let data = driver.data_for(command.map_or(method.routing, |it| it.routing).verb);

    let mut args = Vec::new();
    for attr in driver.attrs(method) {
        let mut variant = 0;
        let payload = match (attr.kind, command) {
            (AttrKind::Enum(variants), _) => {
                variant = usize::from(choices.byte()) % variants.len();
                variants[variant]
            }
            (_, Some(command)) if attr.name == CORE_IN.name => command.request,
            (_, Some(command)) if attr.name == CORE_OUT.name => command.response,
            _ if attr.name == UHW_IN.name => data.input,
            _ if attr.name == UHW_OUT.name => data.output,
            _ => attr.payload,
        };
        let is_needed = attr.required || payload.min > attr.payload.min;
        let bytes = match command {
            Some(command) if attr.name == WRITE_CMD.name => {
                u64::from(command.number).to_le_bytes().to_vec()
            }
            _ if is_needed || choices.sometimes() => content(choices, payload),
            _ => continue,
        };
        args.push((attr, u8::try_from(variant).unwrap(), bytes));
    }

    let header = IoctlHeader::new(driver.id, method.object.id, method.id, args.len());
    let (mut table, mut buffers) = (header.as_bytes().to_vec(), Vec::<u8>::new());
    for (attr, elem_id, bytes) in args {
        let mut slot = IoctlAttr {
            attr_id: attr.id,
            len: low_u16(bytes.len() as u64),
            flags: choices.among(&[ATTR_MANDATORY, 0]),
            elem_id,
            ..IoctlAttr::default()
        };
        match attr.kind {
            AttrKind::Word | AttrKind::NewWord => slot.data = choices.number(),
            AttrKind::In | AttrKind::Enum(_) if bytes.len() <= INLINE_LEN => {
                slot.data.as_mut_bytes()[..bytes.len()].copy_from_slice(&bytes);
            }
            _ => {
                slot.data = u64::from(header.length) + buffers.len() as u64;
                buffers.extend(bytes);
            }
        }
        table.extend(slot.as_bytes());
    }
    choices.damage(&mut table);
    [table, buffers].concat()
}

/// Generates the bytes of a `write`, which hold a plain or an extended command.
pub fn write(choices: &mut Choices<'_>, driver: &Driver) -> Vec<u8> {
    let command = any_command(choices, driver);
    let data = driver.data_for(command.routing.verb);
    // A plain command counts its lengths in words of 4 bytes, and an extended one in words of 8.
    let word = if command.number & COMMAND_EXTENDED == 0 {
        4
    } else {
        8
    };
    let mut parts = [command.request, data.input, command.response, data.output]
        .map(|payload| content(choices, payload));
    for part in &mut parts {
        part.resize(part.len().next_multiple_of(word), 0);
    }
    let [core_in, driver_in, core_out, driver_out] = parts
        .each_ref()
        .map(|part| low_u16((part.len() / word) as u64));
    let response = if core_out + driver_out > 0 {
        RESPONSE
    } else {
        0
    };
    let header = |in_words, out_words| WriteHeader {
        command: command.number,
        in_words,
        out_words,
    };

    let mut bytes = if word == 8 {
        let second = ExtendedHeader {
            response,
            provider_in_words: driver_in,
            provider_out_words: driver_out,
            reserved: 0,
        };
        [header(core_in, core_out).as_bytes(), second.as_bytes()].concat()
    } else {
        if let (Some(first), 1..) = (parts[0].first_chunk_mut(), command.response.size) {
            *first = response.to_le_bytes();
        }
        // A plain command's count includes the two words of its header.
        let header = header(2 + core_in + driver_in, core_out + driver_out);
        header.as_bytes().to_vec()
    };
    bytes.extend(parts[..2].concat());
    choices.damage(&mut bytes);
    bytes
}
