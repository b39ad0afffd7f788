//! The application's end of the tunnel (`abi::tunnel`), through which calls under gVisor reach the worker, the host
//! process that serves the sandbox.
//!
//! gVisor's kernel (the sentry) forwards only `read`, `write` and `poll` to a node. So each call is written as a
//! frame, with copies of the memory that it points to, and is repeated with whatever else the worker asks for.

mod exchange;
pub mod fork;
mod key;
mod maps;
mod page_vec;
mod pinned;
mod slots;
mod state;

use core::ffi::c_int;
use core::ops::Range;

use abi::tunnel::{
    ATTACH, EVENTS_PATH, FrameHeader, IOCTL, MARKER_PATH, NAME, WRITE, marker_offset,
};
use abi::verbs::RDMA_VERBS_IOCTL;
use abi::{Identify, Message, need};
use linux_raw_sys::general::{__NR_mmap, MAP_POPULATE, MAP_SHARED, O_RDWR, PROT_READ};

use crate::errno::{EAGAIN, EINVAL, ENOENT, ENOTTY};
use crate::sys::{self, SysResult, syscall};
use crate::{descriptors, node, stack};
use exchange::OutgoingFrame;
pub use state::{is_in_use, was_node};

/// How often a call is repeated for the worker before it fails with `EAGAIN`. A round may be needed for the header,
/// the attributes, their payloads, a nested buffer, each pinned buffer, and attaching the program.
const MAX_ROUNDS: usize = 16;

/// The file offset at which a node is mapped to reserve a range of addresses. It is far from 0 because frames are
/// written at offset 0, and the sentry drops the mappings of any offset that is written to.
pub const PLACEHOLDER_OFFSET: i64 = 1 << 40;

/// Returns the number of the host's device for which a node stands, and records that the tunnel is in use. Fails with
/// `ENOTTY` if the descriptor is not one of our nodes.
pub fn identify(node: c_int) -> SysResult<u64> {
    if !node::is_ours(node) {
        return Err(ENOTTY);
    }
    let answer = send(node, Identify::default())?;
    state::add_node(node);
    Ok(answer.host_device)
}

/// Sends one of this library's own messages, and returns the worker's answer.
pub fn send<M: Message>(node: c_int, mut message: M) -> SysResult<M> {
    let address = &raw mut message as usize;
    // SAFETY: the worker's answer overwrites the message, and nothing else.
    unsafe {
        call(
            node,
            ioctl_frame(M::REQUEST, address),
            address..address + size_of::<M>(),
        )
    }?;
    Ok(message)
}

/// Makes the `RDMA_VERBS_IOCTL` call at `address`, and returns the descriptor that it created, if any.
///
/// # Safety
/// The caller must have lent the request's outputs to the kernel, and keep the contract that [`stack`] states.
pub unsafe fn verbs_ioctl(node: c_int, address: usize) -> SysResult<Option<c_int>> {
    // SAFETY: the caller's promise.
    unsafe {
        let known = stack::range_of(address, 0);
        call(node, ioctl_frame(RDMA_VERBS_IOCTL, address), known)
    }
}

/// Makes a `write` on a node. If it asks for an rdma_cm event and the node blocks, calls `wait`, which returns when
/// the node is readable or fails the call.
///
/// # Safety
/// `buffer` must be a readable command whose outputs the caller has lent to the kernel.
pub unsafe fn write(
    node: c_int,
    buffer: usize,
    count: usize,
    wait: impl Fn() -> SysResult,
) -> SysResult {
    // SAFETY: the caller's promise.
    unsafe { check_migration(buffer, count) }?;
    let frame = FrameHeader {
        length: count as u64,
        ..frame(WRITE, buffer)
    };
    // SAFETY: the caller's promise.
    let with_response =
        Some(unsafe { stack::range_of(buffer, count) }).filter(|range| !range.is_empty());
    let known = with_response.unwrap_or(buffer..buffer.saturating_add(count));
    loop {
        // SAFETY: the caller's promise.
        match unsafe { call(node, frame, known.clone()) } {
            Err(need::EVENT) if sys::is_nonblocking(node) => return Err(EAGAIN),
            Err(need::EVENT) => wait()?,
            result => return result.map(|_| count),
        };
    }
}

