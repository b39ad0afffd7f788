//! The task of a delegate, as the parser reaches it: through a channel to the broker's thread that traces it, and
//! through its sealed loop once it runs that.
//!
//! A delegate shares an application's address space, and makes system calls for us. The broker kills it when the channel
//! is shut down, and closes its own end only once the task has died.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use abi::cast::low_u32;
use broker::Error;
use broker::command::Operation;
use broker::message::{Reply, Request};
use common::task::Task;
use parking_lot::Mutex;
use proxycore::{Errno, Failure, Need, Refusal};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{Shutdown, shutdown};

use super::sealed_loop::{SealedLoop, Supervision};
use crate::channel::{CHECK_INTERVAL, Channel};
use crate::error::cannot;

/// How long a killed task is waited for. The tenant, who controls the sandbox, can put off a task's death.
const KILL_TIMEOUT: Duration = Duration::from_secs(10);

/// How long a task that was found frozen is taken to be so.
const FROZEN_FOR: Duration = Duration::from_secs(1);

/// One delegate's task. Dropping it has the task killed.
pub struct DelegateTask {
    channel: Channel,
    /// Present once the task runs its sealed loop.
    pub(super) sealed_loop: OnceLock<SealedLoop>,
    has_ended: AtomicBool,
    /// When the task was found frozen, unless it has made a call since.
    frozen_at: Mutex<Option<Instant>>,
}

impl DelegateTask {
    /// Wraps a channel on which a delegate is about to be started.
    pub fn new(channel: Channel) -> Arc<DelegateTask> {
        Arc::new(DelegateTask {
            channel,
            sealed_loop: OnceLock::new(),
            has_ended: AtomicBool::new(false),
            frozen_at: Mutex::default(),
        })
    }

    /// Returns the means to make requests. If `caller`, the sandbox's thread that waits for them, is killed during
    /// one, so is the task.
    pub fn remote<'a>(&'a self, caller: Option<&'a Task>) -> RemoteTask<'a> {
        RemoteTask { task: self, caller }
    }

    /// Whether the task can make no more calls. It may not have died yet.
    pub fn has_ended(&self) -> bool {
        self.has_ended.load(Ordering::SeqCst)
    }

    /// Whether the task was found frozen a moment ago.
    pub fn is_stalled(&self) -> bool {
        self.frozen_at
            .lock()
            .is_some_and(|at| at.elapsed() < FROZEN_FOR)
    }

    /// Whether the task has died, so that the kernel no longer works on its call.
    pub fn is_dead(&self) -> bool {
        self.dies_within(Duration::ZERO)
    }

    /// Has the task killed, and does not wait.
    pub fn end(&self) {
        self.has_ended.store(true, Ordering::SeqCst);
        let _ = shutdown(self, Shutdown::Write);
    }

    /// Has the task killed, and waits up to [`KILL_TIMEOUT`] for it to die.
    pub fn kill(&self) {
        self.end();
        self.dies_within(KILL_TIMEOUT);
    }

    fn dies_within(&self, timeout: Duration) -> bool {
        let (mut polled, timeout) = (
            [PollFd::new(self, PollFlags::RDHUP)],
            Timespec::try_from(timeout).ok(),
        );
        rustix::io::retry_on_intr(|| poll(&mut polled, timeout.as_ref())) == Ok(1)
    }
}

impl AsFd for DelegateTask {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }
}

/// A delegate's task, as it works for one caller.
#[derive(Clone, Copy)]
pub struct RemoteTask<'a> {
    task: &'a DelegateTask,
    caller: Option<&'a Task>,
}

