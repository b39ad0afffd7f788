//! Answers UCX's question of how many ports are bonded under a RoCE port, where there is no bond.
//!
//! UCX asks at each estimate of a protocol's speed, which is about 500 times as a NIXL agent starts. Its way to the answer
//! takes twelve requests to the view, the filtered `/sys`: it reads the GID's netdev, lists that for lower links, and
//! reads `bonding/ad_num_ports`. Only a bond has that file, so in a network namespace with no bond the answer is 1. procfs
//! lists the bonds with no request to the worker, and is asked each time.

use core::ffi::{c_int, c_uint};
use core::mem;
use core::sync::atomic::{AtomicUsize, Ordering};

use linux_raw_sys::general::{
    __NR_getdents64, __NR_openat, O_CLOEXEC, O_DIRECTORY, O_PATH, O_RDONLY,
};

use crate::elf::{self, LoadedObject};
use crate::errno::ENOENT;
use crate::got;
use crate::sys::{self, SysResult, syscall};

/// UCX's function, whose arguments are a device, a port and a GID's index.
const LAG_LEVEL: &[u8] = b"uct_ib_device_get_roce_lag_level";
type LagLevel = unsafe extern "C" fn(usize, usize, usize) -> c_uint;
/// What that function calls in libucs. A UCX without it, before 1.10, reads another file.
const BOND_PORTS: &[u8] = b"ucs_netif_bond_ad_num_ports";

/// The address of [`LAG_LEVEL`] in the library that is patched.
static REAL: AtomicUsize = AtomicUsize::new(0);

/// Patches the libuct_ib that was loaded first. Call it when the program has opened one of our nodes.
pub fn patch() {
    // The number of loads and unloads at the last walk. A library that was still being loaded then stays as it is.
    static WALKED_AT: AtomicUsize = AtomicUsize::new(0);
    let last = WALKED_AT.load(Ordering::Relaxed);
    elf::for_each_loaded(&mut |object| {
        let changes = object.loads + object.unloads;
        if changes == last {
            return false;
        }
        WALKED_AT.store(changes, Ordering::Relaxed);
        let is_uct = object.symbols().is_some_and(|it| got::is_uct(&it));
        if is_uct && object.is_relocated() {
            patch_uct(object);
        }
        !is_uct
    });
}

fn patch_uct(object: &LoadedObject) -> Option<()> {
    let symbols = object.symbols()?;
    symbols.imports().find(|(name, _)| *name == BOND_PORTS)?;
    // The worker records netlink's answers only if the view is of this kernel's sysfs, and gVisor is not in between.
    // Otherwise procfs does not speak for the view.
    sys::close(sys::open(abi::netlink::PATH, O_PATH).ok()?);
    REAL.store(symbols.definition(LAG_LEVEL)?, Ordering::Release);
    for (_, slot) in symbols.own_slots().filter(|(name, _)| *name == LAG_LEVEL) {
        object.redirect(slot, lag_level as *const () as usize);
    }
    Some(())
}

/// Stands in for [`LAG_LEVEL`].
///
/// # Safety
/// The contract of that function applies.
unsafe extern "C" fn lag_level(device: usize, port: usize, index: usize) -> c_uint {
    if has_bond() == Ok(false) {
        return 1;
    }
    // SAFETY: the address was stored before this hook was installed, and is in the library that calls it.
    unsafe { mem::transmute::<usize, LagLevel>(REAL.load(Ordering::Acquire))(device, port, index) }
}

/// Whether the thread's network namespace has a bond.
fn has_bond() -> SysResult<bool> {
    let network = sys::open(c"/proc/thread-self/net", O_PATH)?;
    let flags = O_RDONLY | O_DIRECTORY | O_CLOEXEC;
    // SAFETY: the name is a C string.
    let bonds = unsafe { syscall!(__NR_openat, network, c"bonding".as_ptr(), flags) };
    sys::close(network);
    match bonds.map(sys::to_int) {
        // The bonding module is not loaded.
        Err(ENOENT) => Ok(false),
        Err(errno) => Err(errno),
        Ok(bonds) => {
            let has_bond = has_entry(bonds);
            sys::close(bonds);
            has_bond
        }
    }
}

/// Whether a directory has more entries than `.` and `..`.
fn has_entry(directory: c_int) -> SysResult<bool> {
    /// The size of a `struct linux_dirent64` with a name of up to four bytes.
    const SHORT_ENTRY: usize = 24;
    // There is room for those two and a netdev's name.
    let mut entries = [0u64; 16];
    // SAFETY: the kernel writes no more than the buffer's size.
    let length = unsafe {
        syscall!(
            __NR_getdents64,
            directory,
            entries.as_mut_ptr(),
            size_of_val(&entries)
        )
    }?;
    Ok(length > 2 * SHORT_ENTRY)
}