/// Fails an rdma_cm `MIGRATE_ID` whose descriptor is closed or is not one of our nodes, as the kernel would. The
/// worker cannot check that, since it cannot see descriptors under gVisor.
///
/// # Safety
/// `buffer` must be readable for `count` bytes.
unsafe fn check_migration(buffer: usize, count: usize) -> SysResult<()> {
    const MIGRATE_ID: c_int = 18;
    // SAFETY: the caller's promise.
    let words = (count == size_of::<[c_int; 6]>())
        .then(|| unsafe { (buffer as *const [c_int; 6]).read_unaligned() });
    match words {
        Some([MIGRATE_ID, .., from]) if sys::fstat(from).is_err() => Err(ENOENT),
        Some([MIGRATE_ID, .., from]) if !node::is_ours(from) => Err(EINVAL),
        _ => Ok(()),
    }
}

fn frame(kind: u32, argument: usize) -> FrameHeader {
    FrameHeader {
        kind,
        argument: argument as u64,
        event_file: -1,
        ..FrameHeader::default()
    }
}

fn ioctl_frame(request: u32, argument: usize) -> FrameHeader {
    FrameHeader {
        request,
        ..frame(IOCTL, argument)
    }
}

/// Makes a call, supplying whatever the worker asks for, and returns the descriptor that the call created. `known` is
/// memory to send with the first frame.
///
/// # Safety
/// The frame must be a request whose outputs the caller has lent to the kernel.
unsafe fn call(node: c_int, frame: FrameHeader, known: Range<usize>) -> SysResult<Option<c_int>> {
    let _guard = fork::block_forks();
    let mut call = OutgoingFrame::new(frame, known);
    let mut rounds = 0;
    let result = loop {
        // SAFETY: the caller's promise.
        let supplied = match sys::retry_while_busy(|| unsafe { call.exchange(node) }) {
            Err(need::MEMORY | need::DELEGATE) if rounds == MAX_ROUNDS => Err(EAGAIN),
            Err(need::MEMORY) => Ok(()),
            // SAFETY: the worker has just answered a frame.
            Err(need::DELEGATE) => sys::retry_while_busy(|| unsafe { attach(node) }),
            Err(need::FD_SOCKET) if call.frame.event_file < 0 => {
                open_event_file().map(|file| call.frame.event_file = file)
            }
            result => break result,
        };
        rounds += 1;
        if supplied.is_err() {
            break supplied;
        }
    };
    let made = Some(call.frame.event_file).filter(|file| *file >= 0);
    result
        .map(|()| made)
        .inspect_err(|_| made.into_iter().for_each(sys::close))
}

/// Lets the worker find this program's process on the host, by mapping the page of the marker file that the program's
/// secret token selects.
///
/// # Safety
/// The worker must just have answered a frame of this process, which shows that the page which holds the token is
/// mapped.
unsafe fn attach(node: c_int) -> SysResult<()> {
    // SAFETY: the caller's promise.
    let offset = marker_offset(unsafe { key::token() }?);
    let marker = descriptors::open_briefly(MARKER_PATH)?;
    let flags = MAP_SHARED | MAP_POPULATE;
    // SAFETY: the mapping is new and replaces nothing. The frame has no outputs.
    unsafe {
        // The length 1 is rounded up to one page.
        let mapped = syscall!(__NR_mmap, 0, 1, PROT_READ, flags, marker, offset);
        sys::close(marker);
        let address = mapped?;
        let attached = OutgoingFrame::new(frame(ATTACH, address), 0..0).exchange(node);
        sys::unmap(address, 1);
        attached
    }
}

/// Opens the events node and tells the worker the descriptor's number. That file then stands in for the descriptor
/// which a call creates on the host.
fn open_event_file() -> SysResult<c_int> {
    let event_file = sys::open(EVENTS_PATH, O_RDWR)?;
    let name = FrameHeader {
        event_file,
        ..frame(NAME, 0)
    };
    // SAFETY: the frame has no outputs.
    let named = unsafe { OutgoingFrame::new(name, 0..0).exchange(event_file) };
    named
        .map(|()| event_file)
        .inspect_err(|_| sys::close(event_file))
}
