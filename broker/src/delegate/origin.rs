//! Clones the task of a new delegate, which must share an application's address space. The broker cannot create a task
//! in another process, so it has one there do it.

use std::sync::Arc;

use abi::cast::low_u32;
use common::task::Task;

use super::tracee::Tracee;
use super::zombies::{Zombie, ZombieReaper, wait4_arguments};
use crate::channel::Channel;
use crate::stubs::Stub;
use crate::sys::calls::share_memory;
use crate::sys::ptrace::Ptrace;
use crate::{Config, Error};

/// The task from which a delegate is cloned.
pub enum Origin {
    /// A seed: a child that the preload, our library in the sandbox, has cloned and offered.
    Seed {
        seed: Task,
        /// The thread that offered it.
        caller: u32,
        /// That thread's process.
        process: u32,
    },
    /// The thread of a stub, the host process in which gVisor runs the application.
    Stub(Arc<Stub>),
}

impl Origin {
    /// Finds the seed whose id in the sandbox is `seed`. It must be a child of `caller`, and share its memory.
    pub fn seed(config: &Config, caller: &Task, seed: u32) -> Result<Origin, Error> {
        /// How many children are examined. The one sought was cloned a moment ago, and the newest come last.
        const NEWEST: usize = 8;
        let depth = caller.nested_ids()?.len().saturating_sub(1);
        let children = caller
            .children_of(caller.tid)
            .into_iter()
            .rev()
            .take(NEWEST);
        let mut children = children.flat_map(|child| Task::open(&config.proc, child));
        let child = children.find(|child| {
            child
                .nested_ids()
                .is_ok_and(|ids| ids.get(depth) == Some(&seed))
        });
        let seed = child
            .filter(|child| share_memory(caller.tid, child.tid))
            .ok_or_else(|| {
                Error::refused(
                    libc::EPERM,
                    "the task offered as a delegate is no child that shares the caller's memory",
                )
            })?;
        Ok(Origin::Seed {
            seed,
            caller: caller.tid,
            process: caller.process,
        })
    }

    /// The id of the application's process.
    pub fn process(&self) -> u32 {
        match self {
            Origin::Seed { process, .. } => *process,
            Origin::Stub(stub) => stub.thread.task.process,
        }
    }

    /// Clones a task, and returns it with its id in the sandbox. A seed is killed: it has state that the tenant chose,
    /// which its clone has not.
    pub fn clone_task<'a>(
        &self,
        config: &Config,
        reaper: &Arc<ZombieReaper>,
        channel: &'a Channel,
    ) -> Result<(Tracee<'a>, u64), Error> {
        let ((result, child), instruction) = match self {
            // The child must have no exit signal. With `CLONE_PARENT` it would inherit the thread's SIGKILL.
            Origin::Stub(stub) => {
                let cloned = stub.inject(libc::SYS_clone, &[libc::CLONE_VM as u64]);
                let failed = Error::cannot(
                    "trace a stub process (it needs CAP_SYS_PTRACE, and no other tracer)",
                );
                (cloned.map_err(failed)?, Some(stub.instruction))
            }
            Origin::Seed {
                seed,
                caller,
                process,
            } => {
                let mut seed = seize(config, seed, channel)?;
                let flags = (libc::CLONE_VM | libc::CLONE_PARENT) as u64;
                let result = seed
                    .take_over(*caller)
                    .and_then(|()| seed.syscall(libc::SYS_clone, &[flags]));
                let (child, zombie) = (seed.child, Zombie::of(&seed, *process, true));
                // A child must not be left traced and unreaped, even if its parent's call never returned.
                let orphan = child.filter(|_| result.is_err());
                drop((
                    orphan.map(|child| Tracee::new(config, child.0, channel, None)),
                    seed,
                ));
                reaper.add(zombie);
                ((result?, child), None)
            }
        };
        let Some(child) = child else {
            return Err(Error::cannot_clone(
                low_u32(result.unsigned_abs()).cast_signed(),
            ));
        };
        let tracee = Tracee::new(config, child.0, channel, instruction);
        Ok((
            tracee.map_err(Error::cannot("find a delegate"))?,
            result.cast_unsigned(),
        ))
    }

    /// Kills a task that was cloned from here, and has its parent reap it.
    pub fn end(&self, tracee: Tracee<'_>, sandbox_pid: u64, reaper: &Arc<ZombieReaper>) {
        let zombie = Zombie::of(&tracee, self.process(), false);
        drop(tracee);
        match self {
            Origin::Seed { .. } => reaper.add(zombie),
            // Nothing in a stub waits for children, and the stub may go to another program at once.
            Origin::Stub(stub) => _ = stub.inject(libc::SYS_wait4, &wait4_arguments(sandbox_pid)),
        }
    }
}

/// Starts to trace a seed.
fn seize<'a>(config: &Config, seed: &Task, channel: &'a Channel) -> Result<Tracee<'a>, Error> {
    Ptrace(seed.tid).seize().map_err(|error| {
        let reason = format!(
            "cannot trace a delegate ({error}); the worker needs CAP_SYS_PTRACE, and Yama below 3"
        );
        Error::refused(libc::EPERM, reason)
    })?;
    // If the seed's id had gone to another task, that is let go when this thread ends, which is next.
    if !seed.exists() {
        return Err(Error::Lost);
    }
    Tracee::new(config, seed.tid, channel, None).map_err(Error::cannot("find a delegate"))
}
