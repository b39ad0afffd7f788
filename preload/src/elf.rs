//! Reads the dynamic sections of the ELF objects that are loaded in this process, and writes their GOT slots.
//!
//! A slot of the global offset table (GOT) is the word through which an object calls a function that it imports. The
//! loader fills it as a relocation says.

use core::ffi::{CStr, c_char, c_int, c_void};
use core::slice;
use core::sync::atomic::{AtomicUsize, Ordering};

use abi::arch::GOT_RELOCATIONS;
use abi::cast::to_usize;
use linux_raw_sys::auxvec::AT_PAGESZ;
use linux_raw_sys::elf::{
    Elf_Dyn, Elf_Phdr, Elf_Rela, Elf_Sym, PF_W, PT_DYNAMIC, PT_GNU_RELRO, PT_LOAD, SHN_UNDEF,
};
use linux_raw_sys::elf_uapi::{
    DT_GNU_HASH, DT_JMPREL, DT_NEEDED, DT_NULL, DT_PLTRELSZ, DT_RELA, DT_RELASZ, DT_SONAME,
    DT_STRTAB, DT_SYMTAB, DT_VERSYM,
};
use linux_raw_sys::general::{__NR_mprotect, PROT_READ, PROT_WRITE};

use crate::libc;
use crate::lock::Lock;
use crate::sys::syscall;

#[cfg(test)]
pub mod fake;
pub mod patches;

/// One loaded object: the start of libc's `struct dl_phdr_info`. Only the loader makes these, so the addresses in it,
/// and in the tables that it leads to, are valid.
#[repr(C)]
pub struct LoadedObject {
    /// What the loader added to each address that the object was linked at.
    base: usize,
    _name: *const c_char,
    segments: *const Elf_Phdr,
    segment_count: u16,
    /// How many objects the process has loaded so far.
    pub loads: usize,
    /// How many objects the process has unloaded so far.
    pub unloads: usize,
}

/// Is called for each object in turn, and returns whether to go on.
pub type Visitor<'a> = &'a mut dyn FnMut(&LoadedObject) -> bool;

unsafe extern "C" {
    fn dl_iterate_phdr(
        visit: unsafe extern "C" fn(&LoadedObject, usize, *mut c_void) -> c_int,
        data: *mut c_void,
    ) -> c_int;
}

