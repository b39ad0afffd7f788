//! Lays out an ELF object in memory as a loader would, for tests of GOT patching.
//!
//! The object has three pages: its tables, a read-only (RELRO) page of GOT slots, and a writable page of GOT slots.

use super::*;
use crate::sys;

/// The relocation of a slot that holds a symbol's address.
pub const GLOB_DAT: u32 = GOT_RELOCATIONS[0];
/// The relocation of a slot through which the PLT calls.
pub const JUMP_SLOT: u32 = GOT_RELOCATIONS[1];
/// What every slot holds before it is patched.
pub const ORIGINAL: usize = 0x7777_0000_0000;

/// One relocation of a fake object, with its symbol.
#[derive(Clone, Copy)]
pub struct FakeSlot {
    pub symbol: &'static str,
    pub relocation: u32,
    /// Whether the slot is in the read-only page.
    pub is_relro: bool,
    /// Whether the object defines the symbol itself.
    pub is_defined: bool,
}

/// Returns a writable `JUMP_SLOT` for an imported symbol.
pub fn import(symbol: &'static str) -> FakeSlot {
    FakeSlot {
        symbol,
        relocation: JUMP_SLOT,
        is_relro: false,
        is_defined: false,
    }
}

/// An object in memory of its own, which is never freed.
pub struct FakeObject {
    pub object: LoadedObject,
    /// The address of each slot, in the order in which they were given.
    slots: Vec<usize>,
}

impl FakeObject {
    /// Lays out an object as glibc does, with absolute addresses in its dynamic section.
    pub fn new(soname: &str, needed: &[&str], slots: &[FakeSlot]) -> FakeObject {
        FakeObject::lay_out(soname, needed, slots, true)
    }

    /// Lays out an object. With `is_absolute` false its dynamic section keeps offsets, as under musl.
    pub fn lay_out(
        soname: &str,
        needed: &[&str],
        slots: &[FakeSlot],
        is_absolute: bool,
    ) -> FakeObject {
        let page = page_size();
        let base = sys::map_zeros(3 * page).unwrap();
        let mut strings = vec![0];
        let mut intern = |name: &str| {
            let offset = strings.len();
            strings.extend(name.bytes().chain([0]));
            offset
        };
        let mut dynamic: Vec<_> = needed
            .iter()
            .map(|name| (DT_NEEDED, intern(name)))
            .collect();
        dynamic.extend((!soname.is_empty()).then(|| (DT_SONAME, intern(soname))));

        let (mut symbols, mut plt, mut others, mut addresses) = (vec![], vec![], vec![], vec![]);
        for (index, slot) in slots.iter().enumerate() {
            let r_offset = if slot.is_relro { page } else { 2 * page } + index * size_of::<usize>();
            let r_info = (index as u64) << 32 | u64::from(slot.relocation);
            let table = if slot.relocation == JUMP_SLOT {
                &mut plt
            } else {
                &mut others
            };
            table.push(Elf_Rela {
                r_offset,
                r_info,
                r_addend: 0,
            });
            symbols.push(Elf_Sym {
                st_name: intern(slot.symbol).try_into().unwrap(),
                st_info: 0,
                st_other: 0,
                st_shndx: slot.is_defined.into(),
                st_value: 0,
                st_size: 0,
            });
            addresses.push(base + r_offset);
            // SAFETY: the slot is in the new mapping.
            unsafe { ((base + r_offset) as *mut usize).write(ORIGINAL) };
        }

        let mut tables = TablePage { base, used: 8 };
        let bias = if is_absolute { base } else { 0 };
        dynamic.extend([
            (DT_STRTAB, bias + tables.append(&strings)),
            (DT_SYMTAB, bias + tables.append(&symbols)),
            (DT_JMPREL, bias + tables.append(&plt)),
            (DT_PLTRELSZ, size_of_val(&plt[..])),
            (DT_RELA, bias + tables.append(&others)),
            (DT_RELASZ, size_of_val(&others[..])),
            (DT_NULL, 0),
        ]);
        let dynamic: Vec<_> = dynamic
            .into_iter()
            .map(|(tag, value)| [tag as usize, value])
            .collect();
        let segment = |p_type, p_flags, p_vaddr, p_memsz| Elf_Phdr {
            p_type,
            p_flags,
            p_vaddr,
            p_memsz,
            p_offset: 0,
            p_paddr: 0,
            p_filesz: 0,
            p_align: 0,
        };
        let segments = [
            segment(PT_LOAD, PF_W, 0, 3 * page),
            segment(
                PT_DYNAMIC,
                0,
                tables.append(&dynamic),
                size_of_val(&dynamic[..]),
            ),
            // The segment reaches into the last page, which a loader leaves writable.
            segment(PT_GNU_RELRO, 0, page, page + 64),
        ];
        let segments = (base + tables.append(&segments)) as *const Elf_Phdr;
        // SAFETY: the page is in the new mapping.
        unsafe { syscall!(__NR_mprotect, base + page, page, PROT_READ) }.unwrap();
        let object = LoadedObject {
            base,
            _name: c"".as_ptr(),
            segments,
            segment_count: 3,
            loads: 1,
            unloads: 0,
        };
        FakeObject {
            object,
            slots: addresses,
        }
    }

    /// Returns what each slot holds now.
    pub fn targets(&self) -> Vec<usize> {
        // SAFETY: each slot is in the object's mapping.
        self.slots
            .iter()
            .map(|slot| unsafe { (*slot as *const usize).read_volatile() })
            .collect()
    }

    /// Overwrites a slot of the writable page.
    pub fn set_target(&self, index: usize, target: usize) {
        // SAFETY: the slot is in the object's mapping.
        unsafe { (self.slots[index] as *mut usize).write_volatile(target) }
    }

    /// Returns the permissions of a slot's page as `/proc/self/maps` shows them, such as `r--p`.
    pub fn permissions(&self, index: usize) -> String {
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        let found = maps.lines().find_map(|line| {
            let fields: Vec<_> = line.splitn(3, ['-', ' ']).collect();
            let [start, end] = [0, 1].map(|at| usize::from_str_radix(fields[at], 16).unwrap());
            (start..end)
                .contains(&self.slots[index])
                .then(|| fields[2][..4].to_owned())
        });
        found.unwrap()
    }
}

/// The first page of a fake object, which is filled from its start.
struct TablePage {
    base: usize,
    used: usize,
}

impl TablePage {
    /// Copies a table into the page, and returns its offset.
    fn append<T>(&mut self, table: &[T]) -> usize {
        let offset = self.used;
        self.used += size_of_val(table).next_multiple_of(8);
        assert!(self.used <= page_size());
        // SAFETY: the table fits in the page, at an aligned offset.
        unsafe { ((self.base + offset) as *mut T).copy_from(table.as_ptr(), table.len()) };
        offset
    }
}
