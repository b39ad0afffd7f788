//! Redirects imports of libibverbs, of the objects that link it, and of UCX.
//!
//! Exporting `mmap` instead would not do: UCX overwrites the code of whatever exports it.

use core::ffi::{CStr, c_char, c_int, c_ulong, c_void};
use core::slice;
use core::sync::atomic::{AtomicUsize, Ordering};

use crate::stat;
use crate::sys::{self, number};

const PT_LOAD: u32 = 1;
const PT_DYNAMIC: u32 = 2;
const PT_GNU_RELRO: u32 = 0x6474_e552;

const DT_NEEDED: usize = 1;
const DT_PLTRELSZ: usize = 2;
const DT_STRTAB: usize = 5;
const DT_SYMTAB: usize = 6;
const DT_RELA: usize = 7;
const DT_RELASZ: usize = 8;
const DT_SONAME: usize = 14;
const DT_JMPREL: usize = 23;

const AT_PAGESZ: c_ulong = 6;

/// The start of `struct dl_phdr_info`.
#[repr(C)]
struct Object {
    base: usize,
    name: *const c_char,
    segments: *const Segment,
    segment_count: u16,
    /// How many objects the process has loaded so far, and how many it has unloaded.
    loads: usize,
    unloads: usize,
}

#[repr(C)]
struct Segment {
    kind: u32,
    flags: u32,
    offset: usize,
    address: usize,
    physical: usize,
    file_size: usize,
    size: usize,
    alignment: usize,
}

#[repr(C)]
struct Relocation {
    offset: usize,
    kind: u32,
    symbol: u32,
    addend: isize,
}

#[repr(C)]
struct Symbol {
    name: u32,
    kind: u16,
    section: u16,
    value: usize,
    size: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Importer {
    /// libibverbs or librdmacm.
    RdmaCore,
    /// An object that links libibverbs, or has it built in.
    Verbs,
    /// UCX's library of services.
    Ucs,
    /// libnl or libmnl.
    Netlink,
}

type Replacement = fn(Importer, &[u8]) -> Option<usize>;

unsafe extern "C" {
    fn dl_iterate_phdr(
        visit: unsafe extern "C" fn(&Object, usize, *mut c_void) -> c_int,
        data: *mut c_void,
    ) -> c_int;
    safe fn getauxval(kind: c_ulong) -> c_ulong;
}

/// Points each import for which `replacement` has an address at that address.
pub fn patch(replacement: Replacement) {
    let mut has_library = false;
    for_each(&mut |object| {
        has_library |= object.patch(replacement, false) == Some(Importer::RdmaCore);
        true
    });
    if !has_library {
        for_each(&mut |object| {
            object.patch(replacement, true);
            true
        });
    }
}

/// The same, for the objects that were loaded since the last call. True if libibverbs or librdmacm is one.
pub fn patch_new(replacement: Replacement) -> bool {
    /// The counts of loads, unloads and objects as they were then. The loader's lock guards them.
    static SEEN: [AtomicUsize; 3] = [const { AtomicUsize::new(0) }; 3];
    let [loads, unloads, objects] = SEEN.each_ref().map(|count| count.load(Ordering::Relaxed));
    let (mut index, mut has_library) = (0, false);
    for_each(&mut |object| {
        if object.loads == loads {
            return false;
        }
        index += 1;
        if index > objects || object.unloads != unloads {
            has_library |= object.patch(replacement, false) == Some(Importer::RdmaCore);
        }
        let now = [object.loads, object.unloads, index];
        SEEN.iter()
            .zip(now)
            .for_each(|(count, now)| count.store(now, Ordering::Relaxed));
        true
    });
    has_library
}

/// Visits the loaded objects, oldest first, for as long as `visit` returns true.
fn for_each(mut visit: &mut dyn FnMut(&Object) -> bool) {
    unsafe extern "C" fn step(object: &Object, _: usize, visit: *mut c_void) -> c_int {
        // SAFETY: the pointer is the one passed below.
        let visit = unsafe { &mut *visit.cast::<&mut dyn FnMut(&Object) -> bool>() };
        (!visit(object)).into()
    }

    // SAFETY: `step` uses the pointer only during this call.
    unsafe { dl_iterate_phdr(step, (&raw mut visit).cast()) };
}

impl Object {
    fn segments(&self) -> &[Segment] {
        // SAFETY: the loader's own table, which lives as long as the object.
        unsafe { slice::from_raw_parts(self.segments, self.segment_count.into()) }
    }

    /// The tags and values of the dynamic section.
    fn dynamic(&self) -> impl Iterator<Item = [usize; 2]> {
        let sections = self
            .segments()
            .iter()
            .filter(|segment| segment.kind == PT_DYNAMIC);
        sections.flat_map(|segment| {
            let start = (self.base + segment.address) as *const [usize; 2];
            // SAFETY: the segment is loaded, and has this size.
            let entries = unsafe { slice::from_raw_parts(start, segment.size / 16) };
            entries.iter().copied().take_while(|[tag, _]| *tag != 0)
        })
    }

    fn value(&self, wanted: usize) -> Option<usize> {
        self.dynamic()
            .find(|[tag, _]| *tag == wanted)
            .map(|[_, value]| value)
    }