/// Visits the loaded objects, oldest first. glibc holds the loader's lock meanwhile.
pub fn for_each_loaded(mut visit: Visitor<'_>) {
    unsafe extern "C" fn callback(object: &LoadedObject, _: usize, visit: *mut c_void) -> c_int {
        // SAFETY: the pointer is the one that is passed below.
        let visit = unsafe { &mut *visit.cast::<Visitor<'_>>() };
        (!visit(object)).into()
    }

    // SAFETY: `callback` uses the pointer only during this call.
    unsafe { dl_iterate_phdr(callback, (&raw mut visit).cast()) };
}

impl LoadedObject {
    /// Returns the object's names and imports, or `None` if it has no symbol table or no writable segment.
    pub fn symbols(&self) -> Option<Symbols<'_>> {
        // This leaves out the vDSO. gVisor's vDSO is linked at a high address, which [`Self::address`] would take for
        // one that is already relocated.
        self.segments(PT_LOAD)
            .find(|segment| segment.p_flags & PF_W != 0)?;
        Some(Symbols {
            object: self,
            strings: self.address(DT_STRTAB)?,
            table: self.address(DT_SYMTAB)?,
        })
    }

    /// Whether the loader has filled the object's GOT. Another thread's `dlopen` lists an object before that.
    ///
    /// The PLT's slots are relocated last, and until then hold offsets into the object.
    pub fn is_relocated(&self) -> bool {
        let size = self
            .segments(PT_LOAD)
            .map(|segment| segment.p_vaddr + segment.p_memsz)
            .max()
            .unwrap_or(0);
        let last = self.relocations(DT_JMPREL, DT_PLTRELSZ).last();
        self.base == 0
            || last.is_none_or(|last| !(1..size).contains(&self.slot(last).load(Ordering::Acquire)))
    }

    /// Stores `target` in one of the object's GOT slots. A page that the loader made read-only after relocation
    /// (RELRO) is writable for that moment. If it cannot be made so, the slot is left as it is.
    pub fn redirect(&self, slot: &AtomicUsize, target: usize) {
        // Without the lock, one thread could make a page read-only while another is about to write it.
        static LOCK: Lock = Lock::new(());
        if slot.load(Ordering::Relaxed) == target {
            return;
        }
        let page_size = page_size();
        let page_of = |address: usize| address & !page_size.wrapping_sub(1);
        let page = page_of(slot.as_ptr() as usize);
        // The loader rounds both ends of the segment down, so a last, partial page stays writable.
        let is_read_only = self.segments(PT_GNU_RELRO).any(|segment| {
            let start = self.base + segment.p_vaddr;
            (page_of(start)..page_of(start + segment.p_memsz)).contains(&page)
        });
        // SAFETY: the page holds only data, and ends with the protection that the loader gave it.
        let protect =
            |protection: u32| unsafe { syscall!(__NR_mprotect, page, page_size, protection) };
        LOCK.hold(|()| {
            if !is_read_only {
                slot.store(target, Ordering::Release);
            } else if protect(PROT_READ | PROT_WRITE).is_ok() {
                slot.store(target, Ordering::Release);
                let _ = protect(PROT_READ);
            }
        });
    }

    /// Returns the program headers of one `PT_*` type.
    fn segments(&self, kind: u32) -> impl Iterator<Item = &Elf_Phdr> {
        // SAFETY: the table is the loader's own, and lives as long as the object.
        let all = unsafe { slice::from_raw_parts(self.segments, self.segment_count.into()) };
        all.iter().filter(move |segment| segment.p_type == kind)
    }

    /// Returns the values of the dynamic section's entries that have one `DT_*` tag.
    fn values(&self, tag: u32) -> impl Iterator<Item = usize> {
        let section = self.segments(PT_DYNAMIC).next().map_or(&[][..], |segment| {
            let start = (self.base + segment.p_vaddr) as *const Elf_Dyn;
            // SAFETY: the segment is loaded, and has this size.
            unsafe { slice::from_raw_parts(start, segment.p_memsz / size_of::<Elf_Dyn>()) }
        });
        let entries = section
            .iter()
            .take_while(|entry| entry.d_tag != DT_NULL as usize);
        // SAFETY: both fields of the union are plain words.
        entries
            .filter(move |entry| entry.d_tag == tag as usize)
            .map(|entry| unsafe { entry.d_un.d_ptr })
    }

    /// Returns the address in a dynamic entry. glibc adds the base to such entries in place, and musl does not.
    fn address(&self, tag: u32) -> Option<usize> {
        let value = self.values(tag).next()?;
        Some(if value < self.base {
            self.base + value
        } else {
            value
        })
    }

    /// Returns the table of relocations whose address and size have these tags. A missing table is empty.
    fn relocations(&self, table: u32, size: u32) -> &[Elf_Rela] {
        match (self.address(table), self.values(size).next()) {
            // SAFETY: the dynamic section says that the table is there.
            (Some(start @ 1..), Some(size)) => unsafe {
                slice::from_raw_parts(start as *const Elf_Rela, size / size_of::<Elf_Rela>())
            },
            _ => &[],
        }
    }

    /// Returns the word that one of the object's GOT relocations fills.
    fn slot(&self, relocation: &Elf_Rela) -> &AtomicUsize {
        // SAFETY: a GOT slot is an aligned word of this object.
        unsafe { AtomicUsize::from_ptr((self.base + relocation.r_offset) as *mut usize) }
    }
}

/// The dynamic symbols and strings of a loaded object.
pub struct Symbols<'a> {
    object: &'a LoadedObject,
    /// The address of the string table.
    strings: usize,
    /// The address of the symbol table.
    table: usize,
}

