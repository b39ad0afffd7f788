//! A task that shares an application's address space, and makes only the system calls that we dictate.

mod pool;
mod ringer;
mod table;
mod tracee;
mod tracer;
mod window;

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Weak};

use proxycore::schema::Role;
use proxycore::schema::rules::ACCESS_ON_DEMAND;
use proxycore::wire::RDMA_VERBS_IOCTL;
use proxycore::{Call, Caller, Errno, Failure, Frame, Mapping};
use rustix::process::{Resource, Rlimit, prlimit};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

pub(crate) use pool::Pool;
use table::Table;
pub(crate) use table::send_descriptors;
use tracer::{Tracer, Watched};
use window::Window;

use crate::sys::calls::soft_limit;
use crate::thread::{Standing, Thread, pid};
use crate::trouble;

/// A file that delegates keep once they have used it. Dropping this takes it from them, and then closes it.
pub struct Shared {
    file: OwnedFd,
    /// Delegates hold weak references to it.
    life: Option<Arc<()>>,
    pool: Arc<Pool>,
}

impl Shared {
    pub(crate) fn new(file: OwnedFd, pool: &Arc<Pool>) -> Shared {
        Shared {
            file,
            life: Some(Arc::new(())),
            pool: Arc::clone(pool),
        }
    }

    fn life(&self) -> Weak<()> {
        self.life.as_ref().map_or_else(Weak::new, Arc::downgrade)
    }
}

impl AsFd for Shared {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.life = None;
        self.pool.sweep();
    }
}

pub(crate) struct Delegate {
    tracer: Tracer,
    table: Table,
    window: Window,
    /// The caller's file system ids, and the delegate's own standing, when it was made.
    ids: (u32, u32),
    standing: Standing,
    /// As last set.
    memlock: Option<u64>,
    cpus: Option<CpuSet>,
    /// Replaces the caller's `RLIMIT_MEMLOCK`.
    pinned_bytes: Option<u64>,
}

/// What a delegate is made from, besides its task.
struct Parts {
    /// The window of an earlier delegate of the process: a sealed one can never be unmapped.
    spare: Option<Window>,
    seals: bool,
    pinned_bytes: Option<u64>,
}

impl Delegate {
    fn new(
        caller: Caller,
        thread: &Thread,
        tracer: Tracer,
        parts: Parts,
    ) -> Result<Delegate, Failure> {
        let task = tracer.watched(Some(thread));
        let own = Thread::open(tracer.pid()).map_err(trouble("find a delegate in /proc"))?;
        // The application may have few descriptors to spare; the delegate's are not its own.
        set_limit(tracer.pid(), Resource::Nofile, table::LIMIT)?;
        task.must(
            libc::SYS_close_range,
            &[0, u32::MAX.into(), 0],
            "close its descriptors",
        )?;
        // Out of the reach of job control. A session of its own would be scheduled apart from the application.
        task.must(libc::SYS_setpgid, &[], "leave the process group")?;
        let spare = parts
            .spare
            .filter(|window| window.is_in_place(task, &own, parts.seals));
        let address = match &spare {
            Some(window) => window.address(),
            None => Window::reserve(task)?,
        };
        let mut table = Table::new(task, Window::boundary_of(address))?;
        let window = match spare {
            Some(window) => window,
            None => Window::new(task, &own, &mut table, address, parts.seals)?,
        };
        let standing = own
            .standing()
            .map_err(trouble("read a delegate's credentials"))?;
        let mut delegate = Delegate {
            tracer,
            table,
            window,
            ids: (caller.uid, caller.gid),
            standing,
            memlock: None,
            cpus: None,
            pinned_bytes: parts.pinned_bytes,
        };
        // A parked task must not keep the application's directory from being unmounted.
        let root = delegate.window.put_sealed(b"/\0");
        let _ = delegate
            .tracer
            .watched(Some(thread))
            .syscall(libc::SYS_chdir, &[root])?;
        Ok(delegate)
    }

    fn stands_for(&self, caller: Caller, standing: &Standing) -> bool {
        self.ids == (caller.uid, caller.gid) && self.standing == *standing
    }

