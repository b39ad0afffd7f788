//! Writes a message to the standard error of a program in the sandbox.
//!
//! The preload, our library in the sandbox, normally prints why a call failed. This is for programs that have not
//! loaded it.

use std::io;

use abi::notices::{QUIET, is_on};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{AtFlags, FileType, StatxFlags, statx};

use crate::tasks::Member;

/// The major numbers of the pseudo-terminals in `/dev/pts`.
const TERMINAL_MAJORS: std::ops::RangeInclusive<u32> = 136..=143;

/// Writes one line to the thread's standard error, unless its environment asks for quiet.
///
/// Only a pipe or a terminal is written to, since other files could treat the write as a command from this process, the
/// broker, which is root. The line is dropped if the file is full, or if it is the grant's own log, which has the
/// message already.
pub fn write(thread: &Member, line: &str) -> io::Result<()> {
    let environment = thread.task.read("environ")?;
    let is_quiet = |entry: &[u8]| {
        let value = entry
            .strip_prefix(QUIET.to_bytes())
            .and_then(|rest| rest.strip_prefix(b"="));
        value.is_some_and(is_on)
    };
    if environment.split(|byte| *byte == 0).any(is_quiet) {
        return Ok(());
    }
    let stderr = thread.descriptor(libc::STDERR_FILENO.cast_unsigned())?;
    let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
    let status = statx(&stderr, "", flags, StatxFlags::TYPE | StatxFlags::INO)?;
    let is_pipe_or_terminal = match FileType::from_raw_mode(status.stx_mode.into()) {
        FileType::Fifo => true,
        FileType::CharacterDevice => TERMINAL_MAJORS.contains(&status.stx_rdev_major),
        _ => false,
    };
    let device = rustix::fs::makedev(status.stx_dev_major, status.stx_dev_minor);
    let log = rustix::fs::fstat(io::stderr())?;
    let is_log = (log.st_dev, log.st_ino) == (device, status.stx_ino);
    let mut polled = [PollFd::new(&stderr, PollFlags::OUT)];
    if is_pipe_or_terminal && !is_log && poll(&mut polled, Some(&Timespec::default()))? == 1 {
        rustix::io::write(&stderr, format!("rdmaproxy: {line}\n").as_bytes())?;
    }
    Ok(())
}
