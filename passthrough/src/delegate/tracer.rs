//! The thread that traces one delegate. The kernel takes ptrace requests from that thread alone.
//!
//! These threads can have no seccomp filter, so they do as little as possible: they see no byte of the
//! tenant's, only numbers.

use std::cell::Cell;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender, TryRecvError, bounded};
use proxycore::doorbells::Start;
use proxycore::{Charge, Errno, Failure, Need, Refusal};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use rustix::thread::{
    CapabilitySet, CapabilitySets, CpuSet, capabilities, gettid, sched_getcpu, sched_setaffinity,
    set_capabilities, set_no_new_privs,
};

use super::Stub;
use super::leash::{Leash, Phase};
use super::tracee::{Tracee, Unmade};
use super::zombies::{Zombie, Zombies};
use crate::sys::calls::share_memory;
use crate::thread::{Thread, pid, threads_of};
use crate::trouble;

/// How long a task may run from one system call to the next, and how long a killed one is waited for.
const PATIENCE: Duration = Duration::from_secs(10);

/// How often a waiting caller is checked for a fatal signal, and its delegate for being frozen.
const GLANCE: Duration = Duration::from_millis(25);

/// How often a caller's thread yields before it sleeps for a result.
const YIELDS: usize = 128;

/// How soon an `exec` that closed no node is noticed. Nothing announces it.
const EXEC_CHECK: Timespec = Timespec {
    tv_sec: 2,
    tv_nsec: 0,
};

type Job = Box<dyn FnOnce() + Send>;

enum Order {
    Syscall(i64, [u64; 6]),
    Release(Start),
}

/// Where a delegate's task comes from.
#[derive(Clone)]
pub(crate) enum Origin {
    /// It is cloned from a child that the preload offers, by our number for that.
    Offered(u32),
    /// It is cloned from a thread of gVisor's stub.
    Stub(Arc<Stub>),
}

/// Starts tracer threads. They descend from a thread that was made before the worker filtered itself.
pub struct Spawner {
    jobs: Sender<Job>,
    zombies: Arc<Zombies>,
}

impl Spawner {
    pub fn new() -> io::Result<Spawner> {
        let named = |name: &str| {
            std::thread::Builder::new()
                .name(name.to_owned())
                .stack_size(128 << 10)
        };
        let (jobs, queue) = bounded::<Job>(1);
        // A job that cannot be started is dropped, which its owner notices.
        named("tracer-spawner").spawn(move || {
            if shed_privileges().is_err() {
                return;
            }
            queue
                .iter()
                .for_each(|job| drop(named("tracer").spawn(job)))
        })?;
        Ok(Spawner {
            jobs,
            zombies: Arc::default(),
        })
    }

    /// Has a stub's thread make one system call, and returns the result or the negated errno.
    pub fn inject(
        &self,
        stub: &Arc<Stub>,
        number: i64,
        arguments: [u64; 6],
    ) -> Result<i64, Failure> {
        let leash = Leash::new(stub.thread.tid).map_err(trouble("find a stub's thread"))?;
        let ((answer, answers), own) = (bounded(1), Arc::clone(stub));
        let _ = self.jobs.send(Box::new(move || {
            drop(answer.send(own.inject(number, arguments)))
        }));
        Ok(watch(&answers, &leash, Some(&stub.thread))
            .map_err(unstarted)??
            .0)
    }
}

fn unstarted(why: Unmade) -> Failure {
    if why == Unmade::Withdrawn {
        return Failure::Needs(Need::Later);
    }
    trouble("start a tracer")(io::Error::other(
        "no thread could be made, or the task would not stop",
    ))
}

