//! A task that shares an application's address space, and makes only the system calls that we dictate.

mod inject;
mod leash;
mod pool;
mod ringer;
mod shared;
mod stub;
mod table;
mod tracee;
mod tracer;
mod window;
mod zombies;

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use abi::verbs::RDMA_VERBS_IOCTL;
use proxycore::schema::Role;
use proxycore::schema::rules::ACCESS_ON_DEMAND;
use proxycore::{Call, Caller, Errno, Failure, Frame, Mapping};
use rustix::process::{Resource, Rlimit, prlimit};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use zerocopy::IntoBytes;

pub(crate) use pool::Pool;
pub(crate) use shared::Mapper;
pub use shared::Shared;
pub(crate) use stub::{Stub, unknown_layout};
use table::Table;
pub(crate) use table::send_descriptors;
use tracer::{Origin, Tracer, Watched};
use window::Window;

use crate::sys::calls::{share_memory, soft_limit};
use crate::thread::{Standing, Thread, pid};
use crate::trouble;

pub(crate) struct Delegate {
    tracer: Tracer,
    table: Table,
    window: Window,
    /// The caller's file system ids, and the delegate's own standing, when it was made. A stub's never change.
    credentials: Option<((u32, u32), Standing)>,
    /// As last set.
    memlock: Option<u64>,
    cpus: Option<CpuSet>,
    /// Replaces the caller's `RLIMIT_MEMLOCK`.
    pinned_bytes: Option<u64>,
    last_used: Instant,
}

/// What a delegate is made from, besides its task.
struct Parts {
    /// The window of an earlier delegate of the process: a sealed one can never be unmapped.
    spare: Option<Window>,
    seals: bool,
    pinned_bytes: Option<u64>,
    stub: Option<Arc<Stub>>,
}

