//! System calls that bypass libc, so that they leave `errno` alone and are not cancellation points.

use core::ffi::{CStr, c_int};
use core::mem::MaybeUninit;
use core::ops::Range;
use core::sync::atomic::{AtomicUsize, Ordering};

use abi::cast::{low_u32, to_usize};
use linux_raw_sys::general::{
    __NR_close, __NR_fcntl, __NR_fstat, __NR_getpid, __NR_madvise, __NR_mmap, __NR_munmap,
    __NR_nanosleep, __NR_openat, __NR_readlinkat, __kernel_timespec, AT_FDCWD, F_GETFD, F_GETFL,
    FD_CLOEXEC, MADV_WIPEONFORK, MAP_ANONYMOUS, MAP_PRIVATE, MAP_SHARED, O_CLOEXEC, O_NONBLOCK,
    PROT_READ, PROT_WRITE, stat,
};

use crate::errno::EAGAIN;

/// The smallest page size of any supported machine. Every page size is a multiple of it.
pub const SMALLEST_PAGE: usize = 4096;

/// A value, or a positive errno.
pub type SysResult<T = usize> = Result<T, i32>;

/// A value that can be passed to a system call.
pub trait Argument {
    /// Returns the value as a register holds it.
    fn word(self) -> usize;
}

macro_rules! arguments {
    ($($(<$generic:ident>)? for $type:ty: |$value:ident| $word:expr;)*) => {$(
        impl$(<$generic>)? Argument for $type {
            fn word(self) -> usize {
                let $value = self;
                $word
            }
        }
    )*};
}

arguments! {
    for usize: |value| value;
    for u64: |value| to_usize(value);
    for u32: |value| value as usize;
    for i32: |value| (value as isize).cast_unsigned();
    <T> for *const T: |pointer| pointer as usize;
    <T> for *mut T: |pointer| pointer as usize;
}

/// Makes a system call from its number and up to six [`Argument`]s, and returns a [`SysResult`]. Arguments that are
/// left out are 0. It is unsafe, as [`call`] is.
macro_rules! syscall {
    ($number:expr $(, $argument:expr)* $(,)?) => {
        $crate::sys::call($number, [$($crate::sys::Argument::word($argument)),*])
    };
}
pub(crate) use syscall;

/// Makes a system call, for [`syscall!`].
///
/// # Safety
/// The arguments must be right for that call.
pub unsafe fn call<const N: usize>(number: u32, given: [usize; N]) -> SysResult {
    let arguments = core::array::from_fn(|index| given.get(index).copied().unwrap_or(0));
    // SAFETY: the caller's promise.
    from_raw(unsafe { abi::arch::syscall(number, arguments) })
}

/// Converts the kernel's return value, in which -4095 to -1 are negated errnos.
pub fn from_raw(raw: isize) -> SysResult {
    match raw {
        -4095..0 => Err(to_int(raw.unsigned_abs())),
        _ => Ok(raw.cast_unsigned()),
    }
}

/// Returns the C `int` in the low half of a register, such as a descriptor that a call returned.
pub fn to_int(word: usize) -> c_int {
    low_u32(word as u64).cast_signed()
}

/// Opens a file with close-on-exec. `access` is `O_RDONLY` or `O_RDWR`.
pub fn open(path: &CStr, access: u32) -> SysResult<c_int> {
    // SAFETY: the path is a C string.
    unsafe { syscall!(__NR_openat, AT_FDCWD, path.as_ptr(), access | O_CLOEXEC) }.map(to_int)
}

/// Closes a descriptor, and ignores any error.
pub fn close(descriptor: c_int) {
    // SAFETY: the call takes no pointer.
    let _ = unsafe { syscall!(__NR_close, descriptor) };
}

/// Returns a file's status as the kernel reports it, unlike the `fstat` that this library exports.
pub fn fstat(descriptor: c_int) -> SysResult<stat> {
    let mut status = MaybeUninit::<stat>::zeroed();
    // SAFETY: the kernel writes one `stat`, for which any bytes are valid.
    unsafe { syscall!(__NR_fstat, descriptor, status.as_mut_ptr()).map(|_| status.assume_init()) }
}

/// Returns the first `N` bytes of a symbolic link's target, padded with zeros.
pub fn read_link<const N: usize>(path: &CStr) -> SysResult<[u8; N]> {
    let mut target = [0; N];
    // SAFETY: the path is a C string, and the kernel cuts the target to the buffer.
    unsafe {
        syscall!(
            __NR_readlinkat,
            AT_FDCWD,
            path.as_ptr(),
            target.as_mut_ptr(),
            N
        )
    }?;
    Ok(target)
}

