//! Redirects imports of libibverbs, of the objects that link it, and of UCX.
//!
//! Exporting `mmap` instead would not do: UCX overwrites the code of whatever exports it.

use core::ffi::{CStr, c_char, c_int, c_ulong, c_void};
use core::slice;
use core::sync::atomic::{AtomicUsize, Ordering};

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

#[derive(Clone, Copy)]
pub enum Importer {
    /// libibverbs, or an object that links it.
    Verbs,
    /// UCX's library of services.
    Ucs,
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
pub fn patch(mut replacement: Replacement) {
    unsafe extern "C" fn visit(object: &Object, _: usize, replacement: *mut c_void) -> c_int {
        // SAFETY: the loader describes a loaded object, and the pointer is the one passed below.
        unsafe { object.patch(*replacement.cast::<Replacement>()) };
        0
    }

    // SAFETY: `visit` reads the pointer only during this call.
    unsafe { dl_iterate_phdr(visit, (&raw mut replacement).cast()) };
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

    /// # Safety
    /// Each replacement must be a function of the same type as its symbol.
    unsafe fn patch(&self, replacement: Replacement) {
        // A vDSO has no slots to write, and gVisor's is linked at an address that `address` would misread.
        const PF_W: u32 = 2;
        let is_data = |segment: &Segment| segment.kind == PT_LOAD && segment.flags & PF_W != 0;
        if !self.segments().iter().any(is_data) {
            return;
        }
        let Some((strings, symbols)) = self.address(DT_STRTAB).zip(self.address(DT_SYMTAB)) else {
            return;
        };
        let string = |offset: usize| {
            // SAFETY: offsets come from this object's own tables.
            unsafe { CStr::from_ptr((strings + offset) as *const c_char) }.to_bytes()
        };
        let importer = self.dynamic().find_map(|[tag, name]| match tag {
            DT_NEEDED | DT_SONAME if string(name).starts_with(b"libibverbs") => {
                Some(Importer::Verbs)
            }
            DT_SONAME if string(name).starts_with(b"libucs.") => Some(Importer::Ucs),
            _ => None,
        });
        let Some(importer) = importer.filter(|_| self.is_relocated()) else {
            return;
        };
        let tables = [
            self.relocations(DT_JMPREL, DT_PLTRELSZ),
            self.relocations(DT_RELA, DT_RELASZ),
        ];
        for relocation in tables
            .into_iter()
            .flatten()
            .filter(|entry| arch::GOT_RELOCATIONS.contains(&entry.kind))
        {
            // SAFETY: the index comes from this object's own tables.
            let symbol = unsafe { &*(symbols as *const Symbol).add(relocation.symbol as usize) };
            if let Some(hook) =
                replacement(importer, string(symbol.name as usize)).filter(|_| symbol.section == 0)
            {
                self.store(self.slot(relocation), hook);
            }
        }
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
