//! A stub: the host process in which gVisor's systrap platform runs one application address space.
//!
//! Its application cannot clone a task on the host, so the worker has one of the stub's threads do that.
//! gVisor promises none of the layout that this relies on, so each assumption is checked.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use proxycore::{Errno, Failure};

use super::inject::{find_instruction, inject};
use super::window::Window;
use crate::maps::Vma;
use crate::sys::ptrace::Task;
use crate::thread::Thread;
use crate::trouble;

const PAGE: u64 = 4096;
/// The windows that a stub must have room for.
const FEWEST_WINDOWS: u64 = 16;

pub(crate) struct Stub {
    /// The oldest thread that runs the application. The stub's first task is left alone: it maps memory
    /// for the sentry, and must not be interrupted.
    pub thread: Thread,
    /// From the end of the application's addresses to the stub's own code. The application can neither map
    /// nor unmap there, so a window needs no `mseal`.
    pub reserved: Range<u64>,
    /// The address of a system call instruction in the stub's code, which the application cannot write.
    pub instruction: u64,
    /// The `RLIMIT_MEMLOCK` of its delegates. The application's own is known only to the sentry.
    pub memlock: u64,
    windows_made: AtomicU64,
    /// A thread can have one tracer at a time.
    injecting: Mutex<()>,
}

impl Stub {
    /// `process` is the stub's first task.
    pub fn open(process: &Thread, memlock: u64) -> Result<Stub, Failure> {
        let failed = trouble("examine a stub process");
        let children = process.children().map_err(&failed)?;
        let oldest = children
            .first()
            .ok_or_else(|| unknown_layout("its stub has no threads"))?;
        let thread = Thread::open(*oldest).map_err(&failed)?;
        let reserved = reserved_range(&Vma::all_of(&thread).map_err(&failed)?)?;
        Ok(Stub {
            instruction: find_instruction(&thread, reserved.end, PAGE as usize)
                .map_err(|_| unknown_layout("its stub's code makes no system call"))?,
            thread,
            reserved,
            memlock,
            windows_made: AtomicU64::new(0),
            injecting: Mutex::new(()),
        })
    }

    /// An address for one more window, from the top of the reserved range down.
    pub fn next_window(&self) -> Option<u64> {
        let count = self.windows_made.fetch_add(1, Ordering::Relaxed) + 1;
        // A page is left free below the code, so that the two never merge.
        let address = (self.reserved.end - PAGE).checked_sub(count * Window::SIZE)?;
        Some(address).filter(|address| *address >= self.reserved.start)
    }

    /// As [`inject`], in the stub's thread.
    pub fn inject(&self, number: i64, arguments: [u64; 6]) -> Result<(i64, Option<Task>), Failure> {
        let _turn = self.injecting.lock();
        inject(&self.thread, |_| Ok(self.instruction), number, arguments).map_err(trouble(
            "trace a stub process (it needs CAP_SYS_PTRACE, and no other tracer)",
        ))
    }
}

/// The refusal for a sandbox that is not built as we know systrap to be.
pub(crate) fn unknown_layout(finding: &str) -> Failure {
    let reason = format!(
        "this runsc does not lay a program out as the systrap platform that rdmaproxy knows: {finding}; \
         run it with --platform=systrap, and try its version with `rdmaproxy selftest --runtime runsc`"
    );
    Failure::refused(Errno::EOPNOTSUPP, reason)
}

/// systrap keeps the top 1/128 of the address space from the application, and puts its code in there.
fn reserved_range(vmas: &[Vma]) -> Result<Range<u64>, Failure> {
    if cfg!(not(target_arch = "x86_64")) {
        return Err(unknown_layout("only x86-64 is known"));
    }
    // All of the application's mappings are shared with the sentry.
    let code = vmas.iter().position(|vma| &vma.permissions == b"r-xp");
    let (below, above) = vmas.split_at(code.ok_or_else(|| unknown_layout("its stub has no code"))?);
    let code = above[0].pages.start;
    let top = code
        .checked_next_power_of_two()
        .unwrap_or(0)
        .saturating_sub(PAGE);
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
    if code < start + PAGE + FEWEST_WINDOWS * Window::SIZE {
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
