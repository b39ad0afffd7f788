//! Answers a walk of the GID table without the worker. UCX and perftest walk all of it, many times.
//!
//! When the worker has found one slot empty, we ask which others are on the host. Every change to the table
//! queues an event on the context's own event file, so that knowledge is used only while no event is pending
//! there and none has been read since. The worker judges a filled slot, and we repeat only its last answer.

use core::cell::UnsafeCell;
use core::ffi::c_int;
use core::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use abi::EmptyGids;

use crate::sys::{self, Outcome, number};
use crate::{node, tunnel};

/// Bounds the harm of an event that was read where we cannot see it: past libc, or by a process that was sent
/// the descriptor.
const LIFE_NS: u64 = 100_000_000;

/// A node's descriptor in the high half, and its context's event file in the low; or 0.
static EVENT_FILES: [AtomicU64; 64] = [const { AtomicU64::new(0) }; 64];

static EVENTS_READ: AtomicU32 = AtomicU32::new(0);

/// `struct ib_uverbs_gid_entry`
type Entry = [u64; 4];

/// A header, and four attributes of two words each.
type Request = [u64; 11];

#[derive(Clone, Copy)]
struct Query {
    request: usize,
    port: u64,
    index: u64,
    entry: usize,
}

/// The text of the link to the asking thread's network namespace, on which the answer depends; and an index.
type Asked = ([u8; 32], u64);

struct Knowledge {
    node: c_int,
    events_read: u32,
    expires: u64,
    empty: EmptyGids,
    last_filled: Option<(Asked, Entry)>,
}

impl Knowledge {
    fn is_current(&self) -> bool {
        // In this order, so that an event that another thread is reading shows in one or the other.
        now() <= self.expires
            && is_quiet(self.node)
            && EVENTS_READ.load(Ordering::SeqCst) == self.events_read
    }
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

/// Call this before a `fork`: from then on, either process may read the other's events.
pub fn forget_contexts() {
    let known = EVENT_FILES
        .iter()
        .filter(|slot| slot.load(Ordering::Relaxed) != 0);
    known.for_each(|slot| slot.store(0, Ordering::Relaxed));
}

/// Call this when a `read` may have taken an event.
pub fn note_event() {
    EVENTS_READ.fetch_add(1, Ordering::SeqCst);
}

/// Makes a verbs call by `ask`, unless it is a query whose answer is known.
pub fn call(node: c_int, request: usize, ask: impl FnOnce() -> Outcome) -> Outcome {
    let Some(query) = Query::at(request) else {
        return ask();
    };
    let recalled = with_knowledge(|known| {
        let known = known.as_ref()?;
        let applies = (known.node, known.empty.port) == (node, query.port) && known.is_current();
        applies.then_some((
            known.expires,
            known.empty.contains(query.index),
            known.last_filled,
        ))
    });
    match recalled {
        Some((_, true, _)) => Err(sys::ENODATA),
        Some((expires, _, last)) => match (query.asked(), last) {
            (Some(asked), Some((last, entry)))
                if asked == last && sys::is_on_stack(query.entry) =>
            {
                query.answer(entry)
            }
            (Some(asked), _) => ask().inspect(|_| remember(query, asked, expires)),
            (None, _) => ask(),
        },
        None => ask().inspect_err(|errno| {
            if *errno == sys::ENODATA {
                learn(node, query.port);
            }
        }),
    }
}

/// Whether this is the path of a file in `gid_attrs` that is known to be an empty slot's.
pub fn is_attribute_of_empty_slot(path: &[u8]) -> bool {
    let Some(rest) = path.strip_prefix(b"/sys/class/infiniband/") else {
        return false;
    };
    let number = |text: &[u8]| {
        let is_plain = matches!(text, [b'0'] | [b'1'..=b'9', ..]);
        core::str::from_utf8(text)
            .ok()
            .filter(|_| is_plain)?
            .parse::<u64>()
            .ok()
    };
    let mut names = rest.split(|byte| *byte == b'/');
    let [
        Some(device),
        Some(b"ports"),
        Some(port),
        Some(b"gid_attrs"),
        Some(b"types" | b"ndevs"),
        Some(index),
        None,
    ] = core::array::from_fn(|_| names.next())
    else {
        return false;
    };
    let check = |known: &mut Option<Knowledge>| {
        let known = known.as_ref()?;
        let name = known
            .empty
            .device
            .as_flattened()
            .split(|byte| *byte == 0)
            .next()?;
        let is_empty = (name, known.empty.port) == (device, number(port)?)
            && known.empty.contains(number(index)?);
        (is_empty && known.is_current()).then_some(())
    };
    with_knowledge(check).is_some()
}

fn learn(node: c_int, port: u64) {
    with_knowledge(|known| {
        let (events_read, start) = (EVENTS_READ.load(Ordering::SeqCst), now());
        if is_quiet(node) && node::is_ours(node) {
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
                events_read,
                expires: start + LIFE_NS,
                empty,
                last_filled: None,
            });
        }
        Some(())
    });
}

