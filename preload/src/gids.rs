//! A cache that answers most of a walk of the GID table, a port's list of addresses, without asking the worker, the
//! host process that serves this sandbox. UCX and perftest walk all of the table, many times.
//!
//! When the worker has found one slot empty, or one is asked for again and again, the preload (this library) asks it
//! which slots are empty on the host. Every change to the table queues an event on the context's asynchronous event
//! file. So the cache is used only while no event is pending there and none has been read since it was filled.
//!
//! The answer for a filled slot depends on the policy and on the caller's network namespace, so it comes from the
//! worker, and only the last one is cached. That suits NCCL, which asks for its best slot so far before each other one,
//! even if its namespace has no GID at all.

use core::ffi::c_int;
use core::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use abi::EmptyGids;
use abi::cast::{low_u32, to_usize};
use abi::verbs::{ATTR_MANDATORY, ATTR_VALID_OUTPUT, IoctlAttr, IoctlHeader};
use linux_raw_sys::general::{__NR_ppoll, CLOCK_MONOTONIC_COARSE, POLLIN, pollfd, timespec};

use crate::errno::ENODATA;
use crate::lock::Lock;
use crate::sys::{self, SysResult, syscall};
use crate::{libc, message, node, stack, tunnel};

/// How long the cache lasts. This bounds the harm of an event that was read where the preload cannot see it: not
/// through libc, or by a process that was sent the descriptor.
const CACHE_LIFETIME_NS: i64 = 100_000_000;

/// After how many queries in a row for one filled slot the cache is filled. mlx5 makes one for each address handle.
const REPEATS: u32 = 8;

const UVERBS_OBJECT_DEVICE: u16 = 0;
const UVERBS_OBJECT_ASYNC_EVENT: u16 = 16;
const UVERBS_METHOD_QUERY_GID_ENTRY: u16 = 6;

/// The event file of each context, indexed by its node's descriptor modulo the length. A word has the node's
/// descriptor in its high half and the event file's in its low half, or is 0.
static EVENT_FILES: [AtomicU64; 64] = [const { AtomicU64::new(0) }; 64];

/// Counts the reads that may have taken an event, from any context.
static EVENTS_READ: AtomicU32 = AtomicU32::new(0);

/// The cache, which is for one port at a time. A thread that finds it locked asks the worker.
static CACHE: Lock<Option<GidCache>> = Lock::new(None);

/// `struct ib_uverbs_gid_entry`
type GidEntry = [u64; 4];

/// What the answer for a filled slot depends on: the target of the thread's `ns/net` link, and the slot's index.
type EntryKey = ([u8; 32], u64);

/// What is known of one port's GID table.
struct GidCache {
    /// The descriptor of the node that was asked.
    node: c_int,
    /// [`EVENTS_READ`] from before the worker was asked.
    events_read: u32,
    /// When the cache expires, by [`now`]. It also tells one filling of the cache from the next.
    expires: i64,
    empty: EmptyGids,
    /// The worker's last answer for a filled slot: its entry, or `None` if it is another namespace's and reads as empty.
    last_filled: Option<(EntryKey, Option<GidEntry>)>,
}

impl GidCache {
    /// Whether the cache has not expired, and the table has not changed since it was filled.
    fn is_current(&self) -> bool {
        // The file is polled before the count is read, so that an event which another thread is reading shows in one
        // or the other.
        now() <= self.expires
            && has_no_event(self.node)
            && EVENTS_READ.load(Ordering::SeqCst) == self.events_read
    }
}

/// Records a context's event file, if that is the descriptor which the ioctl `request` has created.
///
/// # Safety
/// The header of `request` must be readable.
pub unsafe fn note_descriptor(node: c_int, request: usize, descriptor: c_int) {
    // SAFETY: the caller's promise.
    if unsafe { (request as *const IoctlHeader).read_unaligned() }.object_id
        == UVERBS_OBJECT_ASYNC_EVENT
    {
        let [high, low] = [node, descriptor].map(|number| u64::from(number.cast_unsigned()));
        event_file_slot(node).store(high << 32 | low, Ordering::Relaxed);
        note_event();
    }
}

/// Stops caching for every context that is open. Call it before a `fork`, after which either process may read the
/// other's events.
pub fn forget_contexts() {
    let known = EVENT_FILES
        .iter()
        .filter(|slot| slot.load(Ordering::Relaxed) != 0);
    known.for_each(|slot| slot.store(0, Ordering::Relaxed));
}

