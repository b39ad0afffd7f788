//! What happens when the library is loaded, when another is, and around a `fork`.

use core::ffi::{c_char, c_int};

use crate::got::{self, Importer};
use crate::tunnel::fork;
use crate::{gids, hooks, netlink, notices, stat, sys};

type Handler = extern "C" fn();
type Register = unsafe extern "C" fn(Handler, Handler, Handler, usize) -> c_int;

// glibc has the first of these, and musl the second.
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
    safe static RDMAPROXY_ATFORK: [Option<Register>; 2];
}

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: Handler = construct;

/// The fork handlers are registered at load. libc then runs them closest to the fork, after those of libraries
/// that come later have made their last change to memory.
extern "C" fn construct() {
    if let Some(register) = RDMAPROXY_ATFORK.iter().flatten().next() {
        // SAFETY: both take three handlers, and glibc's also a null handle.
        unsafe { register(before_fork, fork::in_parent, in_child, 0) };
    }
    __gmon_start__();
}

extern "C" fn before_fork() {
    gids::forget_contexts();
    fork::prepare();
}

extern "C" fn in_child() {
    sys::Lock::release_all();
    fork::in_child();
}

/// glibc's start-up code calls this in each object that it loads, if anything defines it. That is how we learn
/// of a libibverbs that was loaded with `RTLD_DEEPBIND`, and so does not see our `fstat`.
#[unsafe(no_mangle)]
pub extern "C" fn __gmon_start__() {
    let replacement = |importer, symbol: &[u8]| match (importer, symbol) {
        (Importer::RdmaCore, b"open" | b"open64" | b"__open_2" | b"__open64_2") => {
            Some(hooks::open_node as *const () as usize)
        }
        (Importer::RdmaCore, _) => stat::export(symbol),
        (Importer::Netlink, _) => netlink::replacement(symbol),
        _ => None,
    };
    if got::patch_new(replacement) {
        notices::begin();
    }
}

/// AddressSanitizer stops a program unless it is the first library, for fear that another hides its `malloc`.
#[unsafe(no_mangle)]
pub extern "C" fn __asan_default_options() -> *const c_char {
    c"verify_asan_link_order=0".as_ptr()
}
