//! Reports what happens to the sandbox's calls.
//!
//! A refused call is counted for `rdmaproxy status`, logged at a limited rate, and posted as a notice: a line in a file
//! of the sandbox, which our library there (the preload) prints for the program's user. Under `--trace` every call is
//! logged.

mod counters;
mod log_writer;
mod notice_writer;
mod rate_limit;

use std::time::Instant;

use abi::notices::{NO_GPU_DMA_BUF, lacks};
use common::proc_status::ProcStatus;
use parking_lot::Mutex;
use proxycore::policy::{Feature, Features};
use proxycore::schema::Driver;
use proxycore::{Caller, Errno, Refusal, Reporter, TraceLine, short_name};

use crate::mounts::Mounts;
use crate::spec::Spec;
use crate::status::{Refusals, ended};
use counters::{KIND_RATE, RefusalCounters, RefusalKey};
use log_writer::{LogLine, LogWriter};
use notice_writer::NoticeWriter;
use rate_limit::RateLimiter;

/// The length at which the reason for a refusal is cut off.
const MAX_REASON_CHARS: usize = 512;

/// The [`Reporter`] of a worker, the host process that serves one sandbox. `proxycore` sends it its refusals and
/// traces.
pub struct WorkerReporter {
    /// The grant's name, with which each warning starts.
    grant: String,
    /// Whether every call is logged.
    traces: bool,
    counters: Mutex<RefusalCounters>,
    /// Limits the log lines about regions and contexts that were revoked, because a gVisor program unmapped their
    /// memory.
    revocations: Mutex<RateLimiter>,
    log: LogWriter,
    notices: NoticeWriter,
}

impl WorkerReporter {
    /// Makes the reporter, and creates the file of notices in `mounts`.
    pub fn new(spec: &Spec, mounts: &Mounts) -> anyhow::Result<WorkerReporter> {
        Ok(WorkerReporter {
            grant: spec.grant.clone(),
            traces: spec.trace,
            counters: Mutex::default(),
            revocations: Mutex::default(),
            log: LogWriter::new(LogLine::print),
            notices: NoticeWriter::new(mounts)?,
        })
    }

    /// Tells the preload if `driver`, that of a granted device, has DEVX (mlx5's direct firmware commands) and
    /// `features` has that off.
    pub fn note_driver(&self, driver: &Driver, features: &Features) -> std::io::Result<()> {
        if !driver.firmware.is_empty() && !features.has(Feature::Devx) {
            self.notices.add_lack(lacks::DEVX)?;
        }
        Ok(())
    }

    /// Warns the operator that the host's GPUs export no dma-buf, and has the preload tell each program that uses one.
    pub fn warn_of_gpu_module(&self) -> std::io::Result<()> {
        tracing::warn!("{}: {NO_GPU_DMA_BUF}", self.grant);
        self.notices.add_lack(lacks::GPU_DMA_BUF)
    }

    /// The counts of the calls that have been refused so far.
    pub fn refusals(&self) -> Refusals {
        self.counters.lock().snapshot()
    }

    /// How many log lines were dropped because the log's reader did not keep up.
    pub fn lost_lines(&self) -> u64 {
        self.log.lost()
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
            device: device.to_owned(),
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
        ended::save_refusals(|| self.refusals());
        let process = describe(caller);
        self.log.send(LogLine::Warning(format!(
            "{grant}: refused {method} on {device} for {process} with {errno}: {reason}{more}"
        )));
    }

    fn revoked(&self, device: &str, what: &str) {
        // A revocation is logged but not counted as a refusal, since healthy programs cause them: a registration
        // cache unmaps memory before it deregisters it.
        if self.traces || self.revocations.lock().allow(KIND_RATE, Instant::now()) {
            let text = format!("{}: on {device}, {what}", self.grant);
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
fn describe(caller: Caller) -> String {
    let describe = |status: ProcStatus| {
        let (pid, name) = (status.field("Tgid")?, status.field("Name")?);
        Some(format!("{pid} ({name:?})"))
    };
    let described = ProcStatus::of(caller.tid).ok().and_then(describe);
    described.unwrap_or_else(|| caller.tid.to_string())
}
