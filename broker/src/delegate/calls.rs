//! The system calls that the parser can have a delegate make. A delegate is a traced task in an application's address
//! space. It has the application's credentials, and its seccomp filters are suspended.
//!
//! The parser chooses numbers and addresses, and never which system call is made. So it can change the application's
//! memory, and make verbs calls with files that it has already, but it cannot have the delegate run code.

use std::io;
use std::mem::offset_of;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use abi::verbs::RDMA_VERBS_IOCTL;
use common::packet;
use common::task::{Task, pid};
use linux_raw_sys::general::__user_cap_header_struct;
use rustix::net::SendFlags;
use rustix::process::{PidfdGetfdFlags, Resource, Rlimit, getpid, getrlimit, pidfd_getfd, prlimit};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use zerocopy::IntoBytes;

use super::tracee::Tracee;
use crate::channel::Received;
use crate::message::{Reply, Request};
use crate::sys::calls::{SYS_MSEAL, holds_file, memlock_limit, share_memory, shorten_slice};
use crate::sys::word;
use crate::tasks::{Credentials, Member, Tasks};
use crate::{Config, Error, command, remote_memory};

/// The delegate's number for the broker's end, until the broker has taken that.
const BROKER_END: u32 = 1;

/// A delegate that is ready for requests.
pub struct Delegate<'a, 'c> {
    pub tracee: &'a mut Tracee<'c>,
    config: &'a Config,
    tasks: &'a Tasks,
    /// The id of the application's process.
    process: u32,
    /// The delegate's own credentials. Under gVisor they are not compared, since a stub's never change.
    credentials: Option<Credentials>,
    /// The thread whose call it made last.
    last_caller: Option<Arc<Member>>,
    /// The broker's end of the socket pair, once that has been made.
    pub(super) socket: Option<OwnedFd>,
    /// The address of the sealed loop, once the delegate runs that.
    pub(super) code: Option<u64>,
    /// The delegate's `RLIMIT_MEMLOCK`, once it has been set.
    memlock: Option<u64>,
    /// The delegate's CPU affinity, once it has been set.
    cpus: Option<CpuSet>,
}

/// Whether no thread of `process` shares the task's memory any more, as after an exit or an `exec`.
pub fn is_abandoned(config: &Config, tracee: &Tracee<'_>, process: u32) -> bool {
    let shares = |tid| share_memory(tid, tracee.task.tid);
    // A main thread that has ended has no memory, while the other threads go on.
    !shares(process)
        && !Task::open(&config.proc, process).is_ok_and(|it| it.numbers_in("task").any(shares))
}

impl<'a, 'c> Delegate<'a, 'c> {
    /// Sets up a newly cloned task. Also returns the answer to the request that asked for it.
    pub fn new(
        config: &'a Config,
        tasks: &'a Tasks,
        tracee: &'a mut Tracee<'c>,
        process: u32,
        sandbox_pid: u64,
    ) -> Result<(Self, Reply), Error> {
        let failed = Error::cannot("examine a delegate");
        let own = Member::open(config, tracee.task.tid).map_err(&failed)?;
        let credentials = (!config.is_gvisor)
            .then(|| own.credentials())
            .transpose()
            .map_err(&failed)?;
        let mut delegate = Delegate {
            tracee,
            config,
            tasks,
            process,
            credentials,
            last_caller: None,
            socket: None,
            code: None,
            memlock: None,
            cpus: None,
        };
        // The application's limit may be low, and the delegate's descriptors are not the application's. Ours is above
        // the most files that a sandbox can have open.
        delegate.set_limit(
            Resource::Nofile,
            getrlimit(Resource::Nofile)
                .current
                .unwrap_or(libc::RLIM_INFINITY),
        )?;
        delegate.require(
            libc::SYS_close_range,
            &[0, u32::MAX.into()],
            "close its descriptors",
        )?;
        // A process group of its own hides it from job control. `setsid` would too, but the kernel's autogroups would
        // then schedule it apart from the application.
        delegate.require(libc::SYS_setpgid, &[], "leave the process group")?;
        let maps = own.task.file("maps").map_err(failed)?;
        Ok((delegate, Reply::of_value(sandbox_pid).with(maps)))
    }

