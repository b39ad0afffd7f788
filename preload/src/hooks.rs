//! The functions that libibverbs, its users and UCX call in place of libc's, once `got` has patched them.
//!
//! A hook calls libc, where UCX (a communication library) may have put a hook of its own. A verbs call is usually sent
//! with the stack around it (`packed`). It may instead go through shared memory (`mailbox`, `doorbell`), or be answered
//! from a cache (`gids`).
//!
//! If one of our nodes answers with an error of `abi::need`, the hook supplies what the worker (the host process that
//! serves the node) asks for and repeats the call. Under gVisor, calls on our nodes go through the tunnel instead: they
//! are written to the node as messages.

use core::ffi::{CStr, c_char, c_int, c_uint, c_ulong};

use abi::cast::{low_u32, to_usize};
use abi::verbs::RDMA_VERBS_IOCTL;
use abi::{Map, need};
use linux_raw_sys::general::{__NR_epoll_create1, MAP_POPULATE, O_CLOEXEC};

use crate::errno::{EACCES, EAGAIN, ENODEV};
use crate::got::Importer;
use crate::libc::{self, from_c};
use crate::sys::{self, SysResult, syscall};
use crate::{
    delegate, doorbell, events, frameworks, gids, message, new_descriptor, node, notices, packed,
    tunnel,
};

/// How often a call is repeated for the worker before it fails with `EAGAIN`. Other threads may take the delegate (the
/// worker's task in this address space) that this one spawned, but the worker's pool of delegates is soon full, and
/// then calls wait for one instead.
const MAX_ATTEMPTS: usize = 64;

/// Returns the address of the hook for a symbol that an object imports. [`open_node`] is installed by `load` instead.
pub fn replacement(importer: Importer, symbol: &[u8]) -> Option<usize> {
    let hook = match (importer, symbol) {
        (Importer::Ucs, b"open" | b"open64") => open_in_ucx as *const (),
        (Importer::Ucs | Importer::Netlink | Importer::Nccl, _) => return None,
        (_, b"ioctl") => ioctl as *const (),
        (_, b"read") => read as *const (),
        (_, b"write") => write as *const (),
        (Importer::Uct, b"ibv_query_gid") => crate::ucx::query_gid as *const (),
        (_, b"mmap" | b"mmap64") => mmap as *const (),
        _ => return None,
    };
    Some(hook as usize)
}

/// Makes a verbs ioctl through the GID cache, after any doorbells before it, and passes other ioctls to libc.
///
/// # Safety
/// The contract of libc's `ioctl` applies. A verbs request must also keep the one that [`crate::stack`] states.
unsafe extern "C" fn ioctl(descriptor: c_int, request: c_ulong, argument: usize) -> c_int {
    let send = |request, argument: usize| {
        // SAFETY: this is the caller's own call, or a message that stands for it.
        from_c(unsafe { libc::ioctl(descriptor, request, argument) } as isize)
    };
    // SAFETY: the caller's promise.
    let attempt = || unsafe { packed::call(descriptor, argument, send) };
    // SAFETY: the caller's promise. A request that has created a descriptor is readable.
    let ask = || unsafe {
        if tunnel::is_in_use() && (tunnel::was_node(descriptor) || node::is_ours(descriptor)) {
            if let Some(created) = tunnel::verbs_ioctl(descriptor, argument)? {
                gids::note_descriptor(descriptor, argument, created);
            }
            return Ok(0);
        }
        // For a request that always creates a descriptor, a first attempt would only ask for a socket.
        let first = match new_descriptor::is_expected(argument) && node::is_ours(descriptor) {
            true => Err(need::FD_SOCKET),
            false => attempt(),
        };
        meet_needs(descriptor, first, attempt, Some((argument, 0)))
    };
    let errno = libc::errno();
    // The kernel ignores the high half of the request code, and musl's callers extend its sign.
    let result = if low_u32(request) == RDMA_VERBS_IOCTL {
        let uncached = || notices::explained(|| doorbell::other_call(descriptor, ask));
        // SAFETY: the caller's promise.
        unsafe {
            let result = gids::call(descriptor, argument, uncached);
            frameworks::note_result(descriptor, argument, result);
            result
        }
    } else {
        send(request, argument)
    };
    finish_as_int(errno, result)
}

