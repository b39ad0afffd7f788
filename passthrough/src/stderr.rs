//! A line on the standard error of a program that has no preload to print it.

use std::io;

use abi::notices::{QUIET, is_on};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{AtFlags, FileType, StatxFlags, statx};
use rustix::process::{PidfdGetfdFlags, pidfd_getfd};

use crate::thread::Thread;

/// Those of `/dev/pts`.
const TERMINAL_MAJORS: std::ops::RangeInclusive<u32> = 136..=143;

/// Writes only to a pipe or a terminal: other files could act on the worker's credentials.
pub fn write(thread: &Thread, line: &str) -> io::Result<()> {
    let environment = thread.read("environ")?;
    let is_quiet = |entry: &[u8]| {
        let value = entry
            .strip_prefix(QUIET.to_bytes())
            .and_then(|rest| rest.strip_prefix(b"="));
        value.is_some_and(is_on)
    };
    if environment.split(|byte| *byte == 0).any(is_quiet) {
        return Ok(());
    }
    let theirs = pidfd_getfd(thread.pidfd()?, 2, PidfdGetfdFlags::empty())?;
    let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
    let status = statx(&theirs, "", flags, StatxFlags::TYPE | StatxFlags::INO)?;
    let is_plain = match FileType::from_raw_mode(status.stx_mode.into()) {
        FileType::Fifo => true,
        FileType::CharacterDevice => TERMINAL_MAJORS.contains(&status.stx_rdev_major),
        _ => false,
    };
    let device = rustix::fs::makedev(status.stx_dev_major, status.stx_dev_minor);
    let is_the_log = crate::maps::file_id(io::stderr())? == (device, status.stx_ino);
    let mut polled = [PollFd::new(&theirs, PollFlags::OUT)];
    if is_plain && !is_the_log && poll(&mut polled, Some(&Timespec::default()))? == 1 {
        rustix::io::write(&theirs, format!("rdmaproxy: {line}\n").as_bytes())?;
    }
    Ok(())
}