/// Capabilities are per thread, so the worker's own hardening does not reach these.
fn shed_privileges() -> io::Result<()> {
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

/// Dropping it ends the delegate, and waits a while for that.
pub struct Tracer {
    leash: Arc<Leash>,
    process: u32,
    thread: Pid,
    cpu: Cell<Option<usize>>,
    calls: Sender<Order>,
    bell: Arc<OwnedFd>,
    results: Receiver<i64>,
}

impl Tracer {
    /// Clones a delegate. Also returns its pid in the sandbox. `on_end` runs when it is gone.
    pub fn start(
        spawner: &Spawner,
        caller: &Thread,
        origin: Origin,
        charge: Charge,
        on_end: impl FnOnce() + Send + 'static,
    ) -> Result<(Tracer, u64), Failure> {
        let failed = trouble("start a tracer");
        let seed = match &origin {
            Origin::Offered(seed) => *seed,
            Origin::Stub(stub) => stub.thread.tid,
        };
        let seed = Leash::new(seed).map_err(|_| super::tracee::not_a_seed())?;
        let owner = pid(caller.process)
            .and_then(|process| Ok(pidfd_open(process, PidfdFlags::empty())?))
            .map_err(&failed)?;
        let bell =
            Arc::new(eventfd(0, EventfdFlags::CLOEXEC).map_err(|error| failed(error.into()))?);
        let (calls, call_queue) = bounded(1);
        let (result_sender, results) = bounded(1);
        let (announce, announced) = bounded(1);
        let desk = Desk {
            owner,
            process: caller.process,
            bell: Arc::clone(&bell),
            calls: call_queue,
            _charge: charge,
            results: result_sender,
        };

        let (tid, process, held) = (caller.tid, caller.process, Arc::clone(&seed));
        let (zombies, is_offered) = (
            Arc::clone(&spawner.zombies),
            matches!(origin, Origin::Offered(_)),
        );
        let _ = spawner.jobs.send(Box::new(move || {
            let leave = |leash, is_awaited| {
                zombies.add(Zombie {
                    leash,
                    process,
                    is_awaited,
                })
            };
            let cloned = match &origin {
                // The seed is dropped, and so reaped, before anything is announced.
                Origin::Offered(_) => {
                    Tracee::seize(Arc::clone(&held), tid).and_then(|mut seed| seed.clone_fresh())
                }
                Origin::Stub(stub) => Tracee::clone_in(stub),
            };
            let news = cloned
                .as_ref()
                .map(|(task, pid)| (Arc::clone(&task.leash), *pid, gettid()));
            let is_wanted = announce.send(news.map_err(Failure::clone)).is_ok();
            if held.is_dead() {
                leave(held, true);
            }
            let Ok((task, pid)) = cloned else {
                return;
            };
            let leash = Arc::clone(&task.leash);
            match is_wanted {
                true => desk.serve(task),
                false => drop(task),
            }
            match &origin {
                Origin::Offered(_) => leave(leash, false),
                // Nobody in a stub waits for children, and the stub may go to another program at once.
                Origin::Stub(stub) => {
                    let options = (libc::WNOHANG | libc::__WALL) as u64;
                    let _ = stub.inject(libc::SYS_wait4, [pid, 0, options, 0, 0, 0]);
                }
            }
            drop(desk);
            on_end();
        }));
        let (leash, pid, thread) = watch(&announced, &seed, Some(caller)).map_err(|why| {
            // Its tracer thread waits for it.
            if is_offered {
                seed.kill();
            }
            unstarted(why)
        })??;
        Ok((
            Tracer {
                leash,
                thread,
                cpu: Cell::new(None),
                process: caller.process,
                calls,
                bell,
                results,
            },
            pid,
        ))
    }

    pub fn leash(&self) -> &Arc<Leash> {
        &self.leash
    }

    /// Whether it is of no more use. It may not have died yet.
    pub fn has_ended(&self) -> bool {
        self.leash.is_killed() || self.results.try_recv() == Err(TryRecvError::Disconnected)
    }

    /// Whether its thread waits for it to thaw, and meanwhile notices nothing else.
    pub fn is_stalled(&self) -> bool {
        self.leash.phase() == Phase::Withdrawn
    }

    /// Whether the process has exited or executed another program, and left the delegate its old memory.
    pub fn is_abandoned(&self) -> bool {
        is_abandoned(self.process, &self.leash)
    }

    /// Keeps the tracer thread on this CPU. Left to the scheduler it takes the application's, which is idle,
    /// and then has to make way for the delegate.
    fn bring_here(&self) {
        let cpu = sched_getcpu();
        if self.cpu.replace(Some(cpu)) != Some(cpu) && cpu < CpuSet::MAX_CPU {
            let mut here = CpuSet::new();
            here.set(cpu);
            // The thread outlives its task.
            let _ = (self.leash).with_pid(|_| Ok(sched_setaffinity(Some(self.thread), &here)?));
        }
    }

    /// For system calls on behalf of `caller`. If that is killed, so is the delegate.
    pub fn watched<'a>(&'a self, caller: Option<&'a Thread>) -> Watched<'a> {
        Watched {
            tracer: self,
            caller,
        }
    }
}

impl Drop for Tracer {
    fn drop(&mut self) {
        self.watched(None).kill();
    }
}

#[derive(Clone, Copy)]
pub struct Watched<'a> {
    tracer: &'a Tracer,
    caller: Option<&'a Thread>,
}

impl<'a> Watched<'a> {
    /// The outer error means that the delegate is gone, or with [`Need::Later`] that it is frozen.
    pub fn syscall(self, number: i64, given: &[u64]) -> Result<Result<u64, Errno>, Failure> {
        let mut arguments = [0; 6];
        arguments[..given.len()].copy_from_slice(given);
        self.order(Order::Syscall(number, arguments))
    }

    /// Lets it run the tenant's code, under its seccomp filters. It makes no more calls for us.
    pub fn release(self, start: Start) -> Result<(), Failure> {
        self.order(Order::Release(start)).map(drop)
    }