/// Invalidates the cache. Call it when a `read` may have taken an event.
pub fn note_event() {
    EVENTS_READ.fetch_add(1, Ordering::SeqCst);
}

/// Answers a verbs ioctl from the cache if it is a GID query whose answer is known, and otherwise makes it by `ask`.
///
/// # Safety
/// `request` must keep the contract of a request, which [`stack`] states, and `ask` must make that request.
pub unsafe fn call(node: c_int, request: usize, ask: impl FnOnce() -> SysResult) -> SysResult {
    // SAFETY: the caller's promise.
    let Some(query) = (unsafe { GidQuery::parse(request) }) else {
        return ask();
    };
    let cached = CACHE.try_hold(|cache| {
        let cache = cache.as_ref()?;
        let applies = (cache.node, cache.empty.port) == (node, query.port) && cache.is_current();
        applies.then_some((
            cache.expires,
            cache.empty.contains(query.index),
            cache.last_filled,
        ))
    });
    match cached.flatten() {
        // The tuple is the cache's expiry, whether the slot is empty, and the last filled slot.
        Some((_, true, _)) => Err(ENODATA),
        Some((expires, _, last)) => match (query.key(), last) {
            (Some(key), Some((last, None))) if key == last => Err(ENODATA),
            (Some(key), Some((last, Some(entry))))
                if key == last && stack::is_near(query.entry as usize) =>
            {
                // SAFETY: the request and its entry are both near, so the contract covers them.
                unsafe { query.answer(entry) };
                Ok(0)
            }
            (Some(key), _) => {
                let result = ask();
                if matches!(result, Ok(_) | Err(ENODATA)) {
                    // SAFETY: a query that has succeeded has just filled its entry.
                    let entry = result.map(|_| unsafe { query.entry.read_unaligned() });
                    remember(key, entry.ok(), expires);
                }
                result
            }
            (None, _) => ask(),
        },
        None => {
            let (result, is_repeated) = (ask(), query.is_repeated(node));
            if result == Err(ENODATA) || (result.is_ok() && is_repeated) {
                fill_cache(node, query.port);
            }
            result
        }
    }
}

