//! Under gVisor, gives the child of a `fork` its own copy of the pinned pages, as Linux does.
//!
//! Pinned pages are those that an RDMA device can reach. They are marked `MADV_DONTFORK`, so the child has holes in
//! their place. They are copied just before the fork, and the child moves the copies into the holes. libc may touch a
//! hole before it runs the child's fork handler, so a `SIGSEGV` handler is installed for the duration of the fork and
//! fills the holes too.
//!
//! Copying can fail without a report. Pages that are unreadable, or for whose copy there is no memory, stay holes, and
//! the child gets `SIGSEGV` if it touches them.

use core::cell::UnsafeCell;
use core::ffi::c_int;
use core::ptr;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::SeqCst;

use linux_raw_sys::general::{
    __NR_mprotect, __NR_mremap, MADV_DOFORK, MREMAP_FIXED, MREMAP_MAYMOVE, PROT_READ, SA_ONSTACK,
    SA_SIGINFO, SIGSEGV,
};

use super::page_vec::PageVec;
use super::state::is_in_use;
use super::{key, maps, pinned};
use crate::libc::{self, SignalAction};
use crate::sys::{self, syscall};

/// How many milliseconds a fork and a call wait for each other. The wait is bounded because one of them may be in a
/// signal handler that interrupted the other.
const TIMEOUT_MS: usize = 10_000;
/// How many bytes above our stack frame the frames of libc's `fork` may reach. This is an estimate.
const FORK_FRAMES: usize = 512;

/// The index at which [`PageVec::insert`] appends.
const AT_END: usize = usize::MAX;

/// The [`libc::thread_id`] of the thread that is forking, or 0.
static FORKER: AtomicUsize = AtomicUsize::new(0);
/// How many calls to the worker, the host process that serves this sandbox, are under way.
static CALLS: AtomicUsize = AtomicUsize::new(0);

/// A copy of a range of pinned pages, for the child.
#[derive(Clone, Copy)]
struct PageCopy {
    /// The address of the copy.
    copy: usize,
    /// The address of the pinned pages, to which the child moves the copy.
    original: usize,
    len: usize,
    /// The `PROT_*` bits of the pinned pages.
    protection: u32,
}

/// What [`prepare`] leaves for the handlers that run after the fork.
struct PreparedFork {
    /// The id of the process that forks.
    parent: usize,
    copies: PageVec<PageCopy>,
    /// The program's own action for `SIGSEGV`.
    action: SignalAction,
}

struct PreparedCell(UnsafeCell<PreparedFork>);

// SAFETY: only the thread in `FORKER` uses the cell, except that `on_fault` reads `parent` on any thread. That field is
// written only before the handler is installed.
unsafe impl Sync for PreparedCell {}

const NO_ACTION: SignalAction = SignalAction {
    handler: 0,
    mask: [0; 16],
    flags: 0,
    restorer: 0,
};

static PREPARED: PreparedCell = PreparedCell(UnsafeCell::new(PreparedFork {
    parent: 0,
    copies: PageVec::new(),
    action: NO_ACTION,
}));

/// Makes forks wait while it lives. A call holds one, because pages that it pins are not marked `MADV_DONTFORK` until
/// its answer has been read.
pub struct ForkGuard;

/// Waits up to [`TIMEOUT_MS`] until no other thread is forking, and then makes forks wait until the guard is dropped.
pub fn block_forks() -> ForkGuard {
    for _ in 0..TIMEOUT_MS {
        CALLS.fetch_add(1, SeqCst);
        if [0, libc::thread_id()].contains(&FORKER.load(SeqCst)) {
            return ForkGuard;
        }
        CALLS.fetch_sub(1, SeqCst);
        sys::sleep_1ms();
    }
    CALLS.fetch_add(1, SeqCst);
    ForkGuard
}

impl Drop for ForkGuard {
    fn drop(&mut self) {
        let _ = CALLS.fetch_update(SeqCst, SeqCst, |calls| calls.checked_sub(1));
    }
}

/// The handler that runs before a fork. It waits for other forks and calls, and copies the pinned pages. It does
/// nothing unless calls go through the tunnel (`is_in_use`), as they do only under gVisor.
pub fn prepare() {
    if !is_in_use() {
        return;
    }
    // This wait has no timeout: there is only one `PREPARED`, so two forks must never go ahead together.
    while FORKER
        .compare_exchange(0, libc::thread_id(), SeqCst, SeqCst)
        .is_err()
    {
        sys::sleep_1ms();
    }
    (0..TIMEOUT_MS)
        .take_while(|_| CALLS.load(SeqCst) > 0)
        .for_each(|_| sys::sleep_1ms());
    // SAFETY: this thread is the one in `FORKER`.
    let prepared = unsafe { &mut *PREPARED.0.get() };
    pinned::with(|pinned| copy_pages(pinned.items(), &mut prepared.copies));
    if !prepared.copies.items().is_empty() {
        prepared.parent = sys::getpid();
        let action = SignalAction {
            handler: on_fault as *const () as usize,
            flags: SA_SIGINFO | SA_ONSTACK,
            ..NO_ACTION
        };
        // SAFETY: both are live actions.
        unsafe { libc::sigaction(SIGSEGV, &action, &mut prepared.action) };
    }
}

