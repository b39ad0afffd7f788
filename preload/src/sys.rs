//! System calls that go past libc, so that they leave `errno` alone and are no cancellation points.

use core::ffi::{CStr, c_int};
use core::ops::Range;
use core::sync::atomic::{AtomicU32, Ordering};

pub use abi::arch::number;

pub const EPERM: i32 = 1;
pub const ENOENT: i32 = 2;
pub const EINTR: i32 = 4;
pub const EIO: i32 = 5;
pub const ENXIO: i32 = 6;
pub const EAGAIN: i32 = 11;
pub const EFAULT: i32 = 14;
pub const ENODEV: i32 = 19;
pub const EACCES: i32 = 13;
pub const EINVAL: i32 = 22;
pub const EMFILE: i32 = 24;
pub const ENOTTY: i32 = 25;
pub const ENODATA: i32 = 61;
pub const ECONNABORTED: i32 = 103;
pub const ENOTCONN: i32 = 107;

pub const RDMA_VERBS_IOCTL: u32 = 0xc018_1b01;

pub const O_RDONLY: usize = 0;
pub const O_RDWR: usize = 2;
pub const O_CLOEXEC: usize = 0o2_000_000;
pub const PROT_READ: usize = 1;
pub const PROT_WRITE: usize = 2;
pub const PROT_EXEC: usize = 4;
pub const MAP_SHARED: c_int = 1;
pub const MAP_POPULATE: c_int = 0x8000;
pub const MREMAP_MAYMOVE: usize = 1;
pub const MREMAP_FIXED: usize = 2;
pub const MADV_DONTFORK: usize = 10;
pub const MADV_DOFORK: usize = 11;

/// Every page size is a multiple of this.
pub const SMALLEST_PAGE: usize = 4096;

/// A result, or an errno.
pub type Outcome<T = usize> = Result<T, i32>;

unsafe extern "C" {
    safe fn __errno_location() -> *mut c_int;
}

/// # Safety
/// The arguments must be right for that call.
pub unsafe fn call<const N: usize>(number: usize, given: [usize; N]) -> Outcome {
    let mut arguments = [0; 6];
    arguments
        .iter_mut()
        .zip(given)
        .for_each(|(slot, value)| *slot = value);
    // SAFETY: the caller's promise.
    outcome(unsafe { abi::arch::syscall(number, arguments) })
}

pub fn outcome(raw: isize) -> Outcome {
    if (-4095..0).contains(&raw) {
        Err(-raw as i32)
    } else {
        Ok(raw as usize)
    }
}

pub fn close(descriptor: c_int) {
    // SAFETY: takes no pointer.
    let _ = unsafe { call(number::CLOSE, [descriptor as usize]) };
}

/// Opens a file, to be closed on `exec`.
pub fn open(path: &CStr, access: usize) -> Outcome<c_int> {
    // SAFETY: the path is a C string. It is absolute, so the directory does not matter.
    unsafe {
        call(
            number::OPENAT,
            [0, path.as_ptr() as usize, access | O_CLOEXEC],
        )
    }
    .map(|file| file as c_int)
}

pub fn is_nonblocking(descriptor: c_int) -> bool {
    const F_GETFL: usize = 3;
    const O_NONBLOCK: usize = 0o4000;
    // SAFETY: takes no pointer.
    unsafe { call(number::FCNTL, [descriptor as usize, F_GETFL]) }
        .is_ok_and(|flags| flags & O_NONBLOCK != 0)
}

pub fn process() -> usize {
    // SAFETY: takes no argument.
    unsafe { call(number::GETPID, []) }.unwrap_or(0)
}

/// Sleeps for a millisecond.
pub fn pause() {
    const MILLISECOND: [i64; 2] = [0, 1_000_000];
    // SAFETY: the pointer is to a constant.
    let _ = unsafe { call(number::NANOSLEEP, [MILLISECOND.as_ptr() as usize]) };
}

