//! Tells the program's user why a call failed, once for each cause, on standard error.

use core::ffi::{CStr, c_char};
use core::sync::atomic::Ordering::{Acquire, Relaxed};
use core::sync::atomic::{AtomicPtr, AtomicU64};

use abi::notices::{Board, KEPT, PATH, QUIET, is_on};

use crate::node::Status;
use crate::sys::{self, Outcome, number};

const STDERR: usize = 2;

/// The kinds of the notices that the preload has itself.
const WORKER_GONE: u64 = 1;
const NODE_DENIED: u64 = 2;

static BOARD: AtomicPtr<Board> = AtomicPtr::new(core::ptr::null_mut());
/// The kinds that have been printed. When it is full, no more are.
static PRINTED: [AtomicU64; 64] = [const { AtomicU64::new(0) }; 64];

/// Call this when libibverbs has been loaded. With no worker it would find no device, and say no more.
pub fn begin() {
    open_board();
    check_worker();
}

pub fn open_board() {
    if board().is_some() {
        return;
    }
    if let Ok(file) = sys::open(PATH, sys::O_RDONLY) {
        if let Ok(address) = sys::map_file(file, size_of::<Board>()) {
            BOARD.store(address as *mut Board, Relaxed);
        }
        sys::close(file);
    }
}

/// Makes a call, and explains it if it fails.
pub fn explained(call: impl FnOnce() -> Outcome) -> Outcome {
    let before = count();
    call().inspect_err(|errno| _ = explain(*errno, before))
}

/// The same for an `open` of a node, which can fail before it reaches the worker.
pub fn explained_open(open: impl FnOnce() -> Outcome) -> Outcome {
    let before = count();
    open().inspect_err(|errno| {
        if !explain(*errno, before) && *errno == sys::EPERM && board().is_some() {
            let line = b"rdmaproxy: the container's device rules deny the proxy's node; start the container through \
                `rdmaproxy runtime`, or give it the grant by CDI or the device plugin\n";
            print(NODE_DENIED, line);
        }
    })
}

/// Prints the latest notice of this error, among those after the first `since`. False if there is none.
pub fn explain(errno: i32, since: u64) -> bool {
    if [sys::ENOTCONN, sys::ECONNABORTED, sys::ENXIO, sys::ENODEV].contains(&errno) {
        check_worker();
    }
    let (Some(board), count) = (board(), count()) else {
        return false;
    };
    for number in (since..count).rev().take(KEPT) {
        // SAFETY: the mapping lasts, and any bytes are a notice. One that is being overwritten is garbled at worst.
        let (notice, log) = unsafe {
            (
                (&raw const (*board).notices[number as usize % KEPT]).read_volatile(),
                (*board).log,
            )
        };
        if notice.errno == errno {
            let is_in_log = Status::of(STDERR as i32).is_ok_and(|status| status.identity() == log);
            let text = notice
                .text
                .as_flattened()
                .get(..notice.len as usize)
                .filter(|_| !is_in_log);
            text.inspect(|text| print(notice.kind, text));
            return true;
        }
    }
    false
}

fn board() -> Option<*mut Board> {
    Some(BOARD.load(Relaxed)).filter(|board| !board.is_null())
}

fn count() -> u64 {
    let Some(board) = board() else {
        return 0;
    };
    // SAFETY: the mapping lasts, and starts with the count.
    unsafe { AtomicU64::from_ptr(board.cast()) }.load(Acquire)
}

fn check_worker() {
    // A `struct statfs`. That call is never answered from a cache.
    let mut answer = [0u64; 15];
    let arguments = [
        c"/sys/class/infiniband".as_ptr() as usize,
        &raw mut answer as usize,
    ];
    // SAFETY: the path is a C string, and the buffer has the size of the struct.
    let outcome = unsafe { sys::call(number::STATFS, arguments) };
    if matches!(outcome, Err(sys::ENOTCONN | sys::ECONNABORTED)) {
        let line = b"rdmaproxy: the worker that serves this sandbox's RDMA devices has died; start the container \
            again (`rdmaproxy status` on the host says how it died)\n";
        print(WORKER_GONE, line);
    }
}

fn print(kind: u64, line: &[u8]) {
    unsafe extern "C" {
        fn getenv(name: *const c_char) -> *const c_char;
    }
    // SAFETY: libc returns null or a C string.
    let value = unsafe { getenv(QUIET.as_ptr()).as_ref().map(|at| CStr::from_ptr(at)) };
    let is_quiet = value.is_some_and(|value| is_on(value.to_bytes()));
    let claim = |slot: &AtomicU64| match slot.compare_exchange(0, kind, Relaxed, Relaxed) {
        Ok(_) => Some(true),
        Err(other) => (other == kind).then_some(false),
    };
    if !is_quiet && PRINTED.iter().find_map(claim) == Some(true) {
        // SAFETY: the call only reads the line.
        let _ = unsafe { sys::call(number::WRITE, [STDERR, line.as_ptr() as usize, line.len()]) };
    }
}
