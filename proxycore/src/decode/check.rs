//! The checks that the `ioctl` and `write` routes share: features, lengths, and the rules on
//! fields.
//!
//! The schema is the allow-list of a driver's calls, and a feature is a switch in the sandbox's
//! policy. `CORE_*` attributes hold a legacy command's request and response, and `UHW_*` the
//! driver's own.

use crate::policy::Features;
use crate::schema::{
    Attr, AttrKind, CORE_IN, CORE_OUT, CallArgs, CallerNeeds, Driver, Field, FirmwareRule, Payload,
    Role, Then, UHW_IN, UHW_OUT, WriteCommand,
};
use crate::{Call, Errno, Failure, IoctlFrame};
use abi::cast::low_u32;
use abi::verbs::{COMMAND_EXTENDED, COMMAND_NUMBER};

/// Looks up a legacy command by its number in the driver's schema.
pub(super) fn command(
    driver: &'static Driver,
    number: u64,
) -> Result<&'static WriteCommand, Failure> {
    if number & !u64::from(COMMAND_EXTENDED | COMMAND_NUMBER) != 0 {
        return Err(Failure::invalid(format!(
            "command {number:#x} has stray bits"
        )));
    }
    driver.command(low_u32(number)).ok_or_else(|| {
        Failure::refused(
            Errno::EOPNOTSUPP,
            format!("command {number:#x} is not in the {} schema", driver.name),
        )
    })
}

/// Checks that `len` is a length that the payload may have.
pub(super) fn length(name: &str, len: usize, payload: &Payload) -> Result<(), Failure> {
    let Payload { min, max, .. } = *payload;
    if (min..=max).contains(&len) {
        return Ok(());
    }
    Err(Failure::invalid(format!(
        "{name} has {len} bytes, outside {min} to {max}"
    )))
}

/// Makes the checks that need none of the payloads' bytes: the operation's feature, and the
/// lengths. It also gives the generic attributes (`CORE_IN`, `UHW_IN` and so on) the payloads that
/// they have in this operation.
pub(super) fn lengths(call: &mut Call, features: &Features) -> Result<(), Failure> {
    let routing = call.routing();
    call.caller_needs = routing.caller_needs;
    if let Some((feature, errno)) = routing.feature {
        features.require(feature, errno)?;
    }
    if let Some(command) = call.command {
        for (attr, payload) in [(&CORE_IN, command.request), (&CORE_OUT, command.response)] {
            // A wrong length becomes a plain ENOSPC, as if from the kernel, so that it is not
            // logged: every `ibv_open_device` probes with an empty request, and expects ENOSPC.
            set_payload(call, attr, payload).map_err(|_| Errno::ENOSPC)?;
        }
    }
    if call.method.takes_driver_data() {
        let data = call.driver.data_for(routing.verb);
        set_payload(call, &UHW_IN, data.input)?;
        set_payload(call, &UHW_OUT, data.output)?;
    }
    for is_output in [false, true] {
        let side = call
            .args
            .iter()
            .filter(|arg| arg.attr.is_output() == is_output);
        if side.map(|arg| arg.bytes.len()).sum::<usize>() > IoctlFrame::PAYLOAD_LIMIT {
            return Err(Failure::invalid(format!(
                "its buffers exceed {} bytes",
                IoctlFrame::PAYLOAD_LIMIT
            )));
        }
    }
    Ok(())
}

/// Gives a generic attribute its payload, and checks its length. An absent one has length 0.
fn set_payload(call: &mut Call, attr: &Attr, payload: Payload) -> Result<(), Failure> {
    if let Some(arg) = call.arg_mut(attr) {
        arg.payload = payload;
    }
    length(attr.name, call.bytes(attr).len(), &payload)
}

/// Checks the bytes of every input, and adds to the call's needs what their values imply. Then it
/// runs the operation's own check, the driver's, and the rules on firmware commands.
pub(super) fn contents(call: &mut Call, features: &Features) -> Result<(), Failure> {
    for arg in call.args.iter().filter(|arg| !arg.attr.is_output()) {
        // A `Word` is exempt: its length on the wire is 0, but `bytes` holds its handle or
        // descriptor.
        let unknown = arg.bytes.get(arg.payload.size..).unwrap_or_default();
        if !matches!(arg.attr.kind, AttrKind::Word) && unknown.iter().any(|byte| *byte != 0) {
            let reason = format!(
                "{} is not zero past the {} bytes that the schema knows",
                arg.attr.name, arg.payload.size
            );
            return Err(Failure::refused(Errno::EOPNOTSUPP, reason));
        }
        for field in arg.fields() {
            call.caller_needs |= apply_rules(&field, &arg.bytes, features)?;
        }
    }
    let (routing, args) = (call.routing(), CallArgs(&call.args));
    let driver_check = call.driver.data_for(routing.verb).check;
    for check in routing.check.into_iter().chain(driver_check) {
        check(args, features)?;
    }
    FirmwareRule::check_all(call.driver.firmware, call.method.name, args, features)
}

/// Applies a field's rules, and returns what its value makes the call need of the caller.
fn apply_rules(field: &Field, bytes: &[u8], features: &Features) -> Result<CallerNeeds, Failure> {
    // A descriptor or pointer must be whole. The kernel would pad a partial one with zeros, and use
    // a value that we never translated.
    if matches!(field.role, Role::Descriptor | Role::OutPointer(_)) && field.end() > bytes.len() {
        return Err(Failure::invalid(format!("{} is cut short", field.name)));
    }
    let value = field.read(bytes);
    let mut needs = match field.role {
        Role::Address | Role::RegionStart => CallerNeeds::PINNING,
        _ => CallerNeeds::empty(),
    };
    for rule in field.rules.iter().filter(|rule| rule.when.holds(value)) {
        match rule.then {
            Then::NeedsFeature(feature) => features.require(feature, Errno::EOPNOTSUPP)?,
            Then::Refuse(errno) => {
                return Err(Failure::refused(
                    errno,
                    format!("{} may not be {value:#x}", field.name),
                ));
            }
            Then::NeedsCaller(more) => needs |= more,
        }
    }
    Ok(needs)
}