/// Whether the path is that of a file under `gid_attrs` in `/sys` whose slot the cache knows to be empty.
pub fn is_attribute_of_empty_slot(path: &[u8]) -> bool {
    let Some(rest) = path.strip_prefix(b"/sys/class/infiniband/") else {
        return false;
    };
    // A name with a sign or a leading zero would parse, but names no file.
    let number = |text: &[u8]| {
        let is_canonical = matches!(text, [b'0'] | [b'1'..=b'9', ..]);
        core::str::from_utf8(text)
            .ok()
            .filter(|_| is_canonical)?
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
    let is_empty = CACHE.try_hold(|cache| {
        let cache = cache.as_ref()?;
        let name = cache
            .empty
            .device
            .as_flattened()
            .split(|byte| *byte == 0)
            .next()?;
        let is_empty = (name, cache.empty.port) == (device, number(port)?)
            && cache.empty.contains(number(index)?);
        Some(is_empty && cache.is_current())
    });
    is_empty.flatten() == Some(true)
}

/// Asks the worker which of a port's slots are empty, and replaces the cache with its answer.
fn fill_cache(node: c_int, port: u64) {
    CACHE.try_hold(|cache| {
        let events_read = EVENTS_READ.load(Ordering::SeqCst);
        let asked = EmptyGids {
            port,
            ..EmptyGids::default()
        };
        if has_no_event(node)
            && node::is_ours(node)
            && let Ok(empty) = message::send(node, asked)
        {
            *cache = Some(GidCache {
                node,
                events_read,
                // The time counts from the answer. Otherwise a slow worker's answers would expire before their use.
                expires: now() + CACHE_LIFETIME_NS,
                empty,
                last_filled: None,
            });
        }
    });
}

/// Caches the answer for a filled slot. `expires` is that of the cache that was current before the query was sent: if
/// the cache has been refilled since, the answer may be stale.
fn remember(key: EntryKey, entry: Option<GidEntry>, expires: i64) {
    CACHE.try_hold(|cache| {
        if let Some(cache) = cache
            && cache.expires == expires
        {
            cache.last_filled = Some((key, entry));
        }
    });
}

/// A `QUERY_GID_ENTRY` request as libibverbs lays it out.
#[repr(C)]
struct QueryRequest {
    header: IoctlHeader,
    /// The port, the index, the flags and the output, whose ids are 0 to 3.
    attrs: [IoctlAttr; 4],
}

/// The arguments of a [`QueryRequest`], and its address.
#[derive(Clone, Copy)]
struct GidQuery {
    request: *mut QueryRequest,
    port: u64,
    index: u64,
    /// The caller's output buffer.
    entry: *mut GidEntry,
}

impl GidQuery {
    /// Returns the query, if the request is near on the stack and is `QUERY_GID_ENTRY` exactly as libibverbs sends it.
    ///
    /// # Safety
    /// `request` must keep the contract of a request, which [`stack`] states.
    unsafe fn parse(request: usize) -> Option<GidQuery> {
        // SAFETY: the caller's promise.
        let header = stack::is_near(request)
            .then(|| unsafe { (request as *const IoctlHeader).read_unaligned() })?;
        let is_query = (header.object_id, header.method_id)
            == (UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_GID_ENTRY);
        if !is_query
            || (usize::from(header.length), header.num_attrs) != (size_of::<QueryRequest>(), 4)
        {
            return None;
        }
        let request = request as *mut QueryRequest;
        // SAFETY: the header states that the request is this long.
        let [port, index, flags, entry] = unsafe { request.read_unaligned() }.attrs;
        let is = |attr: IoctlAttr, id, len| {
            (attr.attr_id, attr.len) == (id, len)
                && (attr.flags, attr.elem_id, attr.reserved) == (ATTR_MANDATORY, 0, 0)
        };
        // Each attribute is matched by its id and its length in bytes.
        let is_usual = is(port, 0, 8)
            && is(index, 1, 8)
            && is(flags, 2, 4)
            && low_u32(flags.data) == 0
            && is(entry, 3, 32);
        is_usual.then_some(GidQuery {
            request,
            port: port.data,
            index: index.data,
            entry: to_usize(entry.data) as *mut GidEntry,
        })
    }

    /// Counts this query, which the cache could not answer. Returns whether it ends a run of [`REPEATS`] for one slot.
    fn is_repeated(self, node: c_int) -> bool {
        static SLOT: AtomicU64 = AtomicU64::new(0);
        static COUNT: AtomicU32 = AtomicU32::new(0);
        // Two slots that share this number only fill the cache sooner.
        let slot = u64::from(node.cast_unsigned()) << 32 ^ self.port << 24 ^ self.index;
        if SLOT.swap(slot, Ordering::Relaxed) != slot {
            COUNT.store(0, Ordering::Relaxed);
        }
        COUNT.fetch_add(1, Ordering::Relaxed) % REPEATS == REPEATS - 1
    }

    /// Returns the key of this query's answer, or `None` if the thread's network namespace cannot be told.
    fn key(self) -> Option<EntryKey> {
        let network = match tunnel::is_in_use() {
            // A gVisor sandbox has one network namespace on the host.
            true => [0; 32],
            false => sys::read_link(c"/proc/thread-self/ns/net").ok()?,
        };
        Some((network, self.index))
    }

    /// Stores the entry and marks the output as valid, as the kernel does.
    ///
    /// # Safety
    /// The request and its output buffer must be writable.
    unsafe fn answer(self, entry: GidEntry) {
        // SAFETY: the caller's promise.
        unsafe {
            self.entry.write_unaligned(entry);
            (&raw mut (*self.request).attrs[3].flags)
                .write_unaligned(ATTR_MANDATORY | ATTR_VALID_OUTPUT);
        }
    }
}

fn event_file_slot(node: c_int) -> &'static AtomicU64 {
    &EVENT_FILES[node.cast_unsigned() as usize % EVENT_FILES.len()]
}

/// Whether the event file of the node's context is known, and has no event pending.
fn has_no_event(node: c_int) -> bool {
    let pair = event_file_slot(node).load(Ordering::Relaxed);
    let [owner, fd] = [pair >> 32, pair].map(|half| low_u32(half).cast_signed());
    let mut polled = pollfd {
        fd,
        events: abi::cast::low_u16(POLLIN.into()).cast_signed(),
        revents: 0,
    };
    let mut no_wait = timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: both pointers are to live values of the right type.
    pair != 0
        && owner == node
        && unsafe { syscall!(__NR_ppoll, &raw mut polled, 1, &raw mut no_wait) } == Ok(0)
}

/// Returns a coarse monotonic time in nanoseconds. libc reads it from the vDSO, with no system call.
fn now() -> i64 {
    let mut time = timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    libc::clock_gettime(CLOCK_MONOTONIC_COARSE, &mut time);
    time.tv_sec * 1_000_000_000 + time.tv_nsec
}