impl RemoteTask<'_> {
    /// Makes one request. It fails with [`Need::Later`] if the task is frozen, with [`Need::Delegate`] if another task
    /// must make the call, and with [`Failure::Lost`] if this one ended during it.
    pub fn ask(
        self,
        request: Request,
        descriptor: Option<BorrowedFd<'_>>,
    ) -> Result<Reply, Failure> {
        let task = self.task;
        // Intervals are added up, and no clock is read, since this process may have been stopped.
        let mut since_killed = Duration::ZERO;
        // The caller cannot be killed while it waits, so it gets a reply even if the task does not die.
        let mut may_wait = || {
            if task.has_ended() || self.caller.is_some_and(Task::is_dying) {
                task.end();
                since_killed += CHECK_INTERVAL;
            }
            since_killed < KILL_TIMEOUT
        };
        let result = match task.sealed_loop.get() {
            Some(sealed_loop) => {
                let mut broker = Supervision {
                    channel: &task.channel,
                    may_wait: &mut may_wait,
                };
                ask_loop(sealed_loop, &mut broker, request, descriptor)
            }
            None => task.channel.ask(request, &[], descriptor, may_wait),
        };
        *task.frozen_at.lock() = matches!(result, Err(Error::Frozen)).then(Instant::now);
        result.map_err(|error| {
            if !matches!(error, Error::Frozen | Error::Unfit) {
                task.end();
            }
            match error {
                Error::Frozen => Failure::Needs(Need::Later),
                Error::Unfit | Error::Ended => Failure::Needs(Need::Delegate),
                Error::Lost => lost(),
                Error::Refused(errno, reason) => Failure::refused(Errno(errno), reason),
                Error::Kernel(_) => cannot("use a delegate")(error),
            }
        })
    }

    /// Whether the task runs its sealed loop. Its requests then do not compare it with their caller.
    pub fn runs_loop(self) -> bool {
        self.task.sealed_loop.get().is_some()
    }

    /// Makes a request that stands for one system call. The inner result is the kernel's.
    pub fn syscall(self, request: Request) -> Result<Result<u64, Errno>, Failure> {
        Ok(split_result(self.ask(request, None)?.values[0]))
    }

    /// Has the task make a system call without which it is of no use, and ends it if the call fails. `action`
    /// completes the message "a delegate cannot".
    pub fn require(self, request: Request, action: &str) -> Result<u64, Failure> {
        self.syscall(request)?.map_err(|errno| {
            self.task.end();
            let reported = if errno == Errno::ENOMEM {
                errno
            } else {
                Errno::EIO
            };
            Failure::refused(reported, format!("a delegate cannot {action}: {errno}"))
        })
    }

    /// Ends a task whose state the tenant has changed, and returns the refusal that says `what` was changed.
    pub fn end_as_tampered(self, what: &str) -> Failure {
        self.task.end();
        Failure::refused(Errno::EPERM, format!("{what} was tampered with"))
    }
}

/// Has a sealed loop carry out a request, or else the broker.
fn ask_loop(
    sealed_loop: &SealedLoop,
    broker: &mut Supervision<'_>,
    request: Request,
    descriptor: Option<BorrowedFd<'_>>,
) -> Result<Reply, Error> {
    let (operation, arguments): (_, &[u64]) = match (request, descriptor) {
        (
            Request::Verbs {
                number, request, ..
            },
            _,
        ) => (Operation::Verbs, &[number.into(), 0, request]),
        (
            Request::Map {
                address,
                len,
                protection,
                flags,
                number,
                offset,
                ..
            },
            _,
        ) => (
            Operation::Map,
            &[
                address,
                len,
                protection.into(),
                flags.into(),
                number.into(),
                offset,
            ],
        ),
        (Request::Close { number }, _) => (Operation::Close, &[number.into()]),
        (Request::Give { number, .. }, Some(descriptor)) => {
            let reason = || "a descriptor on its way to the delegate was tampered with".to_owned();
            let has_arrived = sealed_loop.give(broker, descriptor, number)?;
            return has_arrived
                .then(Reply::default)
                .ok_or_else(|| Error::Refused(libc::EPERM, reason()));
        }
        _ => return broker.ask(request),
    };
    Ok(Reply {
        values: [sealed_loop.call(broker, operation, arguments)?, 0, 0],
        ..Reply::default()
    })
}

/// The failure of a call whose task has ended.
pub fn lost() -> Failure {
    let reason = "the delegate was killed, or stopped making system calls".to_owned();
    Failure::Lost(Refusal {
        errno: Errno::EIO,
        reason,
    })
}

/// Splits the raw result of a system call into a value or an error.
pub fn split_result(result: u64) -> Result<u64, Errno> {
    /// The kernel's `MAX_ERRNO`.
    const MAX_ERRNO: u64 = 4095;
    match result.wrapping_neg() {
        errno @ 1..=MAX_ERRNO => Err(Errno(low_u32(errno).cast_signed())),
        _ => Ok(result),
    }
}
