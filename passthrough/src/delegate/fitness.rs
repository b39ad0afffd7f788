//! Tells whether a delegate that runs its sealed loop is still fit to make a caller's calls.
//!
//! The kernel must treat the delegate's call as the caller's own. Only the broker can compare the two tasks, and asking
//! it costs more than the call. So the parser notes what it can see of a caller just before the broker finds it fit,
//! and asks again only when some of that has changed. It looks only at what the kernel will consult.

use std::io;
use std::num::NonZeroU64;

use broker::message::Request;
use common::task::{pid, reread};
use proxycore::schema::CallerNeeds;
use proxycore::{Caller, Failure};
use rustix::thread::{CapabilitySet, CpuSet, capabilities, sched_getaffinity};

use super::task::RemoteTask;
use crate::error::cannot;
use crate::threads::Thread;

/// What the parser saw of the last caller that the broker found fit.
#[derive(Default)]
pub struct Fitness {
    identity: Option<Identity>,
    /// Absent until a call has needed it.
    rights: Option<Rights>,
    pinning: Option<Pinning>,
    /// The delegate's `RLIMIT_MEMLOCK`.
    pub memlock: u64,
}

/// What the kernel consults in every delegated call.
#[derive(PartialEq)]
struct Identity {
    /// These two stand for the address space: a process's threads share one, and only `exec` changes it.
    process: u64,
    nonce: Option<NonZeroU64>,
    /// The cgroups, and the security label.
    labels: Vec<Vec<u8>>,
}

/// What the kernel consults when it tests a capability.
#[derive(PartialEq)]
struct Rights {
    effective: CapabilitySet,
    /// This stands for the user namespace, which the parser cannot open.
    uid_map: Vec<u8>,
}

/// What the kernel consults when it pins memory.
#[derive(PartialEq)]
struct Pinning {
    /// The CPUs, which decide the NUMA node of new pages.
    cpus: Option<CpuSet>,
    /// All resource limits, as text. It is empty for a caller that may exceed the one on locked memory.
    limits: Vec<u8>,
}

impl Fitness {
    /// Fails with [`Need::Delegate`](proxycore::Need::Delegate) unless `task` can make a call of `caller` that has
    /// these needs. The caller is blocked meanwhile, so it cannot change itself.
    pub fn require(
        &mut self,
        task: RemoteTask<'_>,
        caller: Caller,
        thread: &Thread,
        needs: CallerNeeds,
    ) -> Result<(), Failure> {
        let seen = Fitness::observe(caller, thread, needs).map_err(cannot("examine the caller"))?;
        let is_same = caller.nonce.is_some()
            && seen.identity == self.identity
            && (seen.rights.is_none() || seen.rights == self.rights)
            && (seen.pinning.is_none() || seen.pinning == self.pinning);
        if !is_same {
            self.identity = None;
            let reply = task.ask(
                Request::StandIn {
                    task: thread.task.tid,
                },
                None,
            )?;
            *self = Fitness {
                memlock: reply.values[0],
                ..seen
            };
        }
        Ok(())
    }

    fn observe(caller: Caller, thread: &Thread, needs: CallerNeeds) -> io::Result<Fitness> {
        let (task, id) = (&thread.task, Some(pid(thread.task.tid)?));
        let mut seen = Fitness {
            identity: Some(Identity {
                process: thread.process_key,
                nonce: caller.nonce,
                labels: thread
                    .labels
                    .iter()
                    .map(reread)
                    .collect::<io::Result<_>>()?,
            }),
            ..Fitness::default()
        };
        if needs.contains(CallerNeeds::CAPABILITIES) {
            let rights = seen.rights.insert(Rights {
                effective: capabilities(id)?.effective,
                // An open file would keep showing the namespace that the task had then.
                uid_map: reread(&task.file("uid_map")?)?,
            });
            if needs.contains(CallerNeeds::MEMORY) {
                seen.pinning = Some(Pinning {
                    cpus: sched_getaffinity(id).ok(),
                    limits: if rights.may_exceed_memlock() {
                        Vec::new()
                    } else {
                        reread(&thread.limits)?
                    },
                });
            }
        }
        Ok(seen)
    }
}

impl Rights {
    /// Whether the task has `CAP_IPC_LOCK` in the initial user namespace, which maps every id.
    fn may_exceed_memlock(&self) -> bool {
        self.effective.contains(CapabilitySet::IPC_LOCK) && self.uid_map.ends_with(b" 4294967295\n")
    }
}