    /// Carries out one request.
    pub fn carry_out(&mut self, received: Received<'_>) -> Result<Reply, Error> {
        const READ_WRITE: u32 = (libc::PROT_READ | libc::PROT_WRITE) as u32;
        let (number, arguments): (i64, &[u64]) = match received.request {
            Request::Take { number } => return Ok(Reply::default().with(self.take(number)?)),
            Request::StandIn { task } => {
                match task {
                    0 => self.end_if_abandoned()?,
                    _ => self.stand_in_for(task)?,
                }
                return Ok(Reply::of_value(self.memlock.unwrap_or(0)));
            }
            Request::Withdraw { sequence } => {
                return self.withdraw(self.code.ok_or_else(Error::invalid)?, sequence);
            }
            _ if self.code.is_some() => return Err(Error::invalid()),
            // gVisor could not unmap sealed code, and so could not reuse the stub.
            Request::StartLoop {
                code,
                command,
                scratch,
            } if !self.config.is_gvisor => {
                return self.start_loop(code, command, scratch);
            }
            Request::MakeSocket { scratch } => return self.make_socket(scratch),
            Request::Give { scratch, number } => {
                return self.give(
                    scratch,
                    number,
                    received.descriptor.ok_or_else(Error::invalid)?,
                );
            }
            Request::Release {
                filter,
                entry,
                stack,
                state,
            } => return self.release(filter, entry, stack, state),
            Request::Close { number } => {
                // An abandoned delegate keeps the old address space alive, and with it any mappings of the file.
                self.end_if_abandoned()?;
                (libc::SYS_close, &[number.into()])
            }
            Request::Verbs {
                task,
                number,
                request,
            } => {
                self.stand_in_for(task)?;
                (
                    libc::SYS_ioctl,
                    &[number.into(), RDMA_VERBS_IOCTL.into(), request],
                )
            }
            Request::Map {
                task,
                address,
                len,
                protection,
                flags,
                number,
                offset,
            } if protection & !READ_WRITE == 0 => {
                if task != 0 {
                    self.stand_in_for(task)?;
                }
                (
                    libc::SYS_mmap,
                    &[
                        address,
                        len,
                        protection.into(),
                        flags.into(),
                        number.into(),
                        offset,
                    ],
                )
            }
            Request::Unmap { address, len } => (libc::SYS_munmap, &[address, len]),
            Request::KeepFromForks { address, len } => (
                libc::SYS_madvise,
                &[address, len, word(libc::MADV_DONTFORK)],
            ),
            Request::Seal { address, len } => (SYS_MSEAL, &[address, len]),
            Request::ChangeDirectory { path } => (libc::SYS_chdir, &[path]),
            Request::SetCapabilities { header } => (
                libc::SYS_capset,
                &[
                    header,
                    header.wrapping_add(size_of::<__user_cap_header_struct>() as u64),
                ],
            ),
            _ => return Err(Error::invalid()),
        };
        let result = self.tracee.syscall(number, arguments)?;
        Ok(Reply {
            values: [word(result), self.memlock.unwrap_or(0), 0],
            ..Reply::default()
        })
    }

    /// Fails unless the kernel would treat the delegate's next call as one by the thread `tid`. Sharing the delegate's
    /// memory proves that the thread is the grant's. Its limit on locked memory and its CPUs are copied.
    fn stand_in_for(&mut self, tid: u32) -> Result<(), Error> {
        let own = self.tracee.task.tid;
        if !share_memory(tid, own) {
            return self.end_if_abandoned().and(Err(Error::Unfit));
        }
        let failed = Error::cannot("examine the caller");
        if let Some(own) = &self.credentials {
            // Reading fails if the last caller has ended, even if another thread has its id by now.
            let last = self
                .last_caller
                .as_ref()
                .filter(|last| last.task.tid == tid);
            let credentials = match last.and_then(|last| last.credentials().ok()) {
                Some(credentials) => credentials,
                None => {
                    let caller = self.tasks.open(tid).map_err(&failed)?;
                    self.last_caller
                        .insert(caller)
                        .credentials()
                        .map_err(&failed)?
                }
            };
            if credentials != *own {
                return Err(Error::Unfit);
            }
        }
        let memlock = self
            .config
            .memlock
            .map_or_else(|| memlock_limit(tid), Ok)
            .map_err(&failed)?;
        if self.memlock != Some(memlock) {
            self.set_limit(Resource::Memlock, memlock)?;
            self.memlock = Some(memlock);
        }
        // Affinity only decides the NUMA node of the pages that a registration faults in, so a failure is ignored.
        let cpus = sched_getaffinity(pid(tid).ok()).ok();
        if let Some(set) = cpus.filter(|_| cpus != self.cpus) {
            let _ = sched_setaffinity(Some(pid(own)?), &set);
            self.cpus = cpus;
        }
        Ok(())
    }

    fn end_if_abandoned(&self) -> Result<(), Error> {
        match is_abandoned(self.config, self.tracee, self.process) {
            true => Err(Error::Ended),
            false => Ok(()),
        }
    }

    /// Has the delegate, which has no descriptor yet, make a socket pair, and takes one end.
    fn make_socket(&mut self, scratch: u64) -> Result<Reply, Error> {
        let arguments = [word(libc::AF_UNIX), word(libc::SOCK_SEQPACKET), 0, scratch];
        self.require(libc::SYS_socketpair, &arguments, "make a socket pair")?;
        let socket = self.take(BROKER_END)?;
        // The parser could have put any socket under that number, and the broker must send only to the delegate.
        if packet::peer(&socket) != Some(self.tracee.task.tid) {
            return Err(Error::Lost);
        }
        self.socket = Some(socket);
        self.require(libc::SYS_close, &[BROKER_END.into()], "close a descriptor")
    }