/// Copies the private pages among the sorted ranges `pinned`. Shared pages are never copied on write, so a fork cannot
/// separate the parent from the device there. The child is allowed to inherit those.
fn copy_pages(mut pinned: &[(usize, usize)], copies: &mut PageVec<PageCopy>) {
    if pinned.is_empty() {
        return;
    }
    // Pages that hold the stack frames of `fork` itself are not copied. The copy would show the stack as it is now, so
    // the child would return from this handler once more, and not from `fork`. It crashes on the hole instead. The
    // address of the argument `pinned` stands for the stack pointer.
    let frames = &raw const pinned as usize..&raw const pinned as usize + FORK_FRAMES;
    let mut done = 0;
    let _ = maps::for_each(|mapping| {
        while let [(_, end), rest @ ..] = pinned
            && *end <= mapping.start
        {
            pinned = rest;
        }
        for (start, end) in pinned.iter().take_while(|(start, _)| *start < mapping.end) {
            let pages = mapping.within(&(done.max(*start)..*end));
            if pages.is_empty() {
                continue;
            }
            done = pages.end;
            let holds_frames = pages.start < frames.end && frames.start < pages.end;
            if mapping.is_shared {
                let _ = sys::advise(&pages, MADV_DOFORK);
            } else if mapping.protection & PROT_READ != 0
                && !holds_frames
                && let Ok(copy) = sys::map_zeros(pages.len())
            {
                // SAFETY: the pages are readable, and the copy is new.
                unsafe {
                    ptr::copy_nonoverlapping(pages.start as *const u8, copy as *mut u8, pages.len())
                };
                let copied = PageCopy {
                    copy,
                    original: pages.start,
                    len: pages.len(),
                    protection: mapping.protection,
                };
                let _ = copies.insert(AT_END, copied);
            }
        }
    });
}

/// The handler that runs in the parent after a fork. It frees the copies. libc calls this one directly, and the other
/// two through `load`.
pub extern "C" fn in_parent() {
    // SAFETY: the copies are ours, and the child has its own.
    finish(|pages| unsafe { sys::unmap(pages.copy, pages.len) });
}

/// The handler that runs in the child. It moves the copies into place, and forgets the parent's pinned ranges and its
/// key, the secret by which the worker knows a program.
pub fn in_child() {
    if !is_in_use() {
        return;
    }
    finish(|pages| {
        let (copy, original, len) = (pages.copy, pages.original, pages.len);
        let flags = MREMAP_MAYMOVE | MREMAP_FIXED;
        // SAFETY: the copy takes the place of the pages that it was made from.
        unsafe {
            let _ = syscall!(__NR_mremap, copy, len, len, flags, original);
            let _ = syscall!(__NR_mprotect, original, len, pages.protection);
        }
    });
    FORKER.store(0, SeqCst);
    CALLS.store(0, SeqCst);
    key::forget();
    pinned::with(PageVec::clear);
}

/// If this thread has prepared a fork, passes each copy to `dispose`, restores the program's action for `SIGSEGV`,
/// and lets calls go on.
fn finish(dispose: impl FnMut(&PageCopy)) {
    if FORKER.load(SeqCst) != libc::thread_id() {
        return;
    }
    // SAFETY: this thread is the one in `FORKER`.
    let prepared = unsafe { &mut *PREPARED.0.get() };
    if !prepared.copies.items().is_empty() {
        prepared.copies.items().iter().for_each(dispose);
        prepared.copies.clear();
        // SAFETY: the action is the one that libc returned in `prepare`.
        unsafe { libc::sigaction(SIGSEGV, &prepared.action, ptr::null_mut()) };
    }
    FORKER.store(0, SeqCst);
}

/// Handles `SIGSEGV` during a fork. In the child it fills the holes. In the parent the fault is the program's own:
/// the forking thread ends its preparations, and any other thread waits for that. The faulting instruction then runs
/// again, and a real fault reaches the program's own action once that has been restored.
extern "C" fn on_fault(_: c_int) {
    // SAFETY: `parent` was written before this handler was installed.
    if unsafe { (*PREPARED.0.get()).parent } != sys::getpid() {
        in_child();
    } else if FORKER.load(SeqCst) == libc::thread_id() {
        in_parent();
    } else {
        sys::sleep_1ms();
    }
}
