//! Decodes the legacy commands that are sent by `write`.
//!
//! Each becomes the equivalent `INVOKE_WRITE` ioctl, so the kernel is only ever called in one way.

use zerocopy::FromBytes;

use super::transfer::{fetch, fetch_referents};
use super::{Rejected, check};
use crate::policy::Features;
use crate::schema::{
    CORE_IN, CORE_OUT, Driver, Field, MAX_LEN, UHW_IN, UHW_OUT, WRITE_CMD, WriteCommand, commands,
    methods,
};
use crate::{Arg, Call, CallerAccess, Failure};
use abi::verbs::{COMMAND_EXTENDED, ExtendedHeader, WriteHeader};

/// The body of a `write`, split into the part for the RDMA core and the part for the driver.
struct WriteParts<'a> {
    core_in: &'a [u8],
    driver_in: &'a [u8],
    /// The calling program's address for the response: `core_out` bytes, followed by `driver_out`
    /// bytes.
    response: u64,
    core_out: usize,
    driver_out: usize,
}

/// Decodes and checks the bytes of one `write` to a uverbs node.
pub fn write(
    driver: &'static Driver,
    features: &Features,
    access: &dyn CallerAccess,
    bytes: &[u8],
) -> Result<Call, Rejected> {
    let (header, body) = WriteHeader::read_from_prefix(bytes)
        .map_err(|_| Failure::invalid(format!("{} bytes are too few for a command", bytes.len())))
        .map_err(Rejected::of("write"))?;
    let command = check::command(driver, header.command.into()).map_err(Rejected::of("write"))?;
    let is_extended = command.number & COMMAND_EXTENDED != 0;
    let parts = if is_extended {
        split_extended(&header, body)
    } else {
        split_plain(command, &header, body)
    };
    parts
        .and_then(|parts| build_call(driver, features, access, command, &parts))
        .map_err(Rejected::of(command.name))
}

/// Splits a plain command. Its header counts 4-byte words, for the core and the driver together, so
/// the sizes in the schema, the allow-list of commands, say where the driver's parts start.
fn split_plain<'a>(
    command: &WriteCommand,
    header: &WriteHeader,
    body: &'a [u8],
) -> Result<WriteParts<'a>, Failure> {
    if usize::from(header.in_words) * 4 != size_of::<WriteHeader>() + body.len() {
        return Err(wrong_count());
    }
    let (response, out) = if command.response.size > 0 {
        let pointer = Field::new("response", 0, 8);
        (pointer.read(body), usize::from(header.out_words) * 4)
    } else {
        (0, 0)
    };
    let (core_in, core_out) = match command.has_driver_data {
        true => (
            command.request.size.min(body.len()),
            command.response.size.min(out),
        ),
        false => (body.len(), out),
    };
    let (core_in, driver_in) = body.split_at(core_in);
    Ok(WriteParts {
        core_in,
        driver_in,
        response,
        core_out,
        driver_out: out - core_out,
    })
}

/// Splits an extended command, whose two headers give each part's length in 8-byte words.
fn split_extended<'a>(header: &WriteHeader, body: &'a [u8]) -> Result<WriteParts<'a>, Failure> {
    let (second, body) = ExtendedHeader::read_from_prefix(body).map_err(|_| wrong_count())?;
    let [core_in, driver_in, core_out, driver_out] = [
        header.in_words,
        second.provider_in_words,
        header.out_words,
        second.provider_out_words,
    ]
    .map(|words| usize::from(words) * 8);
    if core_in + driver_in != body.len() {
        return Err(wrong_count());
    }
    if second.reserved != 0 {
        return Err(Failure::invalid("a reserved field of the header is set"));
    }
    if (second.response == 0) != (core_out + driver_out == 0) {
        return Err(Failure::invalid(
            "the response's pointer and its length disagree",
        ));
    }
    let (core_in, driver_in) = body.split_at(core_in);
    Ok(WriteParts {
        core_in,
        driver_in,
        response: second.response,
        core_out,
        driver_out,
    })
}

fn wrong_count() -> Failure {
    Failure::invalid("the header's word counts do not add up to the bytes written")
}

/// Builds the `INVOKE_WRITE` call for a command, and checks it.
fn build_call(
    driver: &'static Driver,
    features: &Features,
    access: &dyn CallerAccess,
    command: &'static WriteCommand,
    parts: &WriteParts<'_>,
) -> Result<Call, Failure> {
    let WriteParts {
        core_in,
        driver_in,
        response,
        core_out,
        driver_out,
    } = *parts;
    if [core_in.len(), driver_in.len(), core_out, driver_out]
        .iter()
        .any(|len| *len > MAX_LEN)
    {
        return Err(Failure::invalid(format!(
            "a part is longer than {MAX_LEN} bytes"
        )));
    }
    // A `POST_SEND` with no work request is the doorbell by which a software device such as rxe
    // learns of new work. No library reads its response, so that is not copied, and this hot path
    // never touches the program's memory.
    let is_doorbell =
        command.number == commands::POST_SEND.number && core_in.len() == command.request.min;
    let output = |attr, len, offset| Arg {
        buffer: (!is_doorbell).then_some(response.wrapping_add(offset)),
        ..Arg::new(attr, vec![0; len])
    };
    let mut args = vec![
        Arg::with_value(&WRITE_CMD, command.number.into()),
        Arg::new(&CORE_IN, core_in.to_vec()),
        Arg::new(&UHW_IN, driver_in.to_vec()),
        output(&CORE_OUT, core_out, 0),
        output(&UHW_OUT, driver_out, core_out as u64),
    ];
    args.retain(|arg| !arg.bytes.is_empty());
    let mut call = Call {
        command: Some(command),
        ..Call::new(driver, &methods::INVOKE_WRITE, args)
    };
    check::lengths(&mut call, features)?;
    fetch(&mut call.args, access)?;
    check::contents(&mut call, features)?;
    fetch_referents(&mut call, access)?;
    Ok(call)
}
