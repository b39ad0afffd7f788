//! One decoded line per call.

use std::fmt;
use std::time::Duration;

use crate::schema::{CORE_IN, CORE_OUT, Field, Role, WRITE_CMD};
use crate::{Arg, Call, Caller, Failure, MmapArgs};

/// What a line is about.
#[derive(Clone, Copy)]
pub enum TraceSubject<'a> {
    Call(&'a Call),
    Mmap(&'a MmapArgs),
    /// Something that never became a call.
    Named(&'static str),
    /// A name, and its arguments as its own decoder shows them.
    Other(&'static str, &'a dyn fmt::Display),
}

impl TraceSubject<'_> {
    pub fn name(&self) -> &'static str {
        match self {
            TraceSubject::Call(call) => call.name(),
            TraceSubject::Mmap(_) => "mmap",
            TraceSubject::Named(name) | TraceSubject::Other(name, _) => name,
        }
    }
}

/// Shows as `[tid] device NAME(inputs) -> {outputs} = result (place, time)`.
pub struct TraceLine<'a> {
    pub caller: Caller,
    pub device: &'a str,
    pub subject: TraceSubject<'a>,
    pub failure: Option<&'a Failure>,
    pub took: Duration,
}

/// An operation's name without the prefix that all of its kind share.
pub fn short_name(name: &'static str) -> &'static str {
    ["UVERBS_METHOD_", "IB_USER_VERBS_CMD_", "IB_USER_VERBS_"]
        .iter()
        .find_map(|prefix| name.strip_prefix(prefix))
        .unwrap_or(name)
}

impl fmt::Display for TraceLine<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "[{}] {} {}(",
            self.caller.tid,
            self.device,
            short_name(self.subject.name())
        )?;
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
            TraceSubject::Mmap(MmapArgs {
                length,
                protection,
                flags,
                offset,
                ..
            }) => {
                needs_caller = true;
                write!(
                    f,
                    "length={length} prot={protection:#x} flags={flags:#x} offset={offset:#x})"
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

fn describe(call: &Call, wanted: impl Fn(&Arg) -> bool) -> String {
    let mut words = Vec::new();
    for arg in call
        .args
        .iter()
        .filter(|arg| wanted(arg) && !arg.is(&WRITE_CMD))
    {
        let name = attr_name(call, arg);
        let present = |field: &Field| field.end() <= arg.bytes.len() && field.size > 0;
        let fields: Vec<_> = arg
            .payload
            .fields
            .iter()
            .filter(|field| present(field))
            .collect();
        if let Some(whole) = arg
            .attr
            .as_field(arg.bytes.len())
            .filter(|_| arg.payload.max <= 8)
        {
            words.push(format!("{name}={}", value(&whole, arg)));
        } else if fields.is_empty() && !arg.is(&CORE_IN) && !arg.is(&CORE_OUT) {
            words.push(format!("{name}=[{} bytes]", arg.bytes.len()));
        }
        words.extend(fields.iter().map(|field| {
            format!(
                "{}={}",
                field.name.strip_prefix("base.").unwrap_or(field.name),
                value(field, arg)
            )
        }));
    }
    words.join(" ")
}

/// The attribute's name in lower case, less the words that it shares with its method.
fn attr_name(call: &Call, arg: &Arg) -> String {
    let name = arg
        .attr
        .name
        .split_once("_ATTR_")
        .map_or(arg.attr.name, |(_, rest)| rest);
    let mut unused: Vec<_> = call.method.name.split('_').collect();
    let mut words: Vec<_> = name.split('_').collect();
    while let (Some(shared), true) = (
        unused.iter().position(|word| *word == words[0]),
        words.len() > 1,
    ) {
        unused.remove(shared);
        words.remove(0);
    }
    words.join("_").to_lowercase()
}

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
