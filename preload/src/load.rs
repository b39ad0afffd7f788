//! What the preload (this library, which sandboxed programs load) does when it is loaded, when another library is
//! loaded, and around a `fork`.

use core::ffi::{c_char, c_int};

use crate::got::{self, Importer};
use crate::tunnel::fork;
use crate::{frameworks, gids, hooks, lock, netlink, notices, stat};

type Handler = extern "C" fn();
/// glibc's `__register_atfork`, or musl's `pthread_atfork`, which ignores the fourth argument.
type RegisterAtFork = unsafe extern "C" fn(Handler, Handler, Handler, usize) -> c_int;

// A table of weak references to those two functions, which stable Rust cannot declare.
core::arch::global_asm!(
    ".weak __register_atfork, pthread_atfork",
    ".pushsection .data.rel.ro, \"aw\"",
    ".balign 8",
    ".globl RDMAPROXY_ATFORK",
    ".hidden RDMAPROXY_ATFORK",
    "RDMAPROXY_ATFORK: .quad __register_atfork, pthread_atfork",
    ".popsection",
);

unsafe extern "C" {
    safe static RDMAPROXY_ATFORK: [Option<RegisterAtFork>; 2];
}

#[used]
#[cfg_attr(shared_object, unsafe(link_section = ".init_array"))]
static CONSTRUCTOR: Handler = construct;

/// Registers the fork handlers, and patches the objects that are already loaded.
///
/// libc runs the handlers that were registered first closest to the fork. So ours see memory after the handlers of
/// later libraries have made their last change to it.
extern "C" fn construct() {
    if let Some(register) = RDMAPROXY_ATFORK.iter().flatten().next() {
        // SAFETY: both functions take three handlers, and glibc's also a handle, which may be null.
        unsafe { register(before_fork, fork::in_parent, in_child, 0) };
    }
    __gmon_start__();
}

extern "C" fn before_fork() {
    gids::forget_contexts();
    fork::prepare();
}

extern "C" fn in_child() {
    lock::release_all();
    fork::in_child();
}

/// Patches newly loaded objects: `open`, `fstat` and `close` in libibverbs and librdmacm, sockets in libnl and libmnl,
/// and `getenv` in NCCL.
///
/// glibc's start-up code calls this profiling hook in each object that is loaded, if anything defines it. That is how
/// the preload learns of a libibverbs that was loaded with `RTLD_DEEPBIND`, and so does not see the exported `fstat`.
#[cfg_attr(shared_object, unsafe(no_mangle))]
pub extern "C" fn __gmon_start__() {
    let replacement = |importer, symbol: &[u8]| match (importer, symbol) {
        (Importer::Ucs, b"socket" | b"sendmsg") => netlink::replacement(symbol),
        (Importer::RdmaCore, b"open" | b"open64" | b"__open_2" | b"__open64_2") => {
            Some(hooks::open_node as *const () as usize)
        }
        (Importer::RdmaCore, _) => {
            stat::replacement(symbol).or_else(|| frameworks::replacement(importer, symbol))
        }
        (Importer::Netlink, _) => netlink::replacement(symbol),
        _ => frameworks::replacement(importer, symbol),
    };
    if got::patch_new(replacement) {
        notices::start();
    }
}

/// Returns default options for AddressSanitizer, which otherwise stops a program in which it is not the first
/// library. That check guards against a library that hides its `malloc`, and the preload has none.
#[cfg_attr(shared_object, unsafe(no_mangle))]
pub extern "C" fn __asan_default_options() -> *const c_char {
    c"verify_asan_link_order=0".as_ptr()
}