/// UCX's `open`. UCX reads the type of every GID slot from `/sys`. An empty slot's file opens and then fails every
/// `read` with `EINVAL`. An epoll descriptor does the same without a call to the worker, so UCX gets one of those.
///
/// # Safety
/// `path` must be null or a C string.
unsafe extern "C" fn open_in_ucx(path: *const c_char, flags: c_int, mode: c_uint) -> c_int {
    let only_reads = flags.cast_unsigned() & !O_CLOEXEC == 0 && !path.is_null();
    // SAFETY: the caller's promise.
    unsafe {
        if only_reads && gids::is_attribute_of_empty_slot(CStr::from_ptr(path).to_bytes()) {
            return finish_as_int(libc::errno(), syscall!(__NR_epoll_create1, flags));
        }
        libc::open(path as usize, flags, mode)
    }
}

/// The `open` of libibverbs and librdmacm. If a node cannot be opened, it prints why.
///
/// # Safety
/// `path` must be null or a C string.
pub unsafe extern "C" fn open_node(path: *const c_char, flags: c_int, mode: c_uint) -> c_int {
    let errno = libc::errno();
    // SAFETY: the caller's promise.
    let is_node = !path.is_null()
        && unsafe { CStr::from_ptr(path) }
            .to_bytes()
            .starts_with(node::DIRECTORY);
    // SAFETY: this is the caller's own call.
    let open = || from_c(unsafe { libc::open(path as usize, flags, mode) } as isize);
    match is_node {
        true => finish_as_int(errno, notices::explained_open(open)),
        false => finish_as_int(errno, open()),
    }
}

/// Reads through libc, and tells the GID cache if what was read could be an asynchronous event.
///
/// # Safety
/// The contract of libc's `read` applies.
unsafe extern "C" fn read(descriptor: c_int, buffer: usize, count: usize) -> isize {
    /// The size of `struct ib_uverbs_async_event_desc`.
    const ASYNC_EVENT_SIZE: isize = 16;
    // SAFETY: this is the caller's own call.
    let result = unsafe { libc::read(descriptor, buffer, count) };
    if result == ASYNC_EVENT_SIZE {
        gids::note_event();
    }
    result
}

/// Makes a `write`, which on a node is a legacy verbs command, a soft device's doorbell or an rdma_cm command.
///
/// # Safety
/// The contract of libc's `write` applies. On one of our nodes, so does the one that [`crate::stack`] states.
unsafe extern "C" fn write(descriptor: c_int, buffer: usize, count: usize) -> isize {
    // SAFETY: this is the caller's own call.
    let plain = || from_c(unsafe { libc::write(descriptor, buffer, count) });
    let errno = libc::errno();
    // SAFETY: the caller's promise. A descriptor that has a ringer, a task that rings its doorbells, is one of our
    // nodes.
    let result = unsafe {
        let get_event = events::parse_get_event(descriptor, buffer, count);
        let send =
            |request, message: usize| from_c(libc::ioctl(descriptor, request, message) as isize);
        let attempt = || {
            if get_event.is_some() && !sys::is_nonblocking(descriptor) {
                events::take(descriptor, buffer)
            } else if packed::is_command(descriptor, buffer, count) {
                packed::write(descriptor, buffer, count, false, send)
            } else {
                plain()
            }
        };
        let ask = || meet_needs(descriptor, attempt(), attempt, Some((buffer, count)));
        let result = notices::explained(|| match tunnel::is_in_use() {
            true => write_in_gvisor(descriptor, buffer, count, plain),
            false => doorbell::write(descriptor, buffer, count, ask),
        });
        result.inspect(|_| {
            get_event
                .into_iter()
                .for_each(|request| events::explain(request))
        })
    };
    finish(errno, result)
}

/// Makes a `write` under gVisor: through the tunnel on one of our nodes, and by `plain` on any other file.
///
/// A frame of the tunnel must never be written to another file. So every write but a doorbell first goes by `plain`,
/// which our nodes refuse with `need::FRAME`.
///
/// # Safety
/// The contract of [`write`] applies.
unsafe fn write_in_gvisor(
    descriptor: c_int,
    buffer: usize,
    count: usize,
    plain: impl Fn() -> SysResult,
) -> SysResult {
    // SAFETY: the caller's promise.
    if !(tunnel::was_node(descriptor) && unsafe { doorbell::parse(buffer, count) }.is_some()) {
        match plain() {
            Err(need::FRAME) if tunnel::was_node(descriptor) || node::is_ours(descriptor) => {}
            result => return result,
        }
    }
    // SAFETY: the caller's promise.
    unsafe {
        tunnel::write(descriptor, buffer, count, || {
            events::wait_in_gvisor(descriptor)
        })
    }
}

