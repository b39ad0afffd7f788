//! What libibverbs calls in place of libc. A call that is made goes through libc, where UCX may have put its own.

use core::ffi::{CStr, c_char, c_int, c_uint, c_ulong};

use abi::{Map, need};

use crate::got::Importer;
use crate::sys::{self, Outcome, from_c, number};
use crate::{delegate, doorbell, events, fd_socket, gids, node, notices, packed, tunnel};

/// Other threads may take the delegate that this one spawned, but the pool is soon full, and then calls wait.
const ATTEMPTS: usize = 64;

mod libc {
    use core::ffi::{c_int, c_ulong};

    unsafe extern "C" {
        pub fn ioctl(descriptor: c_int, request: c_ulong, ...) -> c_int;
        // With a pointer in their signatures LLVM would know these, and call them past the PLT.
        pub fn open(path: usize, flags: c_int, ...) -> c_int;
        pub fn munmap(at: usize, length: usize) -> c_int;
        pub fn read(descriptor: c_int, buffer: usize, count: usize) -> isize;
        pub fn write(descriptor: c_int, buffer: usize, count: usize) -> isize;
        pub fn mmap(
            at: usize,
            length: usize,
            protection: c_int,
            flags: c_int,
            descriptor: c_int,
            offset: i64,
        ) -> isize;
    }
}

/// The hook for a symbol.
pub fn replacement(importer: Importer, symbol: &[u8]) -> Option<usize> {
    let hook = match (importer, symbol) {
        (Importer::Ucs, b"open" | b"open64") => open as *const (),
        (Importer::Ucs | Importer::Netlink, _) => return None,
        (_, b"ioctl") => ioctl as *const (),
        (_, b"read") => read as *const (),
        (_, b"write") => write as *const (),
        (_, b"mmap" | b"mmap64") => mmap as *const (),
        _ => return None,
    };
    Some(hook as usize)
}

unsafe extern "C" fn ioctl(descriptor: c_int, request: c_ulong, argument: usize) -> c_int {
    let send = |request, argument: usize| {
        // SAFETY: the caller's own call, or a message that stands for it.
        from_c(unsafe { libc::ioctl(descriptor, request, argument) } as isize)
    };
    let plain = || packed::call(argument, send);
    let ask = || {
        if tunnel::is_in_use() && (tunnel::was_node(descriptor) || node::is_ours(descriptor)) {
            // SAFETY: the caller vouches for the request that the argument points to.
            return unsafe { tunnel::verbs_ioctl(descriptor, argument) };
        }
        meet_needs(descriptor, plain(), plain, Some((argument, 0)))
    };
    let errno = sys::errno();
    let outcome = if request as u32 == sys::RDMA_VERBS_IOCTL {
        gids::call(descriptor, argument, || {
            notices::explained(|| doorbell::other_call(descriptor, ask))
        })
    } else {
        send(request, argument)
    };
    finish(errno, outcome) as c_int
}

/// UCX reads the type of every GID slot from `/sys`. An empty slot's file opens and fails every `read` with
/// EINVAL, and so does an epoll descriptor, which needs no worker.
unsafe extern "C" fn open(path: *const c_char, flags: c_int, mode: c_uint) -> c_int {
    let only_reads = flags as usize & !sys::O_CLOEXEC == 0 && !path.is_null();
    // SAFETY: the caller's own call, whose path is a C string.
    unsafe {
        if only_reads && gids::is_attribute_of_empty_slot(CStr::from_ptr(path).to_bytes()) {
            return sys::to_c(sys::call(number::EPOLL_CREATE1, [flags as usize])) as c_int;
        }
        libc::open(path as usize, flags, mode)
    }
}

/// The `open` of libibverbs and librdmacm.
///
/// # Safety
/// As for libc's.
pub unsafe extern "C" fn open_node(path: *const c_char, flags: c_int, mode: c_uint) -> c_int {
    let errno = sys::errno();
    // SAFETY: the caller's own call, whose path is a C string.
    unsafe {
        let open = || from_c(libc::open(path as usize, flags, mode) as isize);
        match !path.is_null()
            && CStr::from_ptr(path)
                .to_bytes()
                .starts_with(b"/dev/infiniband/")
        {
            true => finish(errno, notices::explained_open(open)) as c_int,
            false => finish(errno, open()) as c_int,
        }
    }
}

unsafe extern "C" fn read(descriptor: c_int, buffer: usize, count: usize) -> isize {
    const ASYNC_EVENT_SIZE: isize = 16;
    // SAFETY: the caller's own call.
    let result = unsafe { libc::read(descriptor, buffer, count) };
    if result == ASYNC_EVENT_SIZE {
        gids::note_event();
    }
    result
}

