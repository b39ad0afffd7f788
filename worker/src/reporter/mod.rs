//! Reports what happens to the sandbox's calls.
//!
//! A refused call is counted for `rdmaproxy status`, logged at a limited rate, and posted as a notice: a line in a file
//! of the sandbox, which our library there (the preload) prints for the program's user. Under `--trace` every call is
//! logged.

mod counters;
mod log_writer;
mod notice_writer;
mod rate_limit;

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Instant;

use common::task::Task;
use parking_lot::Mutex;
use proxycore::{Caller, Errno, Refusal, Reporter, TraceLine, short_name};
use sysfsfs::Device;

use crate::spec::Spec;
use crate::status::ended::{self, Counts};
use crate::status::{Crashes, Refusals};
use counters::{KIND_RATE, RefusalCounters, RefusalKey};
use log_writer::{LogLine, LogWriter};
use notice_writer::NoticeWriter;
pub use notice_writer::create_notices;
use rate_limit::RateLimiter;

/// The length at which the reason for a refusal is cut off.
const MAX_REASON_CHARS: usize = 512;

/// The [`Reporter`] of a worker, the host process that serves one sandbox. `proxycore` sends it its refusals and
/// traces.
pub struct WorkerReporter {
    /// The grant's name, with which each warning starts.
    grant: String,
    /// The granted devices. Calls are reported under the names that the sandbox has for them.
    devices: Vec<Device>,
    /// Whether every call is logged.
    traces: bool,
    counters: Mutex<RefusalCounters>,
    /// Limits the log lines about regions and contexts that were revoked, because a gVisor program unmapped their
    /// memory.
    revocations: Mutex<RateLimiter>,
    log: LogWriter,
    notices: NoticeWriter,
    /// The procfs in which callers are looked up.
    proc: OwnedFd,
    /// The refusals of the worker's earlier parsers.
    earlier: Refusals,
    /// The crashes of the worker's earlier parsers and brokers.
    pub crashes: Crashes,
}

impl WorkerReporter {
    /// Makes the reporter of a new parser. `notices` is from [`create_notices`], and `proc` is a procfs.
    pub fn new(
        spec: &Spec,
        devices: &[Device],
        notices: File,
        proc: OwnedFd,
        crashes: Crashes,
    ) -> anyhow::Result<WorkerReporter> {
        let counts_file = File::from(std::io::stdout().as_fd().try_clone_to_owned()?);
        let reporter = WorkerReporter {
            grant: spec.grant.clone(),
            devices: devices.to_vec(),
            traces: spec.trace,
            counters: Mutex::default(),
            revocations: Mutex::default(),
            log: LogWriter::new(LogLine::print),
            notices: NoticeWriter::new(notices)?,
            proc,
            earlier: ended::saved_counts(&counts_file).refusals,
            crashes,
        };
        if reporter.crashes.count > 0 {
            reporter.save_counts();
            reporter.notices.post_restart();
        }
        Ok(reporter)
    }

    /// The counts of the calls that have been refused so far.
    pub fn refusals(&self) -> Refusals {
        let mut refusals = self.counters.lock().snapshot();
        refusals.add_earlier(&self.earlier);
        refusals
    }

    /// Saves the counts where they outlive this process.
    pub fn save_counts(&self) {
        ended::save_counts(|| Counts {
            refusals: self.refusals(),
            crashes: self.crashes.clone(),
        });
    }

    /// How many log lines were dropped because the log's reader did not keep up.
    pub fn lost_lines(&self) -> u64 {
        self.log.lost()
    }

    /// Finds the device that the sandbox calls `name`. There is none for the rdma_cm node.
    fn device(&self, name: &str) -> Option<&Device> {
        self.devices.iter().find(|it| it.sandbox_name() == name)
    }

    /// Returns the log's words for the device that the sandbox calls `name`.
    fn logged_name(&self, name: &str) -> String {
        (self.device(name)).map_or_else(|| name.to_owned(), Device::to_string)
    }
}

impl Reporter for WorkerReporter {
    fn refused(&self, caller: Caller, device: &str, operation: &'static str, refusal: &Refusal) {
        let (grant, method, errno) = (&self.grant, short_name(operation), refusal.errno);
        let reason: String = refusal.reason.chars().take(MAX_REASON_CHARS).collect();
        // Libraries probe for features with such calls and then do without, so the user gets no notice of them.
        if errno != Errno::EPROTONOSUPPORT {
            let text = format!("{method} on {device} failed with {errno}: {reason}");
            self.notices.post(errno, &text);
        }
        let key = RefusalKey {
            device: self.device(device).map_or(device, Device::name).to_owned(),
            method,
            errno: errno.0,
        };
        let unlogged = (self.counters.lock()).count(key, caller.tid, &reason, Instant::now());
        let more = match unlogged {
            None => return,
            Some(0) => String::new(),
            Some(count) => format!(" ({count} more like it were not logged)"),
        };
        // The counts are saved with each logged refusal, since a worker that is killed cannot save them at its end.
        self.save_counts();
        let (device, process) = (self.logged_name(device), describe(&self.proc, caller));
        self.log.send(LogLine::Warning(format!(
            "{grant}: refused {method} on {device} for {process} with {errno}: {reason}{more}"
        )));
    }

    fn revoked(&self, device: &str, what: &str) {
        // A revocation is logged but not counted as a refusal, since healthy programs cause them: a registration
        // cache unmaps memory before it deregisters it.
        if self.traces || self.revocations.lock().allow(KIND_RATE, Instant::now()) {
            let text = format!("{}: on {}, {what}", self.grant, self.logged_name(device));
            self.log.send(LogLine::Warning(text));
        }
    }

    fn traces(&self) -> bool {
        self.traces
    }

    fn trace(&self, line: &TraceLine<'_>) {
        self.log.send(LogLine::Trace(line.to_string()));
    }
}

/// Names the calling thread for the log: by its process id on the host and its name, or else by its thread id.
/// The name is quoted and escaped, since the thread chose it.
fn describe(proc: &OwnedFd, caller: Caller) -> String {
    let describe = |task: Task| Ok(format!("{} ({:?})", task.process, task.status("Name")?));
    Task::open(proc, caller.tid)
        .and_then(describe)
        .unwrap_or_else(|_| caller.tid.to_string())
}
