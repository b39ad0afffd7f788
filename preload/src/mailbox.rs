//! Sends calls through a node's [mailbox](abi::mailbox) while the worker, the host process that serves the node,
//! listens there. That spares this thread sleeping and being woken.

use core::ffi::c_int;
use core::ptr;
use core::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicI32, AtomicU32, AtomicUsize};

use abi::cast::{low_u32, to_usize};
use abi::mailbox::{LENGTH, LISTENING, MESSAGE, POSTED, SIZE, SLEEPING, STATE};
use abi::verbs::{IoctlAttr, IoctlHeader};
use abi::{Identify, OpenMailbox, Packed, need};
use linux_raw_sys::general::{
    __NR_futex, __NR_mmap, __kernel_timespec, FUTEX_WAIT, MAP_SHARED, PROT_READ, PROT_WRITE,
};

use crate::sys::{self, SysResult, syscall};
use crate::{fd_socket, message};

/// After how many calls an open file gets a mailbox. Opening one takes about as long as a dozen calls save.
const CALLS_BEFORE_OPENING: u32 = 64;
/// How many times a thread looks for an answer before it sleeps. It does not yield meanwhile: a thread that polls, or
/// spins on a lock that this one holds, would then keep the CPU for a whole time slice.
const POLLS_BEFORE_SLEEP: usize = 1000;
/// How long it sleeps before it checks that the worker is still there.
static CHECK_INTERVAL: __kernel_timespec = __kernel_timespec {
    tv_sec: 0,
    tv_nsec: 100_000_000,
};

/// A process's mailboxes, by descriptor number modulo their count. The child of a fork finds zeros, and so has none.
type Slots = [Slot; 64];

/// The address of the [`Slots`], or 0 until the first call.
static SLOTS: AtomicUsize = AtomicUsize::new(0);

/// For each [`kind_of`] call, whether the worker has turned one away. Those are not posted again.
static NEEDS_IOCTL: [AtomicBool; 256] = [const { AtomicBool::new(false) }; 256];

/// The state of one descriptor. Only the thread that has set `is_busy` changes `calls` and `page`.
struct Slot {
    is_busy: AtomicBool,
    /// The descriptor plus one, or 0.
    node: AtomicI32,
    calls: AtomicU32,
    /// The address of the mailbox, or 0.
    page: AtomicUsize,
}

/// Forgets the descriptor's mailbox. Call it when the descriptor may have been reused for another open file.
pub fn forget(node: c_int) {
    slot_of(node).inspect(|slot| slot.node.store(0, SeqCst));
}

/// Has the worker answer the message at `head`, whose copy has `len` bytes: through the mailbox if that is possible,
/// and otherwise by `ioctl`.
///
/// # Safety
/// The message must be readable and writable.
pub unsafe fn send(
    node: c_int,
    head: *mut Packed,
    len: usize,
    ioctl: impl FnOnce() -> SysResult,
) -> SysResult {
    // SAFETY: the caller's promise.
    let (packed, needs_ioctl) = unsafe { (*head, &NEEDS_IOCTL[usize::from(kind_of(head, len))]) };
    // A call that waits for an event must be one that a signal can interrupt.
    if packed.may_wait == 0
        && packed.has_fd_socket == 0
        && !needs_ioctl.load(Relaxed)
        && let Some(slot) = slot_of(node).filter(|slot| !slot.is_busy.swap(true, Acquire))
    {
        // SAFETY: the caller's promise. The slot is ours.
        let posted = slot
            .page(node)
            .map_or(Ok(false), |page| unsafe { post(node, page, head, len) });
        slot.is_busy.store(false, SeqCst);
        // SAFETY: the caller's promise.
        unsafe {
            match (posted?, (*head).errno) {
                (false, _) | (true, need::LATER) => {}
                (true, need::IOCTL) => needs_ioctl.store(true, Relaxed),
                (true, _) => return Ok(0),
            }
            head.write(packed);
        }
    }
    ioctl()
}

