//! Starts a delegate's sealed loop, and takes a command back from one that cannot go on.
//!
//! [`crate::command`] describes the loop. Its code is a memfd that nobody can write, and `mseal` keeps the mapping in
//! place. The delegate stays traced, so it dies with the broker and nobody else can attach to it.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::AsRawFd;
use std::sync::OnceLock;

use abi::arch::registers::{PROGRAM_COUNTER, RESULT};
use rustix::event::{EventfdFlags, eventfd};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, fstat, major, memfd_create, minor};

use super::calls::Delegate;
use crate::message::Reply;
use crate::sys::calls::SYS_MSEAL;
use crate::sys::loop_code::{self, REGISTERS};
use crate::sys::ptrace::RESTART_RESULTS;
use crate::sys::word;
use crate::{Error, command};

/// The name of the memfd with the loop's code.
const NAME: &str = "rdmaproxy-loop";

/// Opens the loop's code for reading, with a file offset of its own.
fn open_code() -> io::Result<File> {
    static CODE: OnceLock<File> = OnceLock::new();
    let memfd = match CODE.get() {
        Some(memfd) => memfd,
        None => {
            let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
            let mut memfd = File::from(memfd_create(NAME, flags)?);
            memfd.write_all(loop_code::code())?;
            let fixed = SealFlags::WRITE | SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL;
            fcntl_add_seals(&memfd, fixed)?;
            CODE.get_or_init(|| memfd)
        }
    };
    File::open(format!("/proc/self/fd/{}", memfd.as_raw_fd()))
}

impl Delegate<'_, '_> {
    /// Carries out [`Request::StartLoop`](crate::message::Request::StartLoop).
    pub(super) fn start_loop(
        &mut self,
        code: u64,
        command: u64,
        scratch: u64,
    ) -> Result<Reply, Error> {
        let file = open_code().map_err(Error::cannot("open a delegate's code"))?;
        self.give(scratch, command::RESULT, &file)?;
        let Some(code) = self.seal_code(code, &file)? else {
            return self.require(
                libc::SYS_close,
                &[command::RESULT.into()],
                "close a descriptor",
            );
        };
        let wake = eventfd(0, EventfdFlags::CLOEXEC)?;
        let done = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        self.give(scratch, command::WAKE, &wake)?;
        self.give(scratch, command::DONE, &done)?;
        let socket = self.socket.take().ok_or_else(Error::invalid)?;
        self.tracee.run_from(&[
            (PROGRAM_COUNTER, code),
            (REGISTERS.command, command),
            (REGISTERS.sequence, 0),
            (REGISTERS.polls, 0),
            (REGISTERS.scratch, scratch),
        ])?;
        self.code = Some(code);
        Ok(Reply::of_value(code)
            .with(socket)
            .with(file)
            .with(wake)
            .with(done))
    }

    /// Seals the mapping of the code at `known`, or a new one if that is 0, and returns its address. Returns `None` if
    /// the kernel has no `mseal`, a security module forbids the mapping, or something else lies there.
    fn seal_code(&mut self, known: u64, file: &File) -> Result<Option<u64>, Error> {
        let len = rustix::param::page_size() as u64;
        let (protection, flags) = (
            word(libc::PROT_READ | libc::PROT_EXEC),
            word(libc::MAP_SHARED),
        );
        if self.tracee.syscall(SYS_MSEAL, &[])? != 0 {
            return Ok(None);
        }
        let address = match known {
            0 => word(self.tracee.syscall(
                libc::SYS_mmap,
                &[0, len, protection, flags, command::RESULT.into()],
            )?),
            _ => known,
        };
        if self.tracee.syscall(SYS_MSEAL, &[address, len])? != 0 {
            return Ok(None);
        }
        // The check comes after the seal: until then, the tenant could replace the mapping. The name rules out a
        // System V segment, whose inode number the tenant can choose.
        let status = fstat(file)?;
        let expected = format!(
            "{address:08x}-{:08x} r-xs 00000000 {:02x}:{:02x} {} /memfd:{NAME} (deleted)",
            address.wrapping_add(len),
            major(status.st_dev),
            minor(status.st_dev),
            status.st_ino
        );
        let is_expected = |line: Vec<u8>| {
            let words = line
                .split(|byte| *byte == b' ')
                .filter(|word| !word.is_empty());
            words.eq(expected.split(' ').map(str::as_bytes))
        };
        let lines = BufReader::new(self.tracee.task.file("maps")?).split(b'\n');
        Ok(lines
            .map_while(Result::ok)
            .any(is_expected)
            .then_some(address))
    }

    /// Carries out [`Request::Withdraw`](crate::message::Request::Withdraw) for the loop whose code is at `code`.
    pub(super) fn withdraw(&mut self, code: u64, sequence: u64) -> Result<Reply, Error> {
        let Some(registers) = self.tracee.stop_if_asleep()? else {
            return Ok(Reply::default());
        };
        let (offset, returned) = (
            registers[PROGRAM_COUNTER].wrapping_sub(code),
            loop_code::returned(),
        );
        let result = registers[if offset == returned {
            RESULT
        } else {
            REGISTERS.result
        }];
        let has_returned = registers[REGISTERS.sequence] == sequence
            && offset >= returned
            && !RESTART_RESULTS.contains(&result.cast_signed());
        self.tracee
            .restart_at(code, (REGISTERS.sequence, sequence))?;
        match has_returned {
            true => Ok(Reply {
                values: [1, result, 0],
                ..Reply::default()
            }),
            false => Err(Error::Frozen),
        }
    }
}