    fn order(self, order: Order) -> Result<Result<u64, Errno>, Failure> {
        let Tracer {
            leash,
            calls,
            bell,
            results,
            ..
        } = self.tracer;
        if self.tracer.is_stalled() && !self.tracer.has_ended() {
            return Err(Failure::Needs(Need::Later));
        }
        self.tracer.bring_here();
        let is_sent = !self.tracer.has_ended()
            && calls.send(order).is_ok()
            && rustix::io::write(bell, &1u64.to_ne_bytes()).is_ok();
        // Most calls take less time than sleeping and waking. Yielding lends the tracer this CPU.
        for _ in (0..YIELDS).take_while(|_| is_sent && results.is_empty()) {
            std::thread::yield_now();
        }
        let answer = match is_sent {
            true => watch(results, leash, self.caller),
            false => Err(Unmade::Lost),
        };
        match answer {
            Ok(negated @ -4095..0) => Ok(Err(Errno(-negated as i32))),
            Ok(result) => Ok(Ok(result as u64)),
            Err(Unmade::Withdrawn) => Err(Failure::Needs(Need::Later)),
            Err(Unmade::Lost) => {
                let reason = "the delegate was killed, or stopped making system calls".to_owned();
                Err(Failure::Lost(Refusal {
                    errno: Errno::EIO,
                    reason,
                }))
            }
        }
    }

    /// As [`Leash::with_pid`].
    pub fn with_pid<T>(self, work: impl FnOnce(u32) -> io::Result<T>) -> io::Result<T> {
        self.tracer.leash.with_pid(work)
    }

    pub fn pidfd(self) -> BorrowedFd<'a> {
        self.tracer.leash.pidfd.as_fd()
    }

    /// Ends the delegate, and waits a while for that. The tenant can put off a task's death.
    pub fn kill(self) {
        self.tracer.leash.kill();
        while self.tracer.results.recv_timeout(PATIENCE).is_ok() {}
    }
}

/// Waits for the tracer thread. The order is withdrawn if the task sleeps on its way, as a frozen one does: its
/// caller cannot freeze before it has a reply. The task is killed if it dawdles or its caller is dying.
fn watch<T>(answers: &Receiver<T>, task: &Leash, caller: Option<&Thread>) -> Result<T, Unmade> {
    // A sum and no clock, since the worker itself may have been stopped.
    let mut dawdled = Duration::ZERO;
    loop {
        match answers.recv_timeout(GLANCE) {
            Ok(answer) => return Ok(answer),
            Err(RecvTimeoutError::Disconnected) => return Err(Unmade::Lost),
            Err(RecvTimeoutError::Timeout) => {}
        }
        match task.phase() {
            Phase::InCall => dawdled = Duration::ZERO,
            _ if !task.is_asleep() => dawdled += GLANCE,
            _ if task.advance(Phase::OnTheWay, Phase::Withdrawn) => return Err(Unmade::Withdrawn),
            _ => {}
        }
        if dawdled > PATIENCE || caller.is_some_and(Thread::is_dying) {
            task.kill();
            // Its caller, which waits unkillably, gets a reply even if the task does not die.
            return answers.recv_timeout(PATIENCE).map_err(|_| Unmade::Lost);
        }
    }
}

/// The tracer thread's side.
struct Desk {
    owner: OwnedFd,
    process: u32,
    bell: Arc<OwnedFd>,
    calls: Receiver<Order>,
    /// Held here, so that a thread stuck on a task that will not die still counts.
    _charge: Charge,
    results: Sender<i64>,
}

impl Desk {
    /// Reaps `task` at its end. Others learn of that when the desk is dropped, which closes `results`.
    fn serve(&self, mut task: Tracee) {
        while let Some(order) = self.next_order(&task.leash) {
            let result = match order {
                Order::Syscall(number, arguments) => task.syscall(number, arguments),
                Order::Release(start) => match task.release(start) {
                    Ok(()) => return self.attend(&task),
                    Err(why) => Err(why),
                },
            };
            match result {
                Ok(result) => {
                    let _ = self.results.send(result);
                    task.resume();
                }
                Err(Unmade::Withdrawn) => {}
                Err(Unmade::Lost) => return,
            }
        }
    }

    /// Keeps a released task going. Another thread waits for its process to leave it.
    fn attend(&self, task: &Tracee) {
        std::thread::scope(|threads| {
            let thread = std::thread::Builder::new()
                .name("tracer".to_owned())
                .stack_size(128 << 10);
            let await_end = || {
                self.next_order(&task.leash);
                task.leash.kill();
            };
            if thread.spawn_scoped(threads, await_end).is_ok() {
                let _ = self.results.send(0);
                task.keep_going();
                task.leash.kill();
            }
        });
    }

    /// `None` once the delegate has been killed or its process has left it.
    fn next_order(&self, task: &Leash) -> Option<Order> {
        loop {
            let mut polled = [&*self.bell, &task.pidfd, &self.owner]
                .map(|source| PollFd::new(source, PollFlags::IN));
            let ready = poll(&mut polled, Some(&EXEC_CHECK));
            let [rung, killed, exited] = polled.map(|source| !source.revents().is_empty());
            if killed || exited || (ready == Ok(0) && is_abandoned(self.process, task)) {
                return None;
            }
            if rung {
                let _ = rustix::io::read(&*self.bell, &mut [0; 8]);
                return self.calls.try_recv().ok();
            }
        }
    }
}

fn is_abandoned(process: u32, delegate: &Leash) -> bool {
    // A main thread that has ended has no memory, while the others go on.
    let is_used = |own| {
        Ok(share_memory(process, own) || threads_of(process).any(|tid| share_memory(tid, own)))
    };
    !delegate.with_pid(is_used).unwrap_or(false)
}