unsafe extern "C" fn write(descriptor: c_int, buffer: usize, count: usize) -> isize {
    // SAFETY: the caller's own call.
    let once = || from_c(unsafe { libc::write(descriptor, buffer, count) });
    let errno = sys::errno();
    // SAFETY: the libraries pass a node no bad buffer, and only a context of libibverbs has a ringer.
    let outcome = unsafe {
        let event = events::asked_by(descriptor, buffer, count);
        let plain = || match event.filter(|_| !sys::is_nonblocking(descriptor)) {
            Some(asked) => events::take(descriptor, asked),
            None => once(),
        };
        let ask = || meet_needs(descriptor, plain(), plain, Some((buffer, count)));
        let outcome = notices::explained(|| match tunnel::is_in_use() {
            true => write_in_gvisor(descriptor, buffer, count, once),
            false => doorbell::write(descriptor, buffer, count, ask),
        });
        outcome.inspect(|_| event.into_iter().for_each(|asked| events::explain(asked)))
    };
    finish(errno, outcome)
}

/// A frame must never be written to some other file. So all but a doorbell go by `plain` first, which a
/// node of ours turns down.
///
/// # Safety
/// As for libc's `write`, on a node of the host.
unsafe fn write_in_gvisor(
    descriptor: c_int,
    buffer: usize,
    count: usize,
    plain: impl Fn() -> Outcome,
) -> Outcome {
    // SAFETY: libibverbs passes a node no bad buffer.
    if !(tunnel::was_node(descriptor) && unsafe { doorbell::rung_by(buffer, count) }.is_some()) {
        match plain() {
            Err(need::FRAME) if tunnel::was_node(descriptor) || node::is_ours(descriptor) => {}
            outcome => return outcome,
        }
    }
    // SAFETY: the caller's promise.
    unsafe {
        tunnel::write(descriptor, buffer, count, || {
            events::wait_in_gvisor(descriptor)
        })
    }
}

unsafe extern "C" fn mmap(
    at: usize,
    length: usize,
    protection: c_int,
    flags: c_int,
    descriptor: c_int,
    offset: i64,
) -> isize {
    let errno = sys::errno();
    let plain = |flags, offset| {
        // SAFETY: the caller's own call, or a placeholder for it.
        from_c(unsafe { libc::mmap(at, length, protection, flags, descriptor, offset) })
    };
    let ask = |address: usize| {
        let map = Map {
            address: address as u64,
            length: length as u64,
            offset: offset as u64,
            protection,
            flags,
        };
        node::send(descriptor, map).map(|answer| answer.address as usize)
    };
    if tunnel::is_in_use() && descriptor >= 0 && node::is_ours(descriptor) {
        // The sentry books a mapping of our node, which it can never make in the stub. So it leaves the
        // delegate's mapping there alone until it unmaps the range, and any touch after that is a SIGSEGV.
        let placeholder = plain(flags | sys::MAP_POPULATE, tunnel::PLACEHOLDER_OFFSET);
        // SAFETY: the placeholder is ours, and nothing uses it yet.
        let undo = |address| unsafe { libc::munmap(address, length) };
        let mapped = placeholder.and_then(|address| {
            notices::explained(|| ask(address)).inspect_err(|_| _ = undo(address))
        });
        return finish(errno, mapped);
    }
    let outcome = match plain(flags, offset) {
        Err(sys::ENODEV) if node::is_ours(descriptor) => {
            notices::explained(|| meet_needs(descriptor, ask(at), || ask(at), None))
        }
        outcome => outcome,
    };
    finish(errno, outcome)
}

/// Gives the worker what it asks for and repeats the call, until it has a real outcome. `request` is the
/// address and count with which the call can be wrapped to receive a descriptor.
fn meet_needs(
    node: c_int,
    mut outcome: Outcome,
    plain: impl Fn() -> Outcome,
    request: Option<(usize, usize)>,
) -> Outcome {
    if !matches!(
        outcome,
        Err(need::DELEGATE | need::FD_SOCKET | need::ATTACHMENT | need::LATER)
    ) || !node::is_ours(node)
    {
        return outcome;
    }
    let (mut wrapped, mut attached) = (None, false);
    for _ in 0..ATTEMPTS {
        match outcome {
            Err(need::LATER) => {}
            Err(need::DELEGATE) => sys::patiently(|| delegate::spawn(node))?,
            Err(need::FD_SOCKET) if wrapped.is_none() => wrapped = request,
            Err(need::ATTACHMENT) if !attached => attached = node::identify(node).map(|_| true)?,
            Err(need::ATTACHMENT) => return Err(sys::EACCES),
            _ => return outcome,
        }
        outcome = sys::patiently(|| match wrapped {
            // SAFETY: the worker names a place in the caller's own response buffer.
            Some((address, count)) => unsafe { fd_socket::call(node, address, count) },
            None => plain(),
        });
    }
    Err(sys::EAGAIN)
}

/// Some callers read `errno` after a success, so our first attempt must leave no trace in it.
fn finish(errno_before: i32, outcome: Outcome) -> isize {
    sys::set_errno(errno_before);
    sys::to_c(outcome)
}