    pub fn call(&mut self, caller: &Thread, file: &Shared, call: &mut Call) -> Result<(), Failure> {
        self.follow(caller)?;
        let task = self.tracer.watched(Some(caller));
        let number = self.table.keep(task, file)?;
        if call
            .value(Role::RegionAccess)
            .is_some_and(|access| access & ACCESS_ON_DEMAND != 0)
        {
            self.table.mark_paging(number);
        }
        let lent = self
            .table
            .lend(task, &call.descriptors().collect::<Vec<_>>())?;

        let mut frame = Frame::new(call, self.window.boundary(), &lent);
        self.window.load(&frame);
        let result = task.syscall(
            libc::SYS_ioctl,
            &[number as u64, RDMA_VERBS_IOCTL.into(), frame.address],
        )?;
        self.window.unload(&mut frame);
        frame.unpack(call);

        if result.is_ok() && call.makes_descriptor() {
            call.created = Some(self.table.take_new(task)?);
        }
        // The call has taken effect, and must be booked even if the delegate has just been killed.
        let _ = self.table.tidy(task);
        Ok(result.map(drop)?)
    }

    pub fn map(
        &mut self,
        caller: &Thread,
        file: &Shared,
        mapping: Mapping,
    ) -> Result<u64, Failure> {
        self.follow(caller)?;
        let task = self.tracer.watched(Some(caller));
        let number = self.table.keep(task, file)?;
        let Mapping {
            address,
            length,
            protection,
            flags,
            offset,
        } = mapping;
        Ok(task.syscall(
            libc::SYS_mmap,
            &[
                address,
                length,
                protection as u64,
                flags as u64,
                number as u64,
                offset,
            ],
        )??)
    }

    /// Copies what a program may change without changing its standing.
    fn follow(&mut self, caller: &Thread) -> Result<(), Failure> {
        let memlock = match self.pinned_bytes {
            Some(budget) => budget,
            None => soft_limit(caller.tid, libc::RLIMIT_MEMLOCK as i32)
                .map_err(trouble("read the caller's limits"))?,
        };
        if self.memlock != Some(memlock) {
            set_limit(self.tracer.pid(), Resource::Memlock, memlock)?;
            self.memlock = Some(memlock);
        }
        // Pages that a registration faults in come from the node that it runs on. It is no matter of rights.
        let cpus = pid(caller.tid)
            .ok()
            .and_then(|tid| sched_getaffinity(Some(tid)).ok());
        if let (Some(set), true, Ok(own)) = (&cpus, cpus != self.cpus, pid(self.tracer.pid())) {
            let _ = sched_setaffinity(Some(own), set);
            self.cpus = cpus;
        }
        Ok(())
    }

    /// Closes the files that the application has closed.
    fn tidy(&mut self) {
        let _ = self.table.tidy(self.tracer.watched(None));
    }

    /// Ends the task, waits for that, and leaves its window.
    fn end(self) -> Window {
        self.window
    }
}

fn set_limit(task: u32, resource: Resource, value: u64) -> Result<(), Failure> {
    let value = Some(value).filter(|value| *value != libc::RLIM_INFINITY);
    let set = pid(task).and_then(|task| {
        Ok(prlimit(
            Some(task),
            resource,
            Rlimit {
                current: value,
                maximum: value,
            },
        )?)
    });
    set.map(drop).map_err(trouble(
        "set a delegate's limits (it needs CAP_SYS_RESOURCE)",
    ))
}

impl Watched<'_> {
    /// A system call without which the delegate is of no use.
    fn must(self, number: i64, arguments: &[u64], doing: &str) -> Result<u64, Failure> {
        self.syscall(number, arguments)?.map_err(|errno| {
            self.kill();
            let passed_on = if errno == Errno::ENOMEM {
                errno
            } else {
                Errno::EIO
            };
            Failure::refused(passed_on, format!("a delegate cannot {doing}: {errno}"))
        })
    }

    /// Ends a delegate that is not as we made it.
    fn distrust(self, what: &str) -> Failure {
        self.kill();
        Failure::refused(Errno::EPERM, format!("{what} was tampered with"))
    }
}