/// Repeats `attempt` for as long as the worker asks for patience, up to 20 s in which this thread ran.
pub fn patiently<T>(mut attempt: impl FnMut() -> Outcome<T>) -> Outcome<T> {
    for _ in 0..20_000 {
        match attempt() {
            Err(abi::need::LATER) => pause(),
            outcome => return outcome,
        }
    }
    Err(EAGAIN)
}

/// `advice` is one of those above, which say only what a fork inherits.
pub fn advise(pages: &Range<usize>, advice: usize) -> Outcome {
    // SAFETY: no such advice changes this process's memory.
    unsafe { call(number::MADVISE, [pages.start, pages.len(), advice]) }
}

/// # Safety
/// Nothing may use the memory afterwards.
pub unsafe fn unmap(address: usize, length: usize) {
    // SAFETY: the caller's promise.
    let _ = unsafe { call(number::MUNMAP, [address, length]) };
}

/// Maps the start of a file, for reading.
pub fn map_file(file: c_int, length: usize) -> Outcome {
    // SAFETY: a new mapping, wherever there is room.
    unsafe {
        call(
            number::MMAP,
            [0, length, PROT_READ, MAP_SHARED as usize, file as usize],
        )
    }
}

pub fn map_zeros(length: usize) -> Outcome {
    const PRIVATE_ANONYMOUS: usize = 0x22;
    // SAFETY: a new mapping, wherever there is room.
    unsafe {
        call(
            number::MMAP,
            [
                0,
                length,
                PROT_READ | PROT_WRITE,
                PRIVATE_ANONYMOUS,
                usize::MAX,
            ],
        )
    }
}

/// Whether it is in the nearest frames of our callers, and so can be read and written without a fault.
#[inline(always)]
pub fn is_on_stack(address: usize) -> bool {
    let here = 0u8;
    address.wrapping_sub(&raw const here as usize) < 4096
}

/// A number that no other running thread has.
pub fn thread() -> usize {
    __errno_location() as usize
}

pub fn errno() -> i32 {
    // SAFETY: libc gives each thread a valid place for it.
    unsafe { *__errno_location() }
}

pub fn set_errno(value: i32) {
    // SAFETY: as in `errno`.
    unsafe { *__errno_location() = value }
}

/// The outcome of a call to libc.
pub fn from_c(result: isize) -> Outcome {
    match result {
        -1 => Err(errno()),
        _ => Ok(result as usize),
    }
}

/// An outcome as C returns it.
pub fn to_c(outcome: Outcome) -> isize {
    outcome.map_or_else(
        |errno| {
            set_errno(errno);
            -1
        },
        |value| value as isize,
    )
}

/// For rare, short work. It holds the generation in which it was taken, or 0.
pub struct Lock(AtomicU32);

/// Rises in the child of each `fork`, where no lock has a holder.
static GENERATION: AtomicU32 = AtomicU32::new(1);

impl Lock {
    pub const fn new() -> Lock {
        Lock(AtomicU32::new(0))
    }

    /// Call this in the child of a `fork`.
    pub fn release_all() {
        GENERATION.fetch_add(1, Ordering::Relaxed);
    }

    fn take(&self) -> bool {
        let generation = GENERATION.load(Ordering::Relaxed);
        self.0.swap(generation, Ordering::Acquire) != generation
    }

    /// Does nothing if another thread has the lock.
    pub fn try_hold<T>(&self, work: impl FnOnce() -> T) -> Option<T> {
        self.take().then(|| {
            let result = work();
            self.0.store(0, Ordering::Release);
            result
        })
    }

    /// After a long wait it goes ahead regardless: the holder was lost to a raw `clone` or a `longjmp`.
    pub fn hold<T>(&self, work: impl FnOnce() -> T) -> T {
        (0..10_000)
            .take_while(|_| !self.take())
            .for_each(|_| pause());
        let result = work();
        self.0.store(0, Ordering::Release);
        result
    }
}
