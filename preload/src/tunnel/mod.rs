//! The application's end of [`abi::tunnel`]: how calls are made under gVisor.

mod exchange;
pub mod fork;
mod key;
mod list;
mod maps;
mod pinned;

use core::ffi::c_int;
use core::ops::Range;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicI32};

use abi::tunnel::{ATTACH, EVENTS_PATH, Frame, IOCTL, MARKER_PATH, NAME, WRITE, marker_offset};
use abi::{Identify, Message, need};

use crate::sys::{self, Outcome, number};
use crate::{descriptors, gids, node, packed};
use exchange::Call;

/// The header, the attributes, their payloads, a nested buffer, each pinned buffer, and an attachment.
const ROUNDS: usize = 16;
/// How much of the stack around a request is sent along with it.
const STACK_PIECE: usize = 1536;

/// Where a placeholder lies in its node. The sentry drops the mappings of whatever offset is written to.
pub const PLACEHOLDER_OFFSET: i64 = 1 << 40;

static IS_IN_USE: AtomicBool = AtomicBool::new(false);

/// The descriptors that were last seen to be our nodes, each in the slot of its number.
static NODES: [AtomicI32; 64] = [const { AtomicI32::new(-1) }; 64];

/// Whether a node of ours has answered through the tunnel, and so all of them will.
pub fn is_in_use() -> bool {
    IS_IN_USE.load(Relaxed)
}

/// Whether the descriptor was a node of ours when it was last looked at. It may have been closed since.
pub fn was_node(descriptor: c_int) -> bool {
    descriptor >= 0 && NODES[descriptor as usize % NODES.len()].load(Relaxed) == descriptor
}

/// Returns the host's device number, if the descriptor is a node of ours.
pub fn identify(node: c_int) -> Outcome<u64> {
    if !node::is_ours(node) {
        return Err(sys::ENOTTY);
    }
    let answer = send(node, Identify::default())?;
    IS_IN_USE.store(true, Relaxed);
    NODES[node as usize % NODES.len()].store(node, Relaxed);
    Ok(answer.host_device)
}

pub fn send<M: Message>(node: c_int, mut message: M) -> Outcome<M> {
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

/// # Safety
/// `address` must be a verbs request whose outputs the caller has lent to the kernel.
pub unsafe fn verbs_ioctl(node: c_int, address: usize) -> Outcome {
    let piece = packed::piece_around(address, STACK_PIECE).unwrap_or(0..0);
    // SAFETY: the caller's promise.
    unsafe {
        if let Some(made) = call(node, ioctl_frame(sys::RDMA_VERBS_IOCTL, address), piece)? {
            gids::note_descriptor(node, address, made);
        }
    }
    Ok(0)
}

/// `wait` returns when the node is readable, or fails the call.
///
/// # Safety
/// `buffer` must be a command whose outputs the caller has lent to the kernel.
pub unsafe fn write(
    node: c_int,
    buffer: usize,
    count: usize,
    wait: impl Fn() -> Outcome,
) -> Outcome {
    // SAFETY: the caller's promise.
    unsafe { check_migration(buffer, count) }?;
    let frame = Frame {
        length: count as u64,
        ..frame(WRITE, buffer)
    };
    loop {
        // SAFETY: the caller's promise.
        match unsafe { call(node, frame, buffer..buffer.saturating_add(count)) } {
            Err(need::EVENT) if sys::is_nonblocking(node) => return Err(sys::EAGAIN),
            Err(need::EVENT) => wait()?,
            outcome => return outcome.map(|_| count),
        };
    }
}

/// rdma_cm's `MIGRATE_ID` names a descriptor, at which the worker cannot look here.
///
/// # Safety
/// `buffer` must be readable for `count` bytes.
unsafe fn check_migration(buffer: usize, count: usize) -> Outcome<()> {
    const MIGRATE_ID: c_int = 18;
    // SAFETY: the caller's promise.
    let words = (count == size_of::<[c_int; 6]>())
        .then(|| unsafe { (buffer as *const [c_int; 6]).read_unaligned() });
    match words {
        Some([MIGRATE_ID, .., from]) if node::Status::of(from).is_err() => Err(sys::ENOENT),
        Some([MIGRATE_ID, .., from]) if !node::is_ours(from) => Err(sys::EINVAL),
        _ => Ok(()),
    }
}

fn frame(kind: u32, argument: usize) -> Frame {
    Frame {
        kind,
        argument: argument as u64,
        event_file: -1,
        ..Frame::default()
    }
}

fn ioctl_frame(request: u32, argument: usize) -> Frame {
    Frame {
        request,
        ..frame(IOCTL, argument)
    }
}

/// Makes a call, and gives the worker whatever it asks for. Returns the descriptor that the call made.
///
/// # Safety
/// The frame must be a request whose outputs the caller has lent to the kernel.
unsafe fn call(node: c_int, frame: Frame, known: Range<usize>) -> Outcome<Option<c_int>> {
    let _forks = fork::hold_off();
    let mut call = Call::new(frame, known);
    let mut rounds = 0;
    let outcome = loop {
        // SAFETY: the caller's promise.
        let supplied = match sys::patiently(|| unsafe { call.exchange(node) }) {
            Err(need::MEMORY | need::DELEGATE) if rounds == ROUNDS => Err(sys::EAGAIN),
            Err(need::MEMORY) => Ok(()),
            Err(need::DELEGATE) => sys::patiently(|| attach(node)),
            Err(need::FD_SOCKET) if call.frame.event_file < 0 => {
                open_event_file().map(|file| call.frame.event_file = file)
            }
            outcome => break outcome,
        };
        rounds += 1;
        if supplied.is_err() {
            break supplied;
        }
    };
    let made = Some(call.frame.event_file).filter(|file| *file >= 0);
    outcome
        .map(|()| made)
        .inspect_err(|_| made.into_iter().for_each(sys::close))
}

/// Shows the worker this address space, by a mapping that only this program can know how to make.
fn attach(node: c_int) -> Outcome<()> {
    let (offset, marker) = (
        marker_offset(key::token()?),
        descriptors::open_briefly(MARKER_PATH)?,
    );
    let flags = (sys::MAP_SHARED | sys::MAP_POPULATE) as usize;
    // SAFETY: a new mapping, wherever there is room. The frame has no outputs.
    unsafe {
        let mapped = sys::call(
            number::MMAP,
            [
                0,
                1,
                sys::PROT_READ,
                flags,
                marker as usize,
                offset as usize,
            ],
        );
        sys::close(marker);
        let address = mapped?;
        let attached = Call::new(frame(ATTACH, address), 0..0).exchange(node);
        sys::unmap(address, 1);
        attached
    }
}

/// Opens the file that will stand in for the descriptor that a call makes.
fn open_event_file() -> Outcome<c_int> {
    let event_file = sys::open(EVENTS_PATH, sys::O_RDWR)?;
    let name = Frame {
        event_file,
        ..frame(NAME, 0)
    };
    // SAFETY: the frame has no outputs.
    let named = unsafe { Call::new(name, 0..0).exchange(event_file) };
    named
        .map(|()| event_file)
        .inspect_err(|_| sys::close(event_file))
}