    /// Passes a descriptor over the socket pair. The number that the kernel reports to the delegate goes through memory
    /// that the tenant can write, so it is never read: `kcmp` confirms the one that the parser expects.
    pub(super) fn give(
        &mut self,
        scratch: u64,
        number: u32,
        descriptor: impl AsFd,
    ) -> Result<Reply, Error> {
        // If the delegate were found frozen after the send, its next receive would get this descriptor.
        self.tracee.reach_entry(&mut 0)?;
        // A `msghdr` with no name and no data. The control message goes right after it.
        const HEADER: usize = size_of::<libc::msghdr>();
        let (tid, mut header) = (self.tracee.task.tid, [0u64; HEADER / 8]);
        header[offset_of!(libc::msghdr, msg_control) / 8] = scratch.wrapping_add(HEADER as u64);
        header[offset_of!(libc::msghdr, msg_controllen) / 8] = packet::CONTROL_LEN as u64;
        remote_memory::write(tid, scratch, header.as_bytes())
            .map_err(|_| tampered("the window"))?;
        let socket = self.socket.as_ref().ok_or_else(Error::invalid)?;
        packet::send(socket, &[], &[descriptor.as_fd()], SendFlags::DONTWAIT)
            .map_err(Error::cannot("send a descriptor to a delegate"))?;
        let arguments = [command::SOCKET.into(), scratch, word(libc::MSG_DONTWAIT)];
        let received = self.require(libc::SYS_recvmsg, &arguments, "receive a descriptor")?;
        match holds_file(tid, number.cast_signed(), descriptor.as_fd()) {
            true => Ok(received),
            false => Err(tampered("a descriptor on its way to the delegate")),
        }
    }

    /// Copies one of the delegate's descriptors.
    fn take(&self, number: u32) -> Result<OwnedFd, Error> {
        let taken = pidfd_getfd(
            &*self.tracee.pidfd,
            number.cast_signed(),
            PidfdGetfdFlags::empty(),
        );
        taken.map_err(Error::cannot("take a delegate's descriptor"))
    }

    /// Makes the delegate a ringer: a task that runs the tenant's code under the sandbox's filters and one more.
    fn release(&mut self, filter: u64, entry: u64, stack: u64, state: u64) -> Result<Reply, Error> {
        let install = [
            libc::SECCOMP_SET_MODE_FILTER.into(),
            libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW,
            filter,
        ];
        self.require(libc::SYS_set_tid_address, &[state], "announce its end")?;
        self.require(
            libc::SYS_prctl,
            &[word(libc::PR_SET_NO_NEW_PRIVS), 1],
            "give up privileges",
        )?;
        self.require(libc::SYS_seccomp, &install, "install its filter")?;
        // The ringer gets the broker's CPUs, within the sandbox's cpuset, and a short time slice. With the one CPU of a
        // pinned process that polls, or a long slice, it would still work but wait for that process.
        let tid = self.tracee.task.tid;
        let _ = sched_setaffinity(Some(pid(tid)?), &sched_getaffinity(Some(getpid()))?);
        let _ = shorten_slice(tid);
        self.tracee.release(entry, stack, state)?;
        Ok(Reply::default())
    }

    /// Has the delegate make a system call without which it is of no use. `action` completes "a delegate cannot".
    pub(super) fn require(
        &mut self,
        number: i64,
        arguments: &[u64],
        action: &str,
    ) -> Result<Reply, Error> {
        let errno = match i32::try_from(self.tracee.syscall(number, arguments)?) {
            Ok(result @ ..0) => result.wrapping_neg(),
            _ => return Ok(Reply::default()),
        };
        let reason = format!(
            "a delegate cannot {action}: {}",
            io::Error::from_raw_os_error(errno)
        );
        Err(Error::Refused(
            if errno == libc::ENOMEM {
                errno
            } else {
                libc::EIO
            },
            reason,
        ))
    }

    /// Sets both the soft and the hard limit of the delegate.
    fn set_limit(&self, resource: Resource, value: u64) -> Result<(), Error> {
        let value = Some(value).filter(|value| *value != libc::RLIM_INFINITY);
        let limit = Rlimit {
            current: value,
            maximum: value,
        };
        let set = prlimit(Some(pid(self.tracee.task.tid)?), resource, limit);
        set.map(drop).map_err(Error::cannot(
            "set a delegate's limits (it needs CAP_SYS_RESOURCE)",
        ))
    }
}

/// The refusal that says `what` the tenant has changed.
fn tampered(what: &str) -> Error {
    Error::refused(libc::EPERM, format!("{what} was tampered with"))
}
