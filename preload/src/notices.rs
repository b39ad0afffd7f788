//! Prints notices on the program's standard error: lines that say why a call failed, once for each cause.
//!
//! The worker, the host process that serves this sandbox, writes most of them to a file (`abi::notices`), which is
//! mapped here. This library has a few of its own, for what the worker cannot see.

use core::ffi::{CStr, c_char, c_int};
use core::mem::MaybeUninit;
use core::sync::atomic::Ordering::{Acquire, Relaxed};
use core::sync::atomic::{AtomicPtr, AtomicU64};

use abi::cast::to_usize;
use abi::notices::{KEPT, NO_GPU_DMA_BUF, NoticeRing, PATH, QUIET, is_on};
use linux_raw_sys::general::{__NR_statfs, __NR_writev, O_RDONLY, statfs};

use crate::errno::{ECONNABORTED, ENODEV, ENOTCONN, ENXIO, EPERM};
use crate::libc;
use crate::sys::{self, SysResult, syscall};

const STDERR: c_int = 2;

/// A notice of this library's own. Its number is its kind, which identifies a cause, so that each is printed once. The
/// worker's kinds have their top bit set.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OwnNotice {
    /// The worker has died.
    WorkerGone = 1,
    /// The files that were open before a crash are dead.
    Restarted,
    /// The container's device rules deny a node.
    NodeDenied,
    /// The program asked for DEVX, mlx5's direct firmware commands, and the policy has that off.
    NoDevx,
    /// The same, for UCX, which goes on without.
    UcxWithoutDevx,
    /// The program uses a GPU, and the host's module exports no dma-buf.
    NoDmaBufFromNvidia,
    /// The program uses a GPU, and gVisor can pass the host no dma-buf.
    NoDmaBufUnderGvisor,
}

impl OwnNotice {
    /// The cause and the fix.
    fn text(self) -> &'static str {
        match self {
            OwnNotice::WorkerGone => {
                "the worker that serves this sandbox's RDMA devices has died; start the container again \
                (`rdmaproxy status` on the host says how it died)"
            }
            OwnNotice::Restarted => {
                "the proxy crashed and has restarted, so devices that were open are dead; open them again, or start \
                the program again (`rdmaproxy status` on the host says how it crashed)"
            }
            OwnNotice::NodeDenied => {
                "the container's device rules deny the proxy's node; start the container through \
                `rdmaproxy runtime`, or give it the grant by CDI or the device plugin"
            }
            OwnNotice::NoDevx => {
                "the program asked for a device with DEVX, and devx is off; set `devx = true` under [features] in \
                the policy"
            }
            OwnNotice::UcxWithoutDevx => {
                "UCX goes on without DEVX, and can be slower: it loses PCIe relaxed ordering, adaptive routing and \
                some zero-copy transfers; set `devx = true` under [features] in the policy, or accept that with \
                UCX_IB_MLX5_DEVX=n"
            }
            OwnNotice::NoDmaBufFromNvidia => NO_GPU_DMA_BUF,
            OwnNotice::NoDmaBufUnderGvisor => {
                "gVisor can pass the host no dma-buf, so NCCL and UCX copy GPU data through host memory, which is \
                slower; use runc or crun, or a runsc that has --rdmaproxy"
            }
        }
    }
}

/// The mapping of the worker's file, or null. It is never unmapped.
static MAPPED: AtomicPtr<NoticeRing> = AtomicPtr::new(core::ptr::null_mut());
/// The kinds that have been printed, or 0 in a free slot. When it is full, nothing more is printed.
static PRINTED: [AtomicU64; 64] = [const { AtomicU64::new(0) }; 64];

/// Maps the worker's file, and reports a dead worker. Call it when libibverbs has been loaded: with no worker,
/// libibverbs would find no device and not say why.
pub fn start() {
    map_file();
    check_worker();
}

/// Maps the worker's file, unless it is mapped already or is missing.
pub fn map_file() {
    if mapped().is_some() {
        return;
    }
    if let Ok(file) = sys::open(PATH, O_RDONLY) {
        if let Ok(address) = sys::map_file(file, size_of::<NoticeRing>()) {
            MAPPED.store(address as *mut NoticeRing, Relaxed);
        }
        sys::close(file);
    }
}

/// Makes a call, and if it fails prints a notice with the same errno that the worker wrote meanwhile. If another thread
/// failed alike in that moment, its notice may be the one that is printed.
pub fn explained(call: impl FnOnce() -> SysResult) -> SysResult {
    let before = count();
    call().inspect_err(|errno| _ = explain(*errno, before))
}

/// Opens a device file as [`explained`] makes a call. It also explains an `EPERM` that did not come from the worker, if
/// the file of notices shows that this sandbox is behind the proxy.
pub fn explained_open(open: impl FnOnce() -> SysResult) -> SysResult {
    let before = count();
    open().inspect_err(|errno| {
        if !explain(*errno, before) && *errno == EPERM && mapped().is_some() {
            tell(OwnNotice::NodeDenied);
        }
    })
}

