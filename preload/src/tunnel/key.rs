//! The key that starts each frame of the tunnel (each call that is written to a node under gVisor): a random secret
//! that identifies this address space to the worker, the host process that serves the node.
//!
//! Whoever has the key can register this program's memory, so it lies in a page that no fork inherits.

use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use abi::tunnel::{MAGIC, TunnelKey};
use linux_raw_sys::general::{__NR_getrandom, MADV_DONTFORK};

use crate::lock::Lock;
use crate::sys::{self, SysResult, syscall};

/// The address of the key's page, or 0 if there is no key yet.
static PAGE: AtomicUsize = AtomicUsize::new(0);
/// The id of the process that made the key.
static OWNER: AtomicUsize = AtomicUsize::new(0);
static LOCK: Lock = Lock::new(());

/// Returns the address of the key, and makes one if there is none. After a fork that ran no handlers the address is
/// stale, and the page is not mapped.
pub fn address() -> SysResult {
    match PAGE.load(Acquire) {
        0 => LOCK.hold(|()| match PAGE.load(Acquire) {
            0 => make(),
            address => Ok(address),
        }),
        address => Ok(address),
    }
}

/// Returns the key's secret.
///
/// # Safety
/// The key's page must be mapped, as it is when the worker has just answered a frame of this process.
pub unsafe fn token() -> SysResult<[u64; 2]> {
    // SAFETY: `make` filled the page, and the caller promises that no fork has dropped it since.
    Ok(unsafe { (*(address()? as *const TunnelKey)).token })
}

/// Forgets the key, so that the next frame makes a new one. Call it in the child of a fork.
pub fn forget() {
    PAGE.store(0, Release);
}

/// Forgets the key if another process made it, as after a raw `clone`, which runs no fork handler. Returns whether it
/// did.
pub fn renew_after_fork() -> bool {
    let is_stale = OWNER.load(Relaxed) != sys::getpid();
    if is_stale {
        forget();
    }
    is_stale
}

/// Maps a page, fills it with a new key, and returns its address.
fn make() -> SysResult {
    let page = sys::map_zeros(size_of::<TunnelKey>())?;
    sys::advise(&(page..page + size_of::<TunnelKey>()), MADV_DONTFORK)?;
    // SAFETY: the page is new, and ours. `getrandom` never returns fewer bytes than this small count.
    unsafe {
        let key = &mut *(page as *mut TunnelKey);
        key.magic = MAGIC;
        syscall!(
            __NR_getrandom,
            &raw mut key.token,
            size_of_val(&key.token),
            0
        )?;
    }
    OWNER.store(sys::getpid(), Relaxed);
    PAGE.store(page, Release);
    Ok(page)
}
