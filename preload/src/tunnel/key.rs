//! The secret that names this address space to the worker.
//!
//! Whoever has it can register this program's memory, so it lies in a page that no fork inherits.

use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use abi::tunnel::{Key, MAGIC};

use crate::sys::{self, Outcome, number};

/// The page's address, or 0.
static PAGE: AtomicUsize = AtomicUsize::new(0);
/// The process that made it.
static OWNER: AtomicUsize = AtomicUsize::new(0);
static LOCK: sys::Lock = sys::Lock::new();

/// The address of the key, which this makes if there is none. After a fork that ran no handlers it is stale.
pub fn address() -> Outcome {
    match PAGE.load(Acquire) {
        0 => LOCK.hold(|| match PAGE.load(Acquire) {
            0 => make(),
            address => Ok(address),
        }),
        address => Ok(address),
    }
}

/// Call this only when the worker has just taken the key, so that its page is known to be there.
pub fn token() -> Outcome<[u64; 2]> {
    // SAFETY: the page that `make` filled, which is never unmapped.
    Ok(unsafe { (*(address()? as *const Key)).token })
}

/// In the child of a fork.
pub fn forget() {
    PAGE.store(0, Release);
}

/// Forgets the key if it is another process's, as after a bare `clone`, and says whether it was.
pub fn renew_after_fork() -> bool {
    let is_stale = OWNER.load(Relaxed) != sys::process();
    if is_stale {
        forget();
    }
    is_stale
}

fn make() -> Outcome {
    let page = sys::map_zeros(size_of::<Key>())?;
    sys::advise(&(page..page + size_of::<Key>()), sys::MADV_DONTFORK)?;
    // SAFETY: the page is new, and ours. So few random bytes always come at once.
    unsafe {
        let key = &mut *(page as *mut Key);
        key.magic = MAGIC;
        sys::call(
            number::GETRANDOM,
            [&raw mut key.token as usize, size_of_val(&key.token), 0],
        )?;
    }
    OWNER.store(sys::process(), Relaxed);
    PAGE.store(page, Release);
    Ok(page)
}
