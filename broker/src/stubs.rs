//! The stubs of a gVisor sandbox that have used a device. A stub is the host process in which the sentry, gVisor's
//! kernel, runs one program.
//!
//! Each has a userfaultfd, which blocks the sentry when it takes a page away until the parser has unpinned that page.
//! Its descriptor lies in the sentry's own table, so it outlives both the parser and the broker.

use std::collections::HashMap;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use abi::cast::low_u32;
use linux_raw_sys::general::UFFD_USER_MODE_ONLY;
use parking_lot::Mutex;
use rustix::fs::Dir;
use rustix::process::{Signal, pidfd_send_signal};

use crate::host::stat_behind;
use crate::inject::{find_instruction, inject};
use crate::message::Reply;
use crate::sys::ptrace::Ptrace;
use crate::tasks::Member;
use crate::{Config, Error};

/// How much of a stub's code is searched for a system call instruction.
const CODE_LEN: usize = 4096;

/// The attached stubs, by the id of their thread. The sentry reuses its stubs, and never ends one.
#[derive(Default)]
pub struct Stubs(Mutex<HashMap<u32, Arc<Stub>>>);

/// One attached stub.
pub struct Stub {
    /// The thread that is made to make system calls.
    pub thread: Arc<Member>,
    /// The address of a system call instruction in the stub's code.
    pub instruction: u64,
    /// A pidfd for the sentry.
    sentry: OwnedFd,
    /// The stub's number for its userfaultfd, once it has one.
    userfault: Mutex<Option<u32>>,
    /// Held during an injection, since a thread can have only one tracer at a time.
    injecting: Mutex<()>,
}

impl Stubs {
    /// Returns the attached stub whose thread is `tid`.
    pub fn get(&self, tid: u32) -> Result<Arc<Stub>, Error> {
        let stub = self.0.lock().get(&tid).cloned();
        stub.filter(|stub| stub.thread.task.exists())
            .ok_or(Error::Kernel(libc::ESRCH))
    }

    /// Records a stub, and has it create its userfaultfd, unless both have been done.
    pub fn attach(&self, thread: Arc<Member>, code: u64, sentry: &Member) -> Result<Reply, Error> {
        let tid = thread.task.tid;
        let stub = self.get(tid).or_else(|_| {
            let stub = Arc::new(Stub {
                instruction: find_instruction(tid, code, CODE_LEN)?,
                sentry: sentry.pidfd()?,
                thread,
                userfault: Mutex::default(),
                injecting: Mutex::default(),
            });
            let mut stubs = self.0.lock();
            stubs.retain(|_, stub| stub.thread.task.exists());
            io::Result::Ok(Arc::clone(stubs.entry(tid).or_insert(stub)))
        })?;
        let mut userfault = stub.userfault.lock();
        let is_new = userfault.is_none();
        let number = match *userfault {
            Some(number) => number,
            None => {
                // With these flags the call needs no privilege.
                let flags =
                    (libc::O_NONBLOCK | libc::O_CLOEXEC) as u64 | u64::from(UFFD_USER_MODE_ONLY);
                *userfault.insert(low_u32(stub.require(libc::SYS_userfaultfd, &[flags])?))
            }
        };
        Ok(Reply::of_value(is_new.into()).with(stub.thread.descriptor(number)?))
    }

    /// Kills the sentry of an attached stub, which may have died.
    pub fn kill_sentry(&self, tid: u32) -> Result<Reply, Error> {
        let stubs = self.0.lock();
        pidfd_send_signal(
            &stubs.get(&tid).ok_or_else(Error::invalid)?.sentry,
            Signal::KILL,
        )?;
        Ok(Reply::default())
    }

    /// Lets the sandbox go on after its parser and all delegates have died. Mappings are then all that keeps the
    /// devices' files open, and so their pages pinned. Those go first, and only then the userfaultfds.
    pub fn release_all(&self, config: &Config) -> io::Result<()> {
        let mut stubs = self.0.lock();
        stubs.retain(|_, stub| stub.thread.task.exists());
        stubs
            .values()
            .try_for_each(|stub| stub.unmap_devices(config))?;
        for stub in stubs.values() {
            if let Some(number) = stub.userfault.lock().take() {
                stub.require(libc::SYS_close, &[number.into()])?;
            }
        }
        Ok(())
    }
}

impl Stub {
    /// Has the stub's thread make one system call. Returns the result or negated errno, and any task that it cloned.
    pub fn inject(&self, number: i64, arguments: &[u64]) -> io::Result<(i64, Option<Ptrace>)> {
        let _injecting = self.injecting.lock();
        inject(
            &self.thread.task,
            |_| Ok(self.instruction),
            number,
            arguments,
        )
    }

    /// Has the stub's thread make one system call that must succeed.
    fn require(&self, number: i64, arguments: &[u64]) -> io::Result<u64> {
        let (result, _) = self.inject(number, arguments)?;
        u64::try_from(result)
            .map_err(|_| io::Error::from_raw_os_error(low_u32(result.unsigned_abs()).cast_signed()))
    }

    /// Removes every mapping of a granted device. Each entry of `map_files` is named `START-END`, in hexadecimal.
    fn unmap_devices(&self, config: &Config) -> io::Result<()> {
        let task = &self.thread.task;
        let entries: Vec<_> = Dir::new(task.file("map_files")?)?.collect::<Result<_, _>>()?;
        for name in entries
            .iter()
            .filter_map(|entry| entry.file_name().to_str().ok())
        {
            let hex = |digits| u64::from_str_radix(digits, 16).ok();
            let number =
                stat_behind(task, &format!("map_files/{name}")).map_or(0, |file| file.device);
            if config.devices.iter().any(|device| device.number == number)
                && let Some((start, end)) = name
                    .split_once('-')
                    .and_then(|(start, end)| hex(start).zip(hex(end)))
            {
                self.require(libc::SYS_munmap, &[start, end - start])?;
            }
        }
        Ok(())
    }
}
