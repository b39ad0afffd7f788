//! Formats a finished request as one line of a trace, with the fields that the schema, the
//! allow-list of calls, names.

use std::fmt;
use std::time::Duration;

use crate::schema::{CORE_IN, CORE_OUT, Field, Role, WRITE_CMD};
use crate::{Arg, Call, Caller, Failure, MmapArgs};

/// The request that a line of the trace describes.
#[derive(Clone, Copy)]
pub enum TraceSubject<'a> {
    /// A verbs call.
    Call(&'a Call),
    /// An `mmap` of the device.
    Mmap(&'a MmapArgs),
    /// A request of which only the name is known, such as an `open` or one that failed to decode.
    Named(&'static str),
    /// A request that has its own decoder, such as an rdma_cm command: its name and its arguments.
    Other(&'static str, &'a dyn fmt::Display),
}

impl TraceSubject<'_> {
    /// The name of the operation, for logs and counters.
    pub fn name(&self) -> &'static str {
        match self {
            TraceSubject::Call(call) => call.name(),
            TraceSubject::Mmap(_) => "mmap",
            TraceSubject::Named(name) | TraceSubject::Other(name, _) => name,
        }
    }
}

/// One finished request. It displays as `[tid] device NAME(inputs) -> {outputs} = result (place,
/// time)`.
///
/// The place is `delegate` for a call that needs a task standing in for the caller, `worker` for
/// one that the proxy makes itself, or `refused`.
pub struct TraceLine<'a> {
    /// The thread that made the request.
    pub caller: Caller,
    /// The name of the device.
    pub device: &'a str,
    /// The request.
    pub subject: TraceSubject<'a>,
    /// Why it failed, or `None` if it succeeded.
    pub failure: Option<&'a Failure>,
    /// How long the proxy took to serve it.
    pub took: Duration,
}

/// Returns an operation's name without its common prefix, such as `UVERBS_METHOD_`.
pub fn short_name(name: &'static str) -> &'static str {
    ["UVERBS_METHOD_", "IB_USER_VERBS_CMD_", "IB_USER_VERBS_"]
        .iter()
        .find_map(|prefix| name.strip_prefix(prefix))
        .unwrap_or(name)
}

impl fmt::Display for TraceLine<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = short_name(self.subject.name());
        write!(f, "[{}] {} {name}(", self.caller.tid, self.device)?;
        let mut needs_caller = false;
        match self.subject {
            TraceSubject::Call(call) => {
                needs_caller = call.needs_caller();
                write!(f, "{})", describe(call, |arg| !arg.attr.is_output()))?;
                let outputs = describe(call, |arg| {
                    arg.attr.is_output() && (self.failure.is_none() || arg.valid)
                });
                if !outputs.is_empty() {
                    write!(f, " -> {{{outputs}}}")?;
                }
            }
            TraceSubject::Mmap(map) => {
                needs_caller = true;
                write!(
                    f,
                    "length={} prot={:#x} flags={:#x} offset={:#x})",
                    map.length, map.protection, map.flags, map.offset
                )?;
            }
            TraceSubject::Named(_) => f.write_str(")")?,
            TraceSubject::Other(_, arguments) => write!(f, "{arguments})")?,
        }
        match self.failure {
            Some(failure) => write!(f, " = {failure}")?,
            None => f.write_str(" = ok")?,
        }
        let place = match self.failure {
            Some(Failure::Refused(_)) => "refused",
            _ if needs_caller => "delegate",
            _ => "worker",
        };
        write!(f, " ({place}, {} us)", self.took.as_micros())
    }
}

/// Formats the wanted arguments, and the known fields inside them, as `name=value` words.
fn describe(call: &Call, wanted: impl Fn(&Arg) -> bool) -> String {
    let mut words = Vec::new();
    for arg in &call.args {
        if !wanted(arg) || arg.is(&WRITE_CMD) {
            continue;
        }
        let (name, len) = (attr_name(call, arg), arg.bytes.len());
        let is_present = |field: &&Field| field.end() <= len && field.size > 0;
        let fields: Vec<_> = arg.payload.fields.iter().filter(is_present).collect();
        if let Some(whole) = arg.attr.as_field(len).filter(|_| arg.payload.max <= 8) {
            words.push(format!("{name}={}", value(&whole, arg)));
        } else if fields.is_empty() && !arg.is(&CORE_IN) && !arg.is(&CORE_OUT) {
            words.push(format!("{name}=[{len} bytes]"));
        }
        for field in fields {
            let name = field.name.strip_prefix("base.").unwrap_or(field.name);
            words.push(format!("{name}={}", value(field, arg)));
        }
    }
    words.join(" ")
}

/// The attribute's name in lower case, less the words that it shares with its method.
fn attr_name(call: &Call, arg: &Arg) -> String {
    let name = arg.attr.name;
    let name = name.split_once("_ATTR_").map_or(name, |(_, rest)| rest);
    let mut unused: Vec<_> = call.method.name.split('_').collect();
    let mut words: Vec<_> = name.split('_').collect();
    while words.len() > 1
        && let Some(shared) = unused.iter().position(|word| *word == words[0])
    {
        unused.remove(shared);
        words.remove(0);
    }
    words.join("_").to_lowercase()
}

/// Formats a field: counts and handles in decimal, addresses and flags in hexadecimal.
fn value(field: &Field, arg: &Arg) -> String {
    let value = field.read(&arg.bytes);
    match field.role {
        Role::NewDescriptor => "new".to_owned(),
        Role::Descriptor => field.read_i32(&arg.bytes).to_string(),
        Role::Plain
        | Role::Subject
        | Role::NewHandle
        | Role::Length
        | Role::Entries
        | Role::SendEntries
        | Role::Sges
        | Role::RegionLength
        | Role::Maximum(_) => value.to_string(),
        _ => format!("{value:#x}"),
    }
}
