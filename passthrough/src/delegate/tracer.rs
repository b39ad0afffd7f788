//! The thread that traces one delegate. The kernel takes ptrace requests from that thread alone.
//!
//! These threads can have no seccomp filter, so they do as little as possible: they see no byte of the
//! tenant's, only numbers.

use std::cell::Cell;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender, TryRecvError, bounded};
use proxycore::doorbells::Start;
use proxycore::{Charge, Errno, Failure, Refusal};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use rustix::thread::{
    CapabilitySet, CapabilitySets, CpuSet, capabilities, gettid, sched_getcpu, sched_setaffinity,
    set_capabilities, set_no_new_privs,
};

use super::Stub;
use super::tracee::{Leash, Tracee};
use crate::sys::calls::share_memory;
use crate::thread::{Thread, pid};
use crate::trouble;

/// How long a task may take to get from one system call to the next.
const PATIENCE: Duration = Duration::from_secs(10);

/// How often a waiting caller is checked for a fatal signal.
const GLANCE: Duration = Duration::from_millis(250);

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
pub struct Spawner(Sender<Job>);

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
        Ok(Spawner(jobs))
    }

    /// Has a stub's thread make one system call, and returns the result or the negated errno.
    pub fn inject(
        &self,
        stub: &Arc<Stub>,
        number: i64,
        arguments: [u64; 6],
    ) -> Result<i64, Failure> {
        let leash = Leash::new(stub.thread.tid).map_err(trouble("find a stub's thread"))?;
        let ((answer, answers), stub) = (bounded(1), Arc::clone(stub));
        let _ = (self.0).send(Box::new(move || {
            drop(answer.send(stub.inject(number, arguments)))
        }));
        Ok(watch(&answers, &leash, None).ok_or_else(unstarted)??.0)
    }
}

fn unstarted() -> Failure {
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

/// Dropping it ends the delegate, and waits until that has been reaped.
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

        let (tid, held) = (caller.tid, Arc::clone(&seed));
        let _ = spawner.0.send(Box::new(move || {
            let cloned = match &origin {
                // The seed is dropped, and so reaped, before anything is announced.
                Origin::Offered(_) => {
                    Tracee::seize(held, tid).and_then(|mut seed| seed.clone_fresh())
                }
                Origin::Stub(stub) => Tracee::clone_in(stub),
            };
            let _ = announce.send(
                cloned
                    .as_ref()
                    .map(|(task, pid)| (Arc::clone(&task.leash), *pid, gettid()))
                    .map_err(Failure::clone),
            );
            if let Ok((task, pid)) = cloned {
                desk.serve(task);
                if let Origin::Stub(stub) = &origin {
                    // Nobody in a stub waits for children.
                    let options = (libc::WNOHANG | libc::__WALL) as u64;
                    let _ = stub.inject(libc::SYS_wait4, [pid, 0, options, 0, 0, 0]);
                }
                drop(desk);
                on_end();
            }
        }));
        let (leash, pid, thread) =
            watch(&announced, &seed, Some(caller)).ok_or_else(unstarted)??;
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

    pub fn pid(&self) -> u32 {
        self.leash.pid
    }

    pub fn has_ended(&self) -> bool {
        self.leash.is_killed.load(Ordering::Relaxed)
            || self.results.try_recv() == Err(TryRecvError::Disconnected)
    }

    /// Whether the process has exited or executed another program, and left the delegate its old memory.
    pub fn is_abandoned(&self) -> bool {
        is_abandoned(self.process, self.leash.pid)
    }

    /// Keeps the tracer thread on this CPU. Left to the scheduler it takes the application's, which is idle,
    /// and then has to make way for the delegate.
    fn bring_here(&self) {
        let cpu = sched_getcpu();
        if self.cpu.replace(Some(cpu)) != Some(cpu) && cpu < CpuSet::MAX_CPU && !self.has_ended() {
            let mut here = CpuSet::new();
            here.set(cpu);
            let _ = sched_setaffinity(Some(self.thread), &here);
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
    /// The outer error means that the delegate is gone.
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
        self.tracer.bring_here();
        let is_sent = !self.tracer.has_ended()
            && calls.send(order).is_ok()
            && rustix::io::write(bell, &1u64.to_ne_bytes()).is_ok();
        // Most calls take less time than sleeping and waking. Yielding lends the tracer this CPU.
        for _ in (0..YIELDS).take_while(|_| is_sent && results.is_empty()) {
            std::thread::yield_now();
        }
        match is_sent
            .then(|| watch(results, leash, self.caller))
            .flatten()
        {
            Some(negated @ -4095..0) => Ok(Err(Errno(-negated as i32))),
            Some(result) => Ok(Ok(result as u64)),
            None => {
                let reason = "the delegate was killed, or stopped making system calls".to_owned();
                Err(Failure::Lost(Refusal {
                    errno: Errno::EIO,
                    reason,
                }))
            }
        }
    }

    pub fn pid(self) -> u32 {
        self.tracer.pid()
    }

    pub fn pidfd(self) -> BorrowedFd<'a> {
        self.tracer.leash.pidfd.as_fd()
    }

    /// Ends the delegate, and waits for that.
    pub fn kill(self) {
        self.tracer.leash.kill();
        while self.tracer.results.recv_timeout(PATIENCE).is_ok() {}
    }
}