    /// glibc adds the base to these entries in place, and musl does not.
    fn address(&self, tag: usize) -> Option<usize> {
        self.value(tag).map(|value| {
            if value < self.base {
                self.base + value
            } else {
                value
            }
        })
    }

    fn relocations(&self, table: usize, size: usize) -> &[Relocation] {
        let Some((start, size)) = self
            .address(table)
            .zip(self.value(size))
            .filter(|(start, _)| *start != 0)
        else {
            return &[];
        };
        // SAFETY: the dynamic section says so.
        unsafe { slice::from_raw_parts(start as *const Relocation, size / size_of::<Relocation>()) }
    }

    fn slot(&self, relocation: &Relocation) -> &AtomicUsize {
        // SAFETY: a GOT slot is an aligned word of this object.
        unsafe { AtomicUsize::from_ptr((self.base + relocation.offset) as *mut usize) }
    }

    /// Another thread's `dlopen` lists an object before it has relocated it. The PLT's slots come last, and
    /// hold offsets until then.
    fn is_relocated(&self) -> bool {
        let loaded = self
            .segments()
            .iter()
            .filter(|segment| segment.kind == PT_LOAD);
        let size = loaded
            .map(|segment| segment.address + segment.size)
            .max()
            .unwrap_or(0);
        let last = self.relocations(DT_JMPREL, DT_PLTRELSZ).last();
        self.base == 0
            || last.is_none_or(|last| !(1..size).contains(&self.slot(last).load(Ordering::Acquire)))
    }

    /// Each replacement must be a function of the same type as its symbol. With `is_guessing`, an object that
    /// imports `ioctl` and `fstat` is taken to have libibverbs built in.
    fn patch(&self, replacement: Replacement, is_guessing: bool) -> Option<Importer> {
        // A vDSO has no slots to write, and gVisor's is linked at an address that `address` would misread.
        const PF_W: u32 = 2;
        let is_data = |segment: &Segment| segment.kind == PT_LOAD && segment.flags & PF_W != 0;
        if !self.segments().iter().any(is_data) {
            return None;
        }
        let (strings, symbols) = self.address(DT_STRTAB).zip(self.address(DT_SYMTAB))?;
        let string = |offset: usize| {
            // SAFETY: offsets come from this object's own tables.
            unsafe { CStr::from_ptr((strings + offset) as *const c_char) }.to_bytes()
        };
        let imports = || {
            let tables = [
                self.relocations(DT_JMPREL, DT_PLTRELSZ),
                self.relocations(DT_RELA, DT_RELASZ),
            ];
            let slots = tables
                .into_iter()
                .flatten()
                .filter(|entry| abi::arch::GOT_RELOCATIONS.contains(&entry.kind));
            slots.filter_map(|relocation| {
                // SAFETY: the index comes from this object's own tables.
                let symbol =
                    unsafe { &*(symbols as *const Symbol).add(relocation.symbol as usize) };
                (symbol.section == 0).then(|| (string(symbol.name as usize), relocation))
            })
        };
        let links_it =
            |[tag, name]: [usize; 2]| tag == DT_NEEDED && string(name).starts_with(b"libibverbs");
        let has_it_built_in = || {
            imports().any(|(name, _)| name == b"ioctl")
                && imports().any(|(name, _)| stat::export(name).is_some())
        };
        let importer = match self.value(DT_SONAME).map_or(&b""[..], string) {
            name if name.starts_with(b"libibverbs") || name.starts_with(b"librdmacm") => {
                Importer::RdmaCore
            }
            name if name.starts_with(b"libucs.") => Importer::Ucs,
            name if name.starts_with(b"libnl-3") || name.starts_with(b"libmnl") => {
                Importer::Netlink
            }
            _ if self.dynamic().any(links_it) || (is_guessing && has_it_built_in()) => {
                Importer::Verbs
            }
            _ => return None,
        };
        if self.is_relocated() {
            for (name, relocation) in imports() {
                replacement(importer, name)
                    .inspect(|hook| self.store(self.slot(relocation), *hook));
            }
        }
        Some(importer)
    }

    fn store(&self, slot: &AtomicUsize, hook: usize) {
        static LOCK: sys::Lock = sys::Lock::new();
        if slot.load(Ordering::Relaxed) == hook {
            return;
        }
        let page_size = getauxval(AT_PAGESZ) as usize;
        let page_of = |address: usize| address & !page_size.wrapping_sub(1);
        let page = page_of(slot.as_ptr() as usize);
        let is_read_only = self
            .segments()
            .iter()
            .filter(|segment| segment.kind == PT_GNU_RELRO)
            .any(|segment| {
                let start = self.base + segment.address;
                (page_of(start)..page_of(start + segment.size)).contains(&page)
            });
        // SAFETY: the page holds only data, and ends with the protection that the loader gave it.
        let protect =
            |protection| unsafe { sys::call(number::MPROTECT, [page, page_size, protection]) };
        LOCK.hold(|| {
            if !is_read_only {
                slot.store(hook, Ordering::Release);
            } else if protect(sys::PROT_READ | sys::PROT_WRITE).is_ok() {
                slot.store(hook, Ordering::Release);
                let _ = protect(sys::PROT_READ);
            }
        });
    }
}