impl Symbols<'_> {
    /// Returns the library's own name, such as `libibverbs.so.1`. It is empty for an object that has none.
    pub fn soname(&self) -> &[u8] {
        self.object
            .values(DT_SONAME)
            .next()
            .map_or(b"", |offset| self.string(offset))
    }

    /// Returns the names of the libraries that the object links.
    pub fn needed(&self) -> impl Iterator<Item = &[u8]> {
        self.object
            .values(DT_NEEDED)
            .map(|offset| self.string(offset))
    }

    /// Returns the name and the GOT slot of each symbol that the object uses and does not define. A symbol can have
    /// two slots: one for calls (`JUMP_SLOT`) and one for its address (`GLOB_DAT`).
    pub fn imports(&self) -> impl Iterator<Item = (&[u8], &AtomicUsize)> {
        self.slots(false)
    }

    /// Returns the same for the symbols that the object defines, and still reaches through its GOT.
    pub fn own_slots(&self) -> impl Iterator<Item = (&[u8], &AtomicUsize)> {
        self.slots(true)
    }

    fn slots(&self, are_defined: bool) -> impl Iterator<Item = (&[u8], &AtomicUsize)> {
        let tables = [
            self.object.relocations(DT_JMPREL, DT_PLTRELSZ),
            self.object.relocations(DT_RELA, DT_RELASZ),
        ];
        let relocations = tables
            .into_iter()
            .flatten()
            .filter(|entry| GOT_RELOCATIONS.contains(&entry.type_()));
        relocations.filter_map(move |relocation| {
            // SAFETY: the index, in the high half of `r_info`, comes from the object's own tables.
            let symbol =
                unsafe { &*(self.table as *const Elf_Sym).add(to_usize(relocation.r_info >> 32)) };
            ((symbol.st_shndx != SHN_UNDEF) == are_defined).then(|| {
                (
                    self.string(symbol.st_name as usize),
                    self.object.slot(relocation),
                )
            })
        })
    }

    /// Returns the address of the default version of a function that the object defines, from its GNU hash table.
    pub fn definition(&self, name: &[u8]) -> Option<usize> {
        /// The bit of a symbol's version that marks it as an old one.
        const HIDDEN: u16 = 1 << 15;
        let table = self.object.address(DT_GNU_HASH)? as *const u32;
        let versions = self.object.address(DT_VERSYM)? as *const u16;
        let hash = name.iter().fold(5381u32, |hash, &byte| {
            hash.wrapping_mul(33).wrapping_add(byte.into())
        });
        // SAFETY: each index comes from the object's own tables.
        unsafe {
            // After its header of four words, the table has a Bloom filter, the buckets, and the chains.
            let word = |index: usize| *table.add(index) as usize;
            let (bucket_count, first_symbol, buckets) = (word(0), word(1), 4 + 2 * word(2));
            let mut index = word(buckets + (hash as usize).checked_rem(bucket_count)?);
            loop {
                let is_last =
                    word(buckets + bucket_count + index.checked_sub(first_symbol)?) & 1 != 0;
                let symbol = &*(self.table as *const Elf_Sym).add(index);
                if self.string(symbol.st_name as usize) == name
                    && *versions.add(index) & HIDDEN == 0
                {
                    return Some(self.object.base + symbol.st_value);
                }
                index = (!is_last).then_some(index + 1)?;
            }
        }
    }

    fn string(&self, offset: usize) -> &[u8] {
        // SAFETY: each offset comes from the object's own tables.
        unsafe { CStr::from_ptr((self.strings + offset) as *const c_char) }.to_bytes()
    }
}

fn page_size() -> usize {
    to_usize(libc::getauxval(AT_PAGESZ.into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_test_binary_has_a_slot_with_the_address_of_a_function_that_it_imports() {
        let mut targets = Vec::new();
        for_each_loaded(&mut |program| {
            let symbols = program.symbols().unwrap();
            assert!(program.is_relocated());
            assert!(symbols.needed().any(|name| name.starts_with(b"libc.")));
            let slots = symbols
                .imports()
                .filter(|(name, _)| *name == b"dl_iterate_phdr");
            targets.extend(slots.map(|(_, slot)| slot.load(Ordering::Relaxed)));
            false
        });
        assert!(targets.contains(&(dl_iterate_phdr as *const () as usize)));
    }

    #[test]
    fn a_definition_is_found_where_the_loader_found_it() {
        let mut found = Vec::new();
        for_each_loaded(&mut |object| {
            if let Some(libc) = object
                .symbols()
                .filter(|it| it.soname().starts_with(b"libc."))
            {
                found.extend(
                    [b"dl_iterate_phdr", b"no_such_symbol_"].map(|name| libc.definition(name)),
                );
            }
            true
        });
        assert_eq!(found, [Some(dl_iterate_phdr as *const () as usize), None]);
    }

    #[test]
    fn every_loaded_object_can_be_read_and_libc_is_found_by_name() {
        let mut names = Vec::new();
        for_each_loaded(&mut |object| {
            if let Some(symbols) = object.symbols() {
                assert!(symbols.imports().all(|(name, _)| !name.is_empty()));
                names.push(symbols.soname().to_vec());
            }
            true
        });
        assert!(names.iter().any(|name| name.starts_with(b"libc.")));
        assert!(!names.iter().any(|name| name.starts_with(b"linux-vdso")));
    }
}
