//! Answers queries for empty GID slots without the worker. UCX and perftest walk the whole table, many times.
//!
//! After one such answer from the worker we ask which slots are empty on the host. Every change to the
//! table queues an event on the context's own event file, so that knowledge is used only while no event is
//! pending there and none has been read since. Filled slots always go to the worker, which judges them.

use core::cell::UnsafeCell;
use core::ffi::c_int;
use core::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use messages::EmptyGids;

use crate::node;
use crate::sys::{self, number};

/// Bounds the harm of an event that was read where we cannot see it, such as in another process.
const LIFE_NS: u64 = 100_000_000;

/// No page is smaller.
const PAGE: usize = 4096;

/// A node's descriptor in the high half, and its context's event file in the low.
static EVENT_FILES: [AtomicU64; 64] = [const { AtomicU64::new(u64::MAX) }; 64];

static EVENTS_READ: AtomicU32 = AtomicU32::new(0);

struct Knowledge {
    node: c_int,
    /// Where the last request lay. One in the same page can be read without a fault.
    page: usize,
    events_read: u32,
    expires: u64,
    empty: EmptyGids,
}

struct Shared(sys::Lock, UnsafeCell<Option<Knowledge>>);

// SAFETY: the cell is reached only through `with_knowledge`, under the lock.
unsafe impl Sync for Shared {}

fn with_knowledge<T>(work: impl FnOnce(&mut Option<Knowledge>) -> Option<T>) -> Option<T> {
    static SHARED: Shared = Shared(sys::Lock::new(), UnsafeCell::new(None));
    SHARED.0.try_hold(|| {
        // SAFETY: the lock is held.
        work(unsafe { &mut *SHARED.1.get() })
    })?
}

/// Call this when `request` has made a descriptor.
///
/// # Safety
/// `request` must be readable.
pub unsafe fn note_descriptor(node: c_int, request: usize, descriptor: c_int) {
    const ASYNC_EVENT: u16 = 16;
    // SAFETY: the caller's promise. The object's id follows the length.
    if unsafe { (request as *const u16).add(1).read_unaligned() } == ASYNC_EVENT {
        slot_of(node).store((node as u64) << 32 | descriptor as u64, Ordering::Relaxed);
        note_event();
    }
}

/// Call this when a `read` may have taken an event.
pub fn note_event() {
    EVENTS_READ.fetch_add(1, Ordering::SeqCst);
}

/// Whether `request` asks for a slot that is known to be empty.
pub fn is_known_empty(node: c_int, request: usize) -> bool {
    let check = |known: &mut Option<Knowledge>| {
        let known = known.as_ref().filter(|known| known.node == node)?;
        if request % PAGE > PAGE - size_of::<Request>()
            || request / PAGE != known.page
            || now() > known.expires
        {
            return None;
        }
        // SAFETY: the worker read a request from this page a moment ago.
        let (port, index) = unsafe { slot_asked_for(request) }?;
        let is_empty = port == known.empty.port && known.empty.contains(index);
        // In this order, so that an event that another thread is reading shows in one or the other.
        (is_empty && is_quiet(node) && EVENTS_READ.load(Ordering::SeqCst) == known.events_read)
            .then_some(())
    };
    with_knowledge(check).is_some()
}

/// Call this when the worker has answered `request` with ENODATA.
///
/// # Safety
/// `request` must be readable.
pub unsafe fn learn(node: c_int, request: usize) {
    with_knowledge(|known| {
        // SAFETY: the caller's promise.
        let (port, _) = unsafe { slot_asked_for(request) }?;
        let (events_read, start) = (EVENTS_READ.load(Ordering::SeqCst), now());
        let is_current = |known: &Knowledge| {
            (known.node, known.empty.port, known.events_read) == (node, port, events_read)
                && start <= known.expires
        };
        if let Some(known) = known.as_mut().filter(|known| is_current(known)) {
            known.page = request / PAGE;
        } else if is_quiet(node) && node::is_ours(node) {
            let empty = node::send(
                node,
                EmptyGids {
                    port,
                    ..EmptyGids::default()
                },
            )
            .ok()?;
            *known = Some(Knowledge {
                node,
                page: request / PAGE,
                events_read,
                expires: start + LIFE_NS,
                empty,
            });
        }
        Some(())
    });
}

/// A header, and four attributes of two words each.
type Request = [u64; 11];

/// The port and the index, if this is `QUERY_GID_ENTRY` exactly as libibverbs sends it.
///
/// # Safety
/// The request must be readable for the length that it states.
unsafe fn slot_asked_for(request: usize) -> Option<(u64, u64)> {
    /// Length 88, object 0, method 6, four attributes.
    const HEADER: u64 = 88 | 6 << 32 | 4 << 48;
    let mandatory = |id: u64, len: u64| id | len << 16 | 1 << 32;
    // SAFETY: the caller's promise.
    let words = unsafe {
        if (request as *const u64).read_unaligned() != HEADER {
            return None;
        }
        (request as *const Request).read_unaligned()
    };
    let [
        _,
        _,
        _,
        port_slot,
        port,
        index_slot,
        index,
        flags_slot,
        flags,
        entry_slot,
        _,
    ] = words;
    let is_usual = port_slot == mandatory(0, 8)
        && index_slot == mandatory(1, 8)
        && flags_slot == mandatory(2, 4)
        && flags as u32 == 0
        && entry_slot == mandatory(3, 32);
    is_usual.then_some((port, index))
}

fn slot_of(node: c_int) -> &'static AtomicU64 {
    &EVENT_FILES[node as usize % EVENT_FILES.len()]
}

/// Whether we know the context's event file, and it has nothing to report.
fn is_quiet(node: c_int) -> bool {
    const POLLIN: u64 = 1;
    let pair = slot_of(node).load(Ordering::Relaxed);
    // A `struct pollfd`.
    let mut polled = pair & 0xffff_ffff | POLLIN << 32;
    let mut no_wait = [0i64; 2];
    // SAFETY: both pointers are to live values of the right size.
    let mut ready = || unsafe {
        sys::call(
            number::PPOLL,
            [&raw mut polled as usize, 1, &raw mut no_wait as usize],
        )
    };
    pair >> 32 == node as u64 && ready() == Ok(0)
}

fn now() -> u64 {
    const CLOCK_MONOTONIC: usize = 1;
    let mut time = [0u64; 2];
    // SAFETY: the kernel writes a `struct timespec`.
    let _ = unsafe {
        sys::call(
            number::CLOCK_GETTIME,
            [CLOCK_MONOTONIC, &raw mut time as usize],
        )
    };
    time[0] * 1_000_000_000 + time[1]
}