/// Makes an `mmap`. CUSE has none, so for one of our nodes it asks the worker, whose delegate maps the real device into
/// this address space.
///
/// # Safety
/// The contract of libc's `mmap` applies.
unsafe extern "C" fn mmap(
    at: usize,
    length: usize,
    protection: c_int,
    flags: c_int,
    descriptor: c_int,
    offset: i64,
) -> isize {
    let errno = libc::errno();
    let plain = |flags, offset| {
        // SAFETY: this is the caller's own call, or a placeholder for it.
        from_c(unsafe { libc::mmap(at, length, protection, flags, descriptor, offset) })
    };
    let ask = |address: usize| {
        let map = Map {
            address: address as u64,
            length: length as u64,
            offset: offset.cast_unsigned(),
            protection,
            flags,
            nonce: message::nonce(),
        };
        message::send(descriptor, map).map(|answer| to_usize(answer.address))
    };
    if tunnel::is_in_use() && descriptor >= 0 && node::is_ours(descriptor) {
        // The placeholder reserves the range. gVisor's kernel records a mapping of our node, but can never make it in
        // the program's host process. So it leaves the delegate's mapping there alone until the program unmaps the
        // range, and any access after that is a SIGSEGV.
        let placeholder = plain(
            flags | MAP_POPULATE.cast_signed(),
            tunnel::PLACEHOLDER_OFFSET,
        );
        // SAFETY: the placeholder is ours, and nothing uses it yet.
        let undo = |address| unsafe { libc::munmap(address, length) };
        let mapped = placeholder.and_then(|address| {
            notices::explained(|| ask(address)).inspect_err(|_| _ = undo(address))
        });
        return finish(errno, mapped);
    }
    let result = match plain(flags, offset) {
        Err(ENODEV) if node::is_ours(descriptor) => {
            // SAFETY: no request is passed.
            notices::explained(|| unsafe { meet_needs(descriptor, ask(at), || ask(at), None) })
        }
        result => result,
    };
    finish(errno, result)
}

/// Takes the `result` of a first attempt at a call. For as long as that is one of the worker's needs, supplies it and
/// repeats the call by `attempt`. `request` is the call's address and count, which is 0 for an ioctl. If the call
/// creates a descriptor, it is sent again with a socket on which that arrives.
///
/// # Safety
/// `request` must be a call whose outputs the caller has lent to the kernel.
unsafe fn meet_needs(
    node: c_int,
    mut result: SysResult,
    attempt: impl Fn() -> SysResult,
    request: Option<(usize, usize)>,
) -> SysResult {
    let is_need = |result: SysResult| {
        matches!(
            result,
            Err(need::DELEGATE | need::FD_SOCKET | need::ATTACHMENT | need::LATER)
        )
    };
    if !is_need(result) || !node::is_ours(node) {
        return result;
    }
    let (mut wrapped, mut attached) = (None, false);
    for _ in 0..MAX_ATTEMPTS {
        match result {
            // `retry_while_busy`, below, does the waiting.
            Err(need::LATER) => {}
            Err(need::DELEGATE) => sys::retry_while_busy(|| delegate::spawn(node))?,
            Err(need::FD_SOCKET) if wrapped.is_none() => wrapped = request,
            Err(need::ATTACHMENT) if !attached => {
                attached = message::identify(node).map(|_| true)?
            }
            Err(need::ATTACHMENT) => return Err(EACCES),
            _ => return result,
        }
        result = sys::retry_while_busy(|| match wrapped {
            // SAFETY: the caller's promise.
            Some((address, count)) => unsafe { new_descriptor::call(node, address, count) },
            None => attempt(),
        });
    }
    if is_need(result) { Err(EAGAIN) } else { result }
}

/// Returns a result as libc would. A success restores `errno`, which a first attempt may have set and which some
/// callers read even then.
fn finish(errno_before: i32, result: SysResult) -> isize {
    libc::set_errno(errno_before);
    libc::to_c(result)
}

/// Does what [`finish`] does, for a function that returns an `int`.
fn finish_as_int(errno_before: i32, result: SysResult) -> c_int {
    sys::to_int(finish(errno_before, result).cast_unsigned())
}
