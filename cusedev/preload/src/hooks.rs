//! What libibverbs calls in place of libc. Each hook calls libc first, where UCX may have put its own.

use core::ffi::{c_int, c_ulong};

use messages::{Map, need};

use crate::sys::{self, Outcome};
use crate::{delegate, gids, mailbox, node, signals, tunnel};

const RDMA_VERBS_IOCTL: u32 = 0xc018_1b01;

/// Other threads may take the delegate that this one spawned, but the pool is soon full, and then calls wait.
const ATTEMPTS: usize = 64;

mod libc {
    use core::ffi::{c_int, c_ulong};

    unsafe extern "C" {
        pub fn ioctl(descriptor: c_int, request: c_ulong, ...) -> c_int;
        // With a pointer in their signatures LLVM would know these two, and call them past the PLT.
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
pub fn replacement(symbol: &[u8]) -> Option<usize> {
    let hook = match symbol {
        b"ioctl" => ioctl as *const (),
        b"read" => read as *const (),
        b"write" => write as *const (),
        b"mmap" | b"mmap64" => mmap as *const (),
        _ => return None,
    };
    Some(hook as usize)
}

unsafe extern "C" fn ioctl(descriptor: c_int, request: c_ulong, argument: usize) -> c_int {
    // SAFETY: the caller's own call.
    let plain = || from_c(unsafe { libc::ioctl(descriptor, request, argument) } as isize);
    let errno = sys::errno();
    let is_verbs = request as u32 == RDMA_VERBS_IOCTL;
    if is_verbs && gids::is_known_empty(descriptor, argument) {
        return finish(errno, Err(sys::ENODATA)) as c_int;
    }
    let outcome = match plain() {
        outcome if !is_verbs => outcome,
        Err(sys::ENODATA) => {
            // SAFETY: the request has just been read.
            unsafe { gids::learn(descriptor, argument) };
            Err(sys::ENODATA)
        }
        // SAFETY: the caller vouches for the request that the argument points to.
        Err(sys::ENOTTY) => unsafe { tunnel::call(descriptor, argument) },
        outcome => meet_needs(descriptor, outcome, plain, Some((argument, 0))),
    };
    finish(errno, outcome) as c_int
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
    let plain = || loop {
        match once() {
            Err(sys::EINTR) if node::is_ours(descriptor) && signals::all_restart() => {}
            outcome => break outcome,
        }
    };
    let errno = sys::errno();
    finish(
        errno,
        meet_needs(descriptor, plain(), plain, Some((buffer, count))),
    )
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
    // SAFETY: the caller's own call.
    let outcome =
        match from_c(unsafe { libc::mmap(at, length, protection, flags, descriptor, offset) }) {
            Err(sys::ENODEV) if node::is_ours(descriptor) => {
                let map = Map {
                    address: at as u64,
                    length: length as u64,
                    offset: offset as u64,
                    protection,
                    flags,
                };
                let ask = || node::send(descriptor, map).map(|answer| answer.address as usize);
                meet_needs(descriptor, ask(), ask, None)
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
        Err(need::DELEGATE | need::MAILBOX | need::ATTACHMENT)
    ) || !node::is_ours(node)
    {
        return outcome;
    }
    let (mut wrapped, mut attached) = (None, false);
    for _ in 0..ATTEMPTS {
        match outcome {
            Err(need::DELEGATE) => delegate::spawn(node)?,
            Err(need::MAILBOX) if wrapped.is_none() => wrapped = request,
            Err(need::ATTACHMENT) if !attached => attached = node::identify(node).map(|_| true)?,
            Err(need::ATTACHMENT) => return Err(sys::EACCES),
            _ => return outcome,
        }
        outcome = match wrapped {
            // SAFETY: the worker names a place in the caller's own response buffer.
            Some((address, count)) => unsafe { mailbox::call(node, address, count) },
            None => plain(),
        };
    }
    Err(sys::EAGAIN)
}

fn from_c(result: isize) -> Outcome {
    if result == -1 {
        Err(sys::errno())
    } else {
        Ok(result as usize)
    }
}

/// Some callers read `errno` after a success, so our first attempt must leave no trace in it.
fn finish(errno_before: i32, outcome: Outcome) -> isize {
    sys::set_errno(errno_before);
    sys::to_c(outcome)
}
