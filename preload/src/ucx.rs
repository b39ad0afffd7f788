//! Keeps UCX from dropping a RoCE port whose GID 0 belongs to another network namespace.
//!
//! UCX uses a port only if slot 0 of its table is filled, although it goes on to choose the best slot by itself. In a
//! pod on a shared port, slot 0 is the host's and reads as empty, so UCX would fall back to TCP and not say so. To
//! UCX alone, that slot therefore repeats the pod's first GID. Its type stays unreadable, which UCX takes for RoCE v1,
//! so it prefers any of the pod's RoCE v2 slots.

use core::ffi::c_int;
use core::mem;
use core::sync::atomic::{AtomicUsize, Ordering};

use crate::elf;

pub mod lag;

/// The number of slots that a path can name as its source, since the index has 8 bits.
const USABLE_SLOTS: c_int = 256;

type Gid = [u8; 16];
/// libibverbs' `ibv_query_gid`, which takes a context, a port and an index.
type QueryGid = unsafe extern "C" fn(usize, u8, c_int, *mut Gid) -> c_int;

/// Returns libibverbs' own `ibv_query_gid`.
fn real_query_gid() -> Option<QueryGid> {
    // The hook is only called by an object that links libibverbs, but both may have been loaded anew since.
    static FOUND: [AtomicUsize; 2] = [const { AtomicUsize::new(0) }; 2];
    let [unloads, address] = &FOUND;
    let mut found = 0;
    elf::for_each_loaded(&mut |object| {
        if unloads.load(Ordering::Relaxed) == object.unloads {
            found = address.load(Ordering::Relaxed);
        }
        if found == 0
            && let Some(symbols) = object.symbols()
            && symbols.soname().starts_with(b"libibverbs")
        {
            found = symbols.definition(b"ibv_query_gid").unwrap_or(0);
            address.store(found, Ordering::Relaxed);
            unloads.store(object.unloads, Ordering::Relaxed);
        }
        found == 0
    });
    // SAFETY: the address is 0, which is `None`, or that of a function of this type.
    unsafe { mem::transmute::<usize, Option<QueryGid>>(found) }
}

/// UCX's `ibv_query_gid`.
///
/// # Safety
/// The contract of `ibv_query_gid` applies.
pub unsafe extern "C" fn query_gid(context: usize, port: u8, index: c_int, gid: *mut Gid) -> c_int {
    let Some(query) = real_query_gid() else {
        return -1;
    };
    // SAFETY: the caller's promise. A query past the end of the table fails, and the context is the caller's.
    unsafe {
        let result = query(context, port, index, gid);
        if result == 0 && index == 0 && *gid == Gid::default() {
            let mut slots = (1..USABLE_SLOTS).map_while(|index| {
                let mut slot = Gid::default();
                (query(context, port, index, &raw mut slot) == 0).then_some(slot)
            });
            *gid = slots
                .find(|slot| *slot != Gid::default())
                .unwrap_or_default();
        }
        result
    }
}