impl Delegate {
    fn new(
        caller: Caller,
        thread: &Thread,
        tracer: Tracer,
        parts: Parts,
    ) -> Result<Delegate, Failure> {
        let task = tracer.watched(Some(thread));
        let own = task
            .with_pid(Thread::open)
            .map_err(trouble("find a delegate in /proc"))?;
        // The application may have few descriptors to spare; the delegate's are not its own.
        set_limit(task, Resource::Nofile, table::LIMIT)?;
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
            None => Window::reserve(task, parts.stub.as_deref())?,
        };
        let mut table = Table::new(task, Window::boundary_of(address))?;
        let window = match spare {
            Some(window) => window,
            None => Window::new(task, &own, &mut table, address, parts.seals)?,
        };
        let credentials = match parts.stub {
            Some(_) => None,
            None => {
                let standing = own.standing();
                let standing = standing.map_err(trouble("read a delegate's credentials"))?;
                Some(((caller.uid, caller.gid), standing))
            }
        };
        let mut delegate = Delegate {
            tracer,
            table,
            window,
            credentials,
            memlock: None,
            cpus: None,
            last_used: Instant::now(),
            pinned_bytes: (parts.pinned_bytes).or(parts.stub.as_ref().map(|stub| stub.memlock)),
        };
        // A parked task must not keep the application's directory from being unmounted.
        let root = delegate.window.put_sealed(b"/\0");
        let _ = delegate
            .tracer
            .watched(Some(thread))
            .syscall(libc::SYS_chdir, &[root])?;
        if parts.stub.is_some() {
            delegate.drop_capabilities(thread)?;
        }
        Ok(delegate)
    }

    /// A stub has the sentry's capabilities, which the application was not granted.
    fn drop_capabilities(&mut self, thread: &Thread) -> Result<(), Failure> {
        const VERSION_3: u32 = 0x2008_0522;
        // A `cap_user_header_t` for the task itself, and two empty `cap_user_data_t`.
        let header = self
            .window
            .put_sealed([VERSION_3, 0, 0, 0, 0, 0, 0, 0].as_bytes());
        let task = self.tracer.watched(Some(thread));
        task.must(
            libc::SYS_capset,
            &[header, header + 8],
            "drop its capabilities",
        )
        .map(drop)
    }

    fn stands_for(&self, caller: Caller, standing: Option<&Standing>) -> bool {
        (self.credentials.as_ref())
            .is_none_or(|(ids, own)| *ids == (caller.uid, caller.gid) && Some(own) == standing)
    }

    /// The half of its window that the kernel writes to.
    pub fn output_pages(&self) -> Range<u64> {
        self.window.boundary()..self.window.address() + Window::SIZE
    }

    pub fn unmap(&mut self, pages: &Range<u64>) -> Result<(), Failure> {
        let task = self.tracer.watched(None);
        task.must(
            libc::SYS_munmap,
            &[pages.start, pages.end - pages.start],
            "unmap",
        )
        .map(drop)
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
        );
        if matches!(result, Err(Failure::Lost(_))) {
            file.note_lost_call(self.tracer.leash());
        }
        let result = result?;
        self.window.unload(&mut frame);
        frame.unpack(call);

        if result.is_ok() && call.makes_descriptor() {
            call.created = Some(self.table.take_new(task)?);
        }
        // The call has taken effect, and must be booked even if the delegate has just been killed.
        let _ = self.table.tidy(task);
        result
            .map(drop)
            .map_err(|errno| self.explain(errno, caller, call))
    }

    /// Adds the cause to the kernel's error, if the call would have pinned more than the memlock limit allows.
    fn explain(&self, errno: Errno, caller: &Thread, call: &Call) -> Failure {
        let (Errno::ENOMEM | Errno::EPERM, Some(limit)) = (errno, self.memlock) else {
            return errno.into();
        };
        let region = call
            .value(Role::RegionLength)
            .filter(|_| call.find(Role::Descriptor).is_none());
        let queues = call.queue_buffers().into_iter().map(|(_, length)| length);
        let page = rustix::param::page_size() as u64;
        let asked = queues
            .chain(region)
            .fold(0, |sum: u64, length| sum.saturating_add(length));
        let pinned = caller.status("VmPin").ok();
        let pinned = pinned
            .and_then(|text| text.strip_suffix(" kB")?.parse::<u64>().ok())
            .unwrap_or(0)
            * 1024;
        // The kernel counts whole pages.
        if asked == 0
            || asked.saturating_add(pinned + 2 * page) <= limit
            || limit == libc::RLIM_INFINITY
        {
            return errno.into();
        }
        let reason = format!(
            "memlock: asked {asked}, used {pinned}, limit {limit}; raise the locked-memory limit (`ulimit -l`, \
             or the container's), or set pinned_bytes under [limits] in the policy"
        );
        Failure::explained(errno, reason)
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
            set_limit(self.tracer.watched(None), Resource::Memlock, memlock)?;
            self.memlock = Some(memlock);
        }
        // Pages that a registration faults in come from the node that it runs on. It is no matter of rights.
        let cpus = pid(caller.tid)
            .ok()
            .and_then(|tid| sched_getaffinity(Some(tid)).ok());
        if let Some(set) = cpus.filter(|_| cpus != self.cpus) {
            let _ =
                (self.tracer.leash()).with_pid(|own| Ok(sched_setaffinity(Some(pid(own)?), &set)?));
            self.cpus = cpus;
        }
        Ok(())
    }

    /// Closes the files that the application has closed. False if it is frozen, or has ended.
    fn tidy(&mut self) -> bool {
        self.table.tidy(self.tracer.watched(None)).is_ok()
    }

    /// Whether it shares this thread's memory. A killed one has none, so this finds it before its tracer does.
    fn is_in(&self, thread: &Thread) -> bool {
        let shares = self
            .tracer
            .leash()
            .with_pid(|own| Ok(share_memory(thread.tid, own)));
        !self.tracer.has_ended() && shares.unwrap_or(false)
    }
}

fn set_limit(task: Watched<'_>, resource: Resource, value: u64) -> Result<(), Failure> {
    let value = Some(value).filter(|value| *value != libc::RLIM_INFINITY);
    let set = task.with_pid(|task| {
        Ok(prlimit(
            Some(pid(task)?),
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