/// Sorts a call by its legacy command, or else by its object and method. Two that share a number are only slower.
///
/// # Safety
/// The message at `head`, whose copy has `len` bytes, must be readable.
unsafe fn kind_of(head: *const Packed, len: usize) -> u8 {
    // SAFETY: the caller's promise. The copy is read only if it holds a header and one attribute.
    let number = unsafe {
        let offset = to_usize((*head).argument.wrapping_sub((*head).address));
        if len.saturating_sub(offset) < size_of::<IoctlHeader>() + size_of::<IoctlAttr>() {
            return 0;
        }
        let start = head.add(1).byte_add(offset).cast::<IoctlHeader>();
        let (header, first) = (
            start.read_unaligned(),
            start.add(1).cast::<IoctlAttr>().read_unaligned(),
        );
        match ((*head).count, header.object_id, header.method_id) {
            (1.., ..) => 192 + u64::from(header.length) % 64,
            // This is `INVOKE_WRITE`, whose first attribute is the command.
            (0, 0, 0) => 192 + first.data % 64,
            (0, object, method) => (u64::from(object) * 8 + u64::from(method)) % 191,
        }
    };
    number.to_le_bytes()[0]
}

fn slot_of(node: c_int) -> Option<&'static Slot> {
    // SAFETY: zeros are valid slots.
    let slots: &Slots = unsafe { sys::wiped_on_fork(&SLOTS) }?;
    slots.get(node.cast_unsigned() as usize % slots.len())
}

impl Slot {
    /// Counts a call, and returns the descriptor's mailbox if it has one by now.
    fn page(&self, node: c_int) -> Option<usize> {
        if self.node.swap(node.wrapping_add(1), SeqCst) != node.wrapping_add(1) {
            self.calls.store(0, Relaxed);
            if let page @ 1.. = self.page.swap(0, Relaxed) {
                // SAFETY: the mapping is ours, and only the thread that holds the slot uses it.
                unsafe { sys::unmap(page, SIZE) };
            }
        }
        let calls = self.calls.load(Relaxed);
        self.calls.store(calls.saturating_add(1), Relaxed);
        if calls == CALLS_BEFORE_OPENING && crate::node::is_ours(node) {
            self.page.store(open(node).unwrap_or(0), Relaxed);
        }
        Some(self.page.load(Relaxed)).filter(|page| *page != 0)
    }
}

/// Asks the worker for a mailbox, and maps it.
fn open(node: c_int) -> SysResult {
    let ask = |fd_socket| message::send(node, OpenMailbox { fd_socket }).map(|_| true);
    let file = fd_socket::receive_from(ask)?.unwrap_or(-1);
    // SAFETY: the kernel chooses a free address.
    let page = unsafe { syscall!(__NR_mmap, 0, SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, file) };
    sys::close(file);
    page
}

/// Posts a message, and overwrites it with the answer. Returns false if the worker does not listen.
///
/// # Safety
/// `page` must be a mailbox that no other thread uses, and the message must be readable and writable.
unsafe fn post(node: c_int, page: usize, head: *mut Packed, len: usize) -> SysResult<bool> {
    let words = page as *mut u32;
    // SAFETY: the caller's promise. The worker touches the length and the message only while one is posted.
    unsafe {
        let (state, message) = (
            AtomicU32::from_ptr(words.add(STATE)),
            words.add(MESSAGE).cast::<u8>(),
        );
        if state.load(Acquire) != LISTENING {
            return Ok(false);
        }
        let len = size_of::<Packed>() + len;
        words.add(LENGTH).write(low_u32(len as u64));
        ptr::copy_nonoverlapping(head.cast(), message, len);
        if state
            .compare_exchange(LISTENING, POSTED, SeqCst, SeqCst)
            .is_err()
        {
            return Ok(false);
        }
        wait(node, state)?;
        ptr::copy_nonoverlapping(
            message,
            head.cast(),
            len.min(words.add(LENGTH).read() as usize),
        );
    }
    Ok(true)
}

/// Waits until the posted message has been answered. Fails as any call on the node does once the worker has gone.
fn wait(node: c_int, state: &AtomicU32) -> SysResult<()> {
    for _ in 0..POLLS_BEFORE_SLEEP {
        if state.load(Acquire) != POSTED {
            return Ok(());
        }
        core::hint::spin_loop();
    }
    let _ = state.compare_exchange(POSTED, SLEEPING, SeqCst, SeqCst);
    while state.load(Acquire) == SLEEPING {
        // SAFETY: the word and the timeout are live.
        let slept = unsafe {
            syscall!(
                __NR_futex,
                state.as_ptr(),
                FUTEX_WAIT,
                SLEEPING,
                &raw const CHECK_INTERVAL
            )
        };
        // A timer's signal could end each sleep before its timeout, so any failure leads to the check.
        if slept.is_err() && state.load(Acquire) == SLEEPING {
            message::send(node, Identify::default())?;
        }
    }
    Ok(())
}