/// `expires` names the knowledge that was current before the query was sent.
fn remember(query: Query, asked: Asked, expires: u64) {
    with_knowledge(|known| {
        // A worker that traces calls no slot empty, and wants to see every query.
        let known = known
            .as_mut()
            .filter(|known| known.expires == expires && known.empty.slots != [0; 16])?;
        // SAFETY: it has just been filled.
        let entry = unsafe { (query.entry as *const Entry).read_unaligned() };
        known.last_filled = Some((asked, entry));
        Some(())
    });
}

impl Query {
    /// Recognises `QUERY_GID_ENTRY` exactly as libibverbs sends it.
    fn at(request: usize) -> Option<Query> {
        /// Length 88, object 0, method 6, four attributes.
        const HEADER: u64 = 88 | 6 << 32 | 4 << 48;
        let mandatory = |id: u64, len: u64| id | len << 16 | 1 << 32;
        // SAFETY: our caller's frame, which holds all of a request that says it is so long.
        let words = unsafe {
            if !sys::is_on_stack(request) || (request as *const u64).read_unaligned() != HEADER {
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
            entry,
        ] = words;
        let is_usual = port_slot == mandatory(0, 8)
            && index_slot == mandatory(1, 8)
            && flags_slot == mandatory(2, 4)
            && flags as u32 == 0
            && entry_slot == mandatory(3, 32);
        is_usual.then_some(Query {
            request,
            port,
            index,
            entry: entry as usize,
        })
    }

    fn asked(self) -> Option<Asked> {
        let mut network = [0; 32];
        // A gVisor sandbox has one namespace on the host.
        if !tunnel::is_in_use() {
            let path = c"/proc/thread-self/ns/net".as_ptr() as usize;
            // SAFETY: the path is a C string, and the kernel cuts the target to the buffer.
            unsafe {
                sys::call(
                    number::READLINKAT,
                    [0, path, &raw mut network as usize, network.len()],
                )
            }
            .ok()?;
        }
        Some((network, self.index))
    }

    /// Does what the kernel does. The entry must be on the stack.
    fn answer(self, entry: Entry) -> Outcome {
        const VALID_OUTPUT: u64 = 2 << 32;
        let slot = (self.request as *mut u64).wrapping_add(9);
        // SAFETY: both places are in our callers' frames.
        unsafe {
            (self.entry as *mut Entry).write_unaligned(entry);
            slot.write_unaligned(slot.read_unaligned() | VALID_OUTPUT);
        }
        Ok(0)
    }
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
    pair != 0 && pair >> 32 == node as u64 && ready() == Ok(0)
}

/// Through libc, which needs no system call for it.
fn now() -> u64 {
    const CLOCK_MONOTONIC_COARSE: c_int = 6;
    unsafe extern "C" {
        safe fn clock_gettime(clock: c_int, time: &mut [u64; 2]) -> c_int;
    }
    let mut time = [0; 2];
    clock_gettime(CLOCK_MONOTONIC_COARSE, &mut time);
    time[0] * 1_000_000_000 + time[1]
}