/// Whether the file has `O_NONBLOCK`.
pub fn is_nonblocking(descriptor: c_int) -> bool {
    // SAFETY: the call takes no pointer.
    unsafe { syscall!(__NR_fcntl, descriptor, F_GETFL) }
        .is_ok_and(|flags| flags & O_NONBLOCK as usize != 0)
}

/// Whether the descriptor has `FD_CLOEXEC`.
pub fn is_close_on_exec(descriptor: c_int) -> SysResult<bool> {
    // SAFETY: the call takes no pointer.
    unsafe { syscall!(__NR_fcntl, descriptor, F_GETFD) }
        .map(|flags| flags & FD_CLOEXEC as usize != 0)
}

/// Returns the process's id from the kernel, so that it is right after a raw `clone` too, which libc does not see.
pub fn getpid() -> usize {
    // SAFETY: the call takes no argument.
    unsafe { syscall!(__NR_getpid) }.unwrap_or(0)
}

/// Sleeps for less than a second. A signal ends the sleep early.
pub fn sleep_ns(nanoseconds: i64) {
    let time = __kernel_timespec {
        tv_sec: 0,
        tv_nsec: nanoseconds,
    };
    // SAFETY: the kernel only reads the time.
    let _ = unsafe { syscall!(__NR_nanosleep, &raw const time) };
}

/// Sleeps for a millisecond, the interval at which this library polls.
pub fn sleep_1ms() {
    sleep_ns(1_000_000);
}

/// Repeats `attempt` every millisecond while the host process that serves the node answers `need::LATER`, and fails
/// with `EAGAIN` after about 20 s. It counts attempts, so that time in which the process is frozen does not count.
pub fn retry_while_busy<T>(mut attempt: impl FnMut() -> SysResult<T>) -> SysResult<T> {
    for _ in 0..20_000 {
        match attempt() {
            Err(abi::need::LATER) => sleep_1ms(),
            result => return result,
        }
    }
    Err(EAGAIN)
}

/// Sets what a fork inherits of some pages. `advice` is `MADV_DOFORK`, `MADV_DONTFORK` or `MADV_WIPEONFORK`.
pub fn advise(pages: &Range<usize>, advice: u32) -> SysResult {
    // SAFETY: none of that advice changes this process's memory.
    unsafe { syscall!(__NR_madvise, pages.start, pages.len(), advice) }
}

/// Unmaps memory, and ignores any error.
///
/// # Safety
/// Nothing may use the memory afterwards.
pub unsafe fn unmap(address: usize, length: usize) {
    // SAFETY: the caller's promise.
    let _ = unsafe { syscall!(__NR_munmap, address, length) };
}

/// Maps the start of a file, shared and read-only, and returns the address.
pub fn map_file(file: c_int, length: usize) -> SysResult {
    // SAFETY: the mapping is new, and replaces nothing.
    unsafe { syscall!(__NR_mmap, 0, length, PROT_READ, MAP_SHARED, file) }
}

/// Maps private, writable memory that is filled with zeros, and returns the address.
pub fn map_zeros(length: usize) -> SysResult {
    // SAFETY: the mapping is new, and replaces nothing.
    unsafe {
        syscall!(
            __NR_mmap,
            0,
            length,
            PROT_READ | PROT_WRITE,
            MAP_PRIVATE | MAP_ANONYMOUS,
            -1
        )
    }
}

/// Returns the value whose address is in `place`, and maps it first if that is 0. It starts as zeros, and the child of
/// a fork finds zeros again.
///
/// # Safety
/// Zeros must be a valid `T` that threads can share, and `place` must be used for no other type.
pub unsafe fn wiped_on_fork<T>(place: &AtomicUsize) -> Option<&'static T> {
    if place.load(Ordering::Acquire) == 0 {
        let address = map_zeros(size_of::<T>()).ok()?;
        let is_kept = advise(&(address..address + size_of::<T>()), MADV_WIPEONFORK).is_ok()
            && place
                .compare_exchange(0, address, Ordering::AcqRel, Ordering::Acquire)
                .is_ok();
        if !is_kept {
            // SAFETY: nothing else knows of the mapping.
            unsafe { unmap(address, size_of::<T>()) };
        }
    }
    // SAFETY: the address is null, or that of a permanent mapping.
    unsafe { (place.load(Ordering::Acquire) as *const T).as_ref() }
}
