//! Starts the tracer threads: the threads that use ptrace in the worker, the host process that serves a sandbox.
//!
//! The kernel lets no thread that has a seccomp filter suspend another task's filter. So tracer threads descend from
//! one thread that is made before the worker installs its own. To make up for having no filter, they keep only three
//! capabilities and never parse the sandbox's requests.

use std::io;
use std::sync::Arc;

use common::threads::small_thread;
use crossbeam_channel::{Sender, bounded};
use rustix::thread::{
    CapabilitySet, CapabilitySets, capabilities, set_capabilities, set_no_new_privs,
};

use super::zombies::ZombieReaper;

type Job = Box<dyn FnOnce() + Send>;

/// A handle to the thread from which tracer threads descend. That thread ends when this is dropped.
pub struct TracerSpawner {
    jobs: Sender<Job>,
    /// Takes the tasks that the tracer threads leave as zombies.
    pub(super) reaper: Arc<ZombieReaper>,
}

impl TracerSpawner {
    /// Starts the spawning thread. The thread that calls this must have no seccomp filter.
    pub fn new() -> io::Result<TracerSpawner> {
        let (jobs, queue) = bounded::<Job>(1);
        small_thread("tracer-spawner", 128).spawn(move || {
            if drop_privileges().is_ok() {
                (queue.iter()).for_each(|job| drop(small_thread("tracer", 128).spawn(job)))
            }
        })?;
        Ok(TracerSpawner {
            jobs,
            reaper: Arc::default(),
        })
    }

    /// Runs `job` on a new tracer thread. If no thread can be made the job is dropped, which its owner notices
    /// by the channels that close.
    pub(super) fn spawn(&self, job: impl FnOnce() + Send + 'static) {
        let _ = self.jobs.send(Box::new(job));
    }
}

/// Drops all of this thread's capabilities but those that tracing needs. Capabilities are per thread, so the
/// worker's later hardening does not reach it.
fn drop_privileges() -> io::Result<()> {
    let needed = CapabilitySet::SYS_ADMIN | CapabilitySet::SYS_PTRACE | CapabilitySet::KILL;
    let kept = capabilities(None)?.effective & needed;
    set_no_new_privs(true)?;
    let sets = CapabilitySets {
        effective: kept,
        permitted: kept,
        inheritable: CapabilitySet::empty(),
    };
    Ok(set_capabilities(None, sets)?)
}