/// Waits for the tracer thread, and unblocks it by killing the task if that dawdles or its caller is dying.
fn watch<T>(answers: &Receiver<T>, task: &Leash, caller: Option<&Thread>) -> Option<T> {
    let mut last_in_call = Instant::now();
    loop {
        match answers.recv_timeout(GLANCE) {
            Ok(answer) => return Some(answer),
            Err(RecvTimeoutError::Disconnected) => return None,
            Err(RecvTimeoutError::Timeout) => {}
        }
        if task.is_in_call.load(Ordering::Relaxed) {
            last_in_call = Instant::now();
        }
        if last_in_call.elapsed() > PATIENCE || caller.is_some_and(Thread::is_dying) {
            task.kill();
            // The tenant can put off a task's death. Its caller, which waits unkillably, gets a reply anyway.
            return answers.recv_timeout(PATIENCE).ok();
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
        while let Some(order) = self.next_order(&mut task) {
            let result = match order {
                Order::Syscall(number, arguments) => task.syscall(number, arguments),
                Order::Release(start) => task.release(start).map(|()| 0),
            };
            let Some(result) = result else {
                break;
            };
            let _ = self.results.send(result);
            task.resume();
        }
        drop(task);
    }

    /// `None` once the delegate has been killed or its process has left it.
    fn next_order(&self, task: &mut Tracee) -> Option<Order> {
        loop {
            let mut polled = [&*self.bell, &task.leash.pidfd, &self.owner]
                .map(|source| PollFd::new(source, PollFlags::IN));
            let ready = poll(&mut polled, Some(&EXEC_CHECK));
            let [rung, killed, exited] = polled.map(|source| !source.revents().is_empty());
            let mut is_lost = || is_abandoned(self.process, task.leash.pid) || !task.keep_going();
            if killed || exited || (ready == Ok(0) && is_lost()) {
                return None;
            }
            if rung {
                let _ = rustix::io::read(&*self.bell, &mut [0; 8]);
                return self.calls.try_recv().ok();
            }
        }
    }
}

fn is_abandoned(process: u32, delegate: u32) -> bool {
    // A main thread that has ended has no memory, while the others go on.
    let other_threads = || {
        let threads = std::fs::read_dir(format!("/proc/{process}/task"))
            .into_iter()
            .flatten()
            .flatten();
        threads
            .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
            .any(|tid| share_memory(tid, delegate))
    };
    !share_memory(process, delegate) && !other_threads()
}
