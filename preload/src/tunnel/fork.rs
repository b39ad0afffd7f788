//! Gives the child of a `fork` its own copy of the pinned pages, as Linux does.
//!
//! The pages themselves are kept from the child. They are copied just before the fork, and the child moves
//! the copies into the holes. libc may touch a hole before it runs our handler, so that fault is caught too.

use core::cell::UnsafeCell;
use core::ffi::c_int;
use core::ptr;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::SeqCst;

use super::list::List;
use super::{is_in_use, key, maps, pinned};
use crate::sys::{self, number};

/// How many milliseconds a fork and a call wait for each other. One may be in a handler that cut the other short.
const PATIENCE: usize = 10_000;
/// How far above our frame those of libc's `fork` reach.
const FORK_FRAMES: usize = 512;
const SIGSEGV: c_int = 11;

/// The thread that is forking, or 0.
static FORKER: AtomicUsize = AtomicUsize::new(0);
/// How many calls are in the tunnel.
static CALLS: AtomicUsize = AtomicUsize::new(0);

/// libc's `struct sigaction`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Action {
    handler: usize,
    mask: [u64; 16],
    flags: c_int,
    restorer: usize,
}

#[derive(Clone, Copy)]
struct Piece {
    copy: usize,
    home: usize,
    len: usize,
    protection: usize,
}

/// What one fork has prepared.
struct Prepared {
    parent: usize,
    pieces: List<Piece>,
    /// The program's own action for `SIGSEGV`.
    action: Action,
}

struct Shared(UnsafeCell<Prepared>);

// SAFETY: only the thread in `FORKER` writes it.
unsafe impl Sync for Shared {}

const NO_ACTION: Action = Action {
    handler: 0,
    mask: [0; 16],
    flags: 0,
    restorer: 0,
};

static PREPARED: Shared = Shared(UnsafeCell::new(Prepared {
    parent: 0,
    pieces: List::new(),
    action: NO_ACTION,
}));

unsafe extern "C" {
    fn sigaction(signal: c_int, new: *const Action, old: *mut Action) -> c_int;
}

/// While it lives, a fork waits: pages that have just been pinned are not yet kept from it.
pub struct Hold;

pub fn hold_off() -> Hold {
    for _ in 0..PATIENCE {
        CALLS.fetch_add(1, SeqCst);
        if [0, sys::thread()].contains(&FORKER.load(SeqCst)) {
            return Hold;
        }
        CALLS.fetch_sub(1, SeqCst);
        sys::pause();
    }
    CALLS.fetch_add(1, SeqCst);
    Hold
}

impl Drop for Hold {
    fn drop(&mut self) {
        let _ = CALLS.fetch_update(SeqCst, SeqCst, |calls| calls.checked_sub(1));
    }
}

pub fn prepare() {
    if !is_in_use() {
        return;
    }
    while FORKER
        .compare_exchange(0, sys::thread(), SeqCst, SeqCst)
        .is_err()
    {
        sys::pause();
    }
    (0..PATIENCE)
        .take_while(|_| CALLS.load(SeqCst) > 0)
        .for_each(|_| sys::pause());
    // SAFETY: this thread is the forker.
    let prepared = unsafe { &mut *PREPARED.0.get() };
    pinned::with(|pinned| copy_pages(pinned.items(), &mut prepared.pieces));
    if !prepared.pieces.items().is_empty() {
        const SA_SIGINFO_ONSTACK: c_int = 0x0800_0004;
        prepared.parent = sys::process();
        let action = Action {
            handler: on_fault as *const () as usize,
            flags: SA_SIGINFO_ONSTACK,
            ..NO_ACTION
        };
        // SAFETY: both are live actions.
        unsafe { sigaction(SIGSEGV, &action, &mut prepared.action) };
    }
}

/// Copies the private pages among `pinned`. A fork does the shared ones no harm, so it gets those as they are.
fn copy_pages(mut pinned: &[(usize, usize)], pieces: &mut List<Piece>) {
    if pinned.is_empty() {
        return;
    }
    // An old copy of `fork`'s own frames would have the child return twice. It crashes instead.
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
                let _ = sys::advise(&pages, sys::MADV_DOFORK);
            } else if mapping.protection & sys::PROT_READ != 0
                && !holds_frames
                && let Ok(copy) = sys::map_zeros(pages.len())
            {
                // SAFETY: the pages are readable, and the copy is new.
                unsafe {
                    ptr::copy_nonoverlapping(pages.start as *const u8, copy as *mut u8, pages.len())
                };
                let (home, len, protection) = (pages.start, pages.len(), mapping.protection);
                let _ = pieces.insert(
                    usize::MAX,
                    Piece {
                        copy,
                        home,
                        len,
                        protection,
                    },
                );
            }
        }
    });
}

pub extern "C" fn in_parent() {
    // SAFETY: the copies are ours, and the child has its own.
    finish(|piece| unsafe { sys::unmap(piece.copy, piece.len) });
}

pub fn in_child() {
    if !is_in_use() {
        return;
    }
    finish(|piece| {
        let Piece {
            copy,
            home,
            len,
            protection,
        } = *piece;
        // SAFETY: the copy takes the place of the pages that it was made from.
        unsafe {
            let _ = sys::call(
                number::MREMAP,
                [
                    copy,
                    len,
                    len,
                    sys::MREMAP_MAYMOVE | sys::MREMAP_FIXED,
                    home,
                ],
            );
            let _ = sys::call(number::MPROTECT, [home, len, protection]);
        }
    });
    FORKER.store(0, SeqCst);
    CALLS.store(0, SeqCst);
    key::forget();
    pinned::with(List::clear);
}

/// Ends what this thread has prepared, if anything.
fn finish(dispose: impl FnMut(&Piece)) {
    if FORKER.load(SeqCst) != sys::thread() {
        return;
    }
    // SAFETY: this thread is the forker.
    let prepared = unsafe { &mut *PREPARED.0.get() };
    if !prepared.pieces.items().is_empty() {
        prepared.pieces.items().iter().for_each(dispose);
        prepared.pieces.clear();
        // SAFETY: the action that libc gave us.
        unsafe { sigaction(SIGSEGV, &prepared.action, ptr::null_mut()) };
    }
    FORKER.store(0, SeqCst);
}

/// In the child, fills the holes. In the parent, the fault is another thread's own. Either way the
/// instruction runs again, and if it faults again, the program's own action is back in place by then.
extern "C" fn on_fault(_: c_int) {
    // SAFETY: the word was written before this handler was installed.
    if unsafe { (*PREPARED.0.get()).parent } != sys::process() {
        in_child();
    } else if FORKER.load(SeqCst) == sys::thread() {
        in_parent();
    } else {
        sys::pause();
    }
}