/// Prints the latest notice with this error, ignoring the first `since` notices. Returns whether there was one. For the
/// errors that CUSE gives once its server is gone, it first checks whether the worker has died.
pub fn explain(errno: i32, since: u64) -> bool {
    if [ENOTCONN, ECONNABORTED, ENXIO, ENODEV].contains(&errno) {
        check_worker();
    }
    let (Some(file), count) = (mapped(), count()) else {
        return false;
    };
    // SAFETY: the mapping is permanent.
    let has_restarted = unsafe { (&raw const (*file).has_restarted).read_volatile() } != 0;
    if has_restarted && [ENOTCONN, ECONNABORTED].contains(&errno) {
        tell(OwnNotice::Restarted);
    }
    for number in (since..count).rev().take(KEPT) {
        // SAFETY: the mapping is permanent, and any bytes are a valid notice. One that the worker is overwriting is
        // garbled at worst.
        let notice =
            unsafe { (&raw const (*file).notices[to_usize(number) % KEPT]).read_volatile() };
        if notice.errno == errno {
            let text = notice
                .text
                .as_flattened()
                .get(..notice.len as usize)
                .filter(|_| !is_stderr_the_log());
            text.inspect(|text| print(notice.kind, [*text]));
            return true;
        }
    }
    false
}

/// Prints one of this library's own notices, unless it has been printed already.
pub fn tell(notice: OwnNotice) {
    // The worker logs this one when it starts.
    if notice != OwnNotice::NoDmaBufFromNvidia || !is_stderr_the_log() {
        print(
            notice as u64,
            [b"rdmaproxy: ", notice.text().as_bytes(), b"\n"],
        );
    }
}

/// Whether the worker has set this bit of `abi::notices::lacks`. It is false until the file is mapped.
pub fn sandbox_lacks(bit: u64) -> bool {
    // SAFETY: the mapping is permanent, and the worker no longer writes this field.
    mapped().is_some_and(|file| unsafe { (*file).lacks } & bit != 0)
}

/// Whether standard error is the worker's log, which has the worker's lines already.
fn is_stderr_the_log() -> bool {
    // SAFETY: the mapping is permanent, and the worker no longer writes this field.
    let log = mapped().map(|file| unsafe { (*file).log });
    sys::fstat(STDERR).is_ok_and(|status| Some([status.st_dev, status.st_ino]) == log)
}

fn mapped() -> Option<*mut NoticeRing> {
    Some(MAPPED.load(Relaxed)).filter(|file| !file.is_null())
}

/// Returns how many notices the worker has written so far.
fn count() -> u64 {
    let Some(file) = mapped() else {
        return 0;
    };
    // SAFETY: the mapping is permanent, and starts with the count.
    unsafe { AtomicU64::from_ptr(file.cast()) }.load(Acquire)
}

/// Prints a notice if the worker has died, which `statfs` shows. The worker also serves the sandbox's RDMA files in
/// `/sys`, by FUSE, and the kernel never answers `statfs` on those from a cache.
fn check_worker() {
    let mut answer = MaybeUninit::<statfs>::uninit();
    // SAFETY: the path is a C string, and the kernel writes one `statfs`.
    let result = unsafe {
        syscall!(
            __NR_statfs,
            c"/sys/class/infiniband".as_ptr(),
            answer.as_mut_ptr()
        )
    };
    if matches!(result, Err(ENOTCONN | ECONNABORTED)) {
        tell(OwnNotice::WorkerGone);
    }
}

/// Prints the parts of a line in one call, unless one of its kind has been printed or the user has asked for quiet.
fn print<const N: usize>(kind: u64, parts: [&[u8]; N]) {
    // SAFETY: libc returns null or a C string.
    let value = unsafe {
        (libc::getenv(QUIET.as_ptr() as usize) as *const c_char)
            .as_ref()
            .map(|at| CStr::from_ptr(at))
    };
    let is_quiet = value.is_some_and(|value| is_on(value.to_bytes()));
    // Whether the kind is new, or `None` if the slot holds another kind.
    let claim = |slot: &AtomicU64| match slot.compare_exchange(0, kind, Relaxed, Relaxed) {
        Ok(_) => Some(true),
        Err(other) => (other == kind).then_some(false),
    };
    if !is_quiet && PRINTED.iter().find_map(claim) == Some(true) {
        // Each pair is a `struct iovec`.
        let vectors = parts.map(|part| [part.as_ptr() as usize, part.len()]);
        // SAFETY: the call only reads the vectors and their parts.
        let _ = unsafe { syscall!(__NR_writev, STDERR, vectors.as_ptr(), N) };
    }
}
