//! A stub: the host process in which gVisor's systrap platform runs one application's address space.
//!
//! The application cannot clone a task on the host, so one of the stub's threads is made to clone the delegate, the task
//! that makes its verbs calls. The delegate's window, the memory that those calls pass through, goes where the
//! application cannot map. gVisor promises none of the layout that this relies on, so each assumption is checked.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use broker::message::Request;
use common::task::Task;
use parking_lot::Mutex;
use proxycore::{Errno, Failure};

use super::WINDOW_SIZE;
use crate::channel::{Broker, descriptor_of};
use crate::error::cannot;
use crate::maps::Vma;
use crate::threads::Threads;

/// The page size on x86-64, the only architecture whose stubs are known.
const PAGE: u64 = 4096;
/// How many windows a stub must have room for.
const MIN_WINDOWS: u64 = 16;

/// What the parser has found out about the stub of one program.
pub struct Stub {
    /// The oldest thread that runs the application. The stub's first task is left alone: it maps memory
    /// for the sentry, gVisor's kernel, and must not be interrupted.
    pub thread: Task,
    /// The range from the end of the application's addresses to the stub's own code. The application can
    /// neither map nor unmap there, so a window needs no `mseal`.
    pub reserved: Range<u64>,
    /// The stub's open `maps` file.
    maps: Mutex<File>,
    /// How many addresses [`Stub::next_window`] has given out.
    windows_made: AtomicU64,
}

impl Stub {
    /// Examines the stub whose first task is `process`, and refuses one whose layout is not the known one.
    pub fn open(broker: &Broker, threads: &Threads, process: u32) -> Result<Stub, Failure> {
        let failed = cannot("examine a stub process");
        let children = threads.open(process).map_err(&failed)?.children();
        let oldest = *children
            .first()
            .ok_or_else(|| unknown_layout("its stub has no threads"))?;
        let maps = broker
            .ask(Request::OpenMaps { task: oldest })
            .and_then(descriptor_of);
        let mut maps = File::from(maps.map_err(cannot("examine a stub process"))?);
        Ok(Stub {
            thread: threads.open(oldest).map_err(&failed)?,
            reserved: reserved_range(&Vma::all_in(&mut maps).map_err(&failed)?)?,
            maps: Mutex::new(maps),
            windows_made: AtomicU64::new(0),
        })
    }

    /// Reads the stub's mappings.
    pub fn mappings(&self) -> io::Result<Vec<Vma>> {
        Vma::all_in(&mut self.maps.lock())
    }

    /// Returns an address for one more window, from the top of the reserved range down, until that is used up.
    pub fn next_window(&self) -> Option<u64> {
        let count = self.windows_made.fetch_add(1, Ordering::Relaxed) + 1;
        // A page is left free below the code, so that the two never merge.
        let address = (self.reserved.end - PAGE).checked_sub(count * WINDOW_SIZE)?;
        Some(address).filter(|address| *address >= self.reserved.start)
    }
}

/// The refusal for a sandbox whose layout is not systrap's known one. `finding` says what differs.
pub fn unknown_layout(finding: &str) -> Failure {
    let reason = format!(
        "this runsc does not lay a program out as the systrap platform that rdmaproxy knows: {finding}; \
         run it with --platform=systrap, and try its version with `rdmaproxy selftest --runtime runsc`"
    );
    Failure::refused(Errno::EOPNOTSUPP, reason)
}

/// Finds [`Stub::reserved`] from the stub's mappings. systrap keeps the top 1/128 of the address space from the
/// application, and puts its own code in there.
fn reserved_range(vmas: &[Vma]) -> Result<Range<u64>, Failure> {
    if cfg!(not(target_arch = "x86_64")) {
        return Err(unknown_layout("only x86-64 is known"));
    }
    // All of the application's mappings are shared with the sentry, so the first private code is the stub's.
    let code = vmas.iter().position(|vma| &vma.permissions == b"r-xp");
    let (below, above) = vmas.split_at(code.ok_or_else(|| unknown_layout("its stub has no code"))?);
    let code = above[0].pages.start;
    let top = code
        .checked_next_power_of_two()
        .unwrap_or(0)
        .saturating_sub(PAGE);
    // `top >> 7` is that 1/128, rounded down here to whole pages.
    let start = top - (top >> 7) / PAGE * PAGE;
    // A program's stack lies just under its highest address, so a new limit would show here.
    if below
        .iter()
        .any(|vma| vma.pages.end > start && !vma.is_window)
    {
        return Err(unknown_layout(
            "the application has memory in the stub's range",
        ));
    }
    if code < start + PAGE + MIN_WINDOWS * WINDOW_SIZE {
        return Err(unknown_layout("there is no room below the stub's code"));
    }
    Ok(start..code)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reserved(lines: &[&str]) -> Result<Range<u64>, String> {
        let vmas: Vec<_> = lines.iter().map(|line| Vma::parse(line).unwrap()).collect();
        reserved_range(&vmas).map_err(|failure| failure.to_string())
    }

    #[test]
    fn only_the_known_layout_has_a_reserved_range() {
        let stack = "7efff0000000-7efff0001000 rw-s 00001000 00:01 5 /memfd:runsc-memory (deleted)";
        let high = "7f0000000000-7f0000001000 rw-s 00001000 00:01 5 /memfd:runsc-memory (deleted)";
        let window =
            "7f1000000000-7f1000030000 r--s 00000000 00:01 9    /memfd:rdmaproxy-window (deleted)";
        let code = "7f8000000000-7f8000005000 r-xp 00000000 00:00 0 ";
        let low_code = "7f0000001000-7f0000006000 r-xp 00000000 00:00 0 ";
        assert_eq!(
            reserved(&[stack, window, code]),
            Ok(0x7f00_0000_0000..0x7f80_0000_0000)
        );
        for (lines, finding) in [
            (&[stack][..], "has no code"),
            (&[high, code], "has memory in the stub's range"),
            (&[stack, low_code], "no room"),
        ] {
            let refusal = reserved(lines).unwrap_err();
            assert!(
                refusal.contains(finding) && refusal.contains("systrap"),
                "{refusal}"
            );
        }
    }
}
