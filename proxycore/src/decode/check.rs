//! The checks that both routes share: gates, lengths, and the rules on fields.

use crate::policy::Features;
use crate::schema::{
    Attr, CORE_IN, CORE_OUT, Command, Driver, Field, Kind, Payload, Place, Role, Then, UHW_IN,
    UHW_OUT,
};
use crate::{Call, Errno, Failure, Frame};
use abi::verbs::{COMMAND_EXTENDED, COMMAND_NUMBER};

pub(super) fn command(driver: &'static Driver, number: u64) -> Result<&'static Command, Failure> {
    if number & !u64::from(COMMAND_EXTENDED | COMMAND_NUMBER) != 0 {
        return Err(Failure::invalid(format!(
            "command {number:#x} has stray bits"
        )));
    }
    driver.command(number as u32).ok_or_else(|| {
        Failure::refused(
            Errno::EOPNOTSUPP,
            format!("command {number:#x} is not in the {} schema", driver.name),
        )
    })
}

pub(super) fn length(name: &str, len: usize, payload: &Payload) -> Result<(), Failure> {
    let Payload { min, max, .. } = *payload;
    if (min..=max).contains(&len) {
        return Ok(());
    }
    Err(Failure::invalid(format!(
        "{name} has {len} bytes, outside {min} to {max}"
    )))
}

/// What can be judged before any payload is read. Gives the generic attributes their payloads.
pub(super) fn lengths(call: &mut Call, features: &Features) -> Result<(), Failure> {
    let routing = call.routing();
    call.place = routing.place;
    if let Some((feature, errno)) = routing.needs {
        features.require(feature, errno)?;
    }
    if let Some(command) = call.command {
        for (attr, payload) in [(&CORE_IN, command.request), (&CORE_OUT, command.response)] {
            // Not a refusal: every `ibv_open_device` probes with an empty request, and expects this.
            resolve(call, attr, payload).map_err(|_| Errno::ENOSPC)?;
        }
    }
    if call.method.takes_driver_data() {
        let data = call.driver.data_for(routing.verb);
        resolve(call, &UHW_IN, data.input)?;
        resolve(call, &UHW_OUT, data.output)?;
    }
    for is_output in [false, true] {
        let side = call
            .args
            .iter()
            .filter(|arg| arg.attr.is_output() == is_output);
        if side.map(|arg| arg.bytes.len()).sum::<usize>() > Frame::PAYLOAD_LIMIT {
            return Err(Failure::invalid(format!(
                "its buffers exceed {} bytes",
                Frame::PAYLOAD_LIMIT
            )));
        }
    }
    Ok(())
}

fn resolve(call: &mut Call, attr: &Attr, payload: Payload) -> Result<(), Failure> {
    if let Some(arg) = call.arg_mut(attr) {
        arg.payload = payload;
    }
    length(attr.name, call.bytes(attr).len(), &payload)
}

pub(super) fn contents(call: &mut Call, features: &Features) -> Result<(), Failure> {
    for arg in call.args.iter().filter(|arg| !arg.attr.is_output()) {
        let unknown = arg.bytes.get(arg.payload.size..).unwrap_or_default();
        if !matches!(arg.attr.kind, Kind::Word) && unknown.iter().any(|byte| *byte != 0) {
            let reason = format!(
                "{} is not zero past the {} bytes that the schema knows",
                arg.attr.name, arg.payload.size
            );
            return Err(Failure::refused(Errno::EOPNOTSUPP, reason));
        }
        for field in arg.fields() {
            if judge(&field, &arg.bytes, features)? == Place::Delegate {
                call.place = Place::Delegate;
            }
        }
    }
    call.routing()
        .check
        .map_or(Ok(()), |check| check(call, features))
}

/// Applies a field's rules, and says where the call must run on its account.
fn judge(field: &Field, bytes: &[u8], features: &Features) -> Result<Place, Failure> {
    // The kernel would fill the rest with zeros, and use a number or pointer that we never translated.
    if matches!(field.role, Role::Descriptor | Role::OutPointer(_)) && field.end() > bytes.len() {
        return Err(Failure::invalid(format!("{} is cut short", field.name)));
    }
    let value = field.read(bytes);
    let pins = matches!(field.role, Role::Address | Role::RegionStart);
    let mut place = if pins { Place::Delegate } else { Place::Worker };
    for rule in field.rules.iter().filter(|rule| rule.when.holds(value)) {
        match rule.then {
            Then::Needs(feature) => features.require(feature, Errno::EOPNOTSUPP)?,
            Then::Refuse(errno) => {
                return Err(Failure::refused(
                    errno,
                    format!("{} may not be {value:#x}", field.name),
                ));
            }
            Then::Delegate => place = Place::Delegate,
        }
    }
    Ok(place)
}
