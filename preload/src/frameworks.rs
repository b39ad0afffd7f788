//! Keeps a program from failing, or from being slower, without a word when its sandbox lacks something that the bare
//! device has. The worker, the host process that serves the sandbox, says what is lacking (`abi::notices::lacks`).
//!
//! - Without DEVX, mlx5's direct firmware commands, NCCL is steered to a GIN backend that needs none. Any other program
//!   that asks for DEVX is told how to get it.
//! - A program that uses a GPU is told if the NIC cannot reach the GPU's memory.

use core::ffi::{CStr, c_char, c_int};
use core::sync::atomic::{AtomicI32, Ordering::Relaxed};

use abi::notices::lacks;
use abi::verbs::IoctlHeader;

use crate::errno::EOPNOTSUPP;
use crate::got::{self, Importer};
use crate::notices::{self, OwnNotice};
use crate::sys::SysResult;
use crate::{libc, stack, tunnel, ucx};

/// The object's and the method's id of `UVERBS_METHOD_GET_CONTEXT`.
const GET_CONTEXT: (u16, u16) = (0, 3);

/// The nodes whose latest request for a context was refused. A node's descriptor is at its own number modulo the
/// length, and a free slot has -1.
static WITHOUT_CONTEXT: [AtomicI32; 64] = [const { AtomicI32::new(-1) }; 64];

/// Returns the address of the hook for a symbol that an object imports. NCCL's plug-ins link libibverbs.
pub fn replacement(importer: Importer, symbol: &[u8]) -> Option<usize> {
    match (importer, symbol) {
        (Importer::Nccl | Importer::Verbs, b"getenv") => Some(getenv as *const () as usize),
        (Importer::RdmaCore, b"close") => Some(close as *const () as usize),
        _ => None,
    }
}

/// Does what is due when the program has opened one of our nodes.
pub fn at_open() {
    ucx::lag::patch();
    if notices::sandbox_lacks(lacks::DEVX) {
        got::patch_built_in_nccl(replacement);
    }
    let notice = if tunnel::is_in_use() {
        OwnNotice::NoDmaBufUnderGvisor
    } else if notices::sandbox_lacks(lacks::GPU_DMA_BUF) {
        OwnNotice::NoDmaBufFromNvidia
    } else {
        return;
    };
    if got::is_loaded(&[b"libcuda.so", b"libnccl.so"]) {
        notices::tell(notice);
    }
}

/// Notes how a verbs ioctl on `node` has ended, if it was a request for a context.
///
/// # Safety
/// `request` must keep the contract of a request, which [`stack`] states.
pub unsafe fn note_result(node: c_int, request: usize, result: SysResult) {
    // SAFETY: the caller's promise.
    let header = stack::is_near(request)
        .then(|| unsafe { (request as *const IoctlHeader).read_unaligned() });
    if header.is_some_and(|header| (header.object_id, header.method_id) == GET_CONTEXT) {
        slot_of(node).store(if result == Err(EOPNOTSUPP) { node } else { -1 }, Relaxed);
    }
}

/// The `close` of libibverbs, which tells a program that has failed to get DEVX.
///
/// libmlx5 asks for DEVX at every open. When refused, it asks again without, unless its caller wanted DEVX: then it
/// closes the node.
///
/// # Safety
/// The contract of libc's `close` applies.
unsafe extern "C" fn close(descriptor: c_int) -> c_int {
    let was_refused = slot_of(descriptor).compare_exchange(descriptor, -1, Relaxed, Relaxed);
    if descriptor >= 0 && was_refused.is_ok() && notices::sandbox_lacks(lacks::DEVX) {
        notices::tell(match got::is_loaded(&[b"libuct_ib"]) {
            true => OwnNotice::UcxWithoutDevx,
            false => OwnNotice::NoDevx,
        });
    }
    // SAFETY: this is the caller's own call.
    unsafe { libc::close(descriptor) }
}

/// NCCL's `getenv`, in which `NCCL_GIN_TYPE` defaults to 2, the CPU proxy, if the sandbox lacks DEVX.
///
/// GIN lets a GPU's kernels start transfers. For any mlx5 device NCCL would choose the GDAKI backend, and later fail. A
/// variable in the sandbox's environment would override the user's own: in an image, under CDI, and in `nccl.conf`.
///
/// # Safety
/// `name` must be a C string.
unsafe extern "C" fn getenv(name: *const c_char) -> *const c_char {
    // SAFETY: the caller's promise.
    let (value, name) = unsafe { (libc::getenv(name as usize), CStr::from_ptr(name)) };
    if value == 0 && name == c"NCCL_GIN_TYPE" {
        // NCCL can ask before it has loaded libibverbs.
        notices::map_file();
        if notices::sandbox_lacks(lacks::DEVX) {
            return c"2".as_ptr();
        }
    }
    value as *const c_char
}

fn slot_of(node: c_int) -> &'static AtomicI32 {
    &WITHOUT_CONTEXT[node.cast_unsigned() as usize % WITHOUT_CONTEXT.len()]
}
