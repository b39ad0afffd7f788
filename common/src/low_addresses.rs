//! The lowest 2 MiB of an address space, and the system calls that could unmap or replace memory there.
//!
//! A kernel without `mseal` cannot keep a mapping in place. There, the windows (the memory from which the kernel reads
//! a sandbox's checked calls) lie at these addresses, and the sandbox's seccomp filter denies those calls'
//! [hazards](Call::hazards). A range grows upwards, so it overlaps the windows only if it starts low, and a filter
//! need not add up any arguments.

/// The first address that is not low. Programs for x86-64 are linked at it, or above.
pub const END: u64 = 1 << END_BIT;
/// The number of the bit that is set in [`END`].
pub const END_BIT: u32 = 21;
/// The number of the lowest bit of a pointer's tag, which `munmap` and `mremap` ignore in the address to unmap.
pub const TAG_BIT: u32 = 56;
/// The highest bit of an argument.
pub const TOP: u64 = 1 << 63;

/// A test of one argument of a system call: whether the bits in `mask` equal `value`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bits {
    /// The argument's position, from 0.
    pub index: usize,
    /// The bits that are compared.
    pub mask: u64,
    /// What those bits must be.
    pub value: u64,
}

impl Bits {
    /// Tests that all of `mask` is set.
    pub const fn set(index: usize, mask: u64) -> Bits {
        let value = mask;
        Bits { index, mask, value }
    }

    /// Tests that none of `mask` is set.
    pub const fn clear(index: usize, mask: u64) -> Bits {
        let value = 0;
        Bits { index, mask, value }
    }

    /// Tests that `bit` is the highest bit that is set.
    pub const fn highest(index: usize, bit: u32) -> Bits {
        let (mask, value) = (u64::MAX << bit, 1 << bit);
        Bits { index, mask, value }
    }
}

/// A system call that is denied for some arguments. `remap_file_pages` is missing because it is denied on every kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Call {
    /// `mmap(address, length, protection, flags, ...)`
    Mmap,
    /// `munmap(address, length)`
    Munmap,
    /// `mremap(address, length, new_length, flags, new_address)`
    Mremap,
    /// `shmat(id, address, flags)`
    Shmat,
    /// `brk(address)`
    Brk,
}

impl Call {
    /// Every variant.
    pub const ALL: [Call; 5] = [
        Call::Mmap,
        Call::Munmap,
        Call::Mremap,
        Call::Shmat,
        Call::Brk,
    ];

    /// The call's name in a seccomp profile.
    pub const fn name(self) -> &'static str {
        match self {
            Call::Mmap => "mmap",
            Call::Munmap => "munmap",
            Call::Mremap => "mremap",
            Call::Shmat => "shmat",
            Call::Brk => "brk",
        }
    }

    /// The errno of a denied call. `brk` has no errors, and libc would take one for a high break. With 0 it sees that
    /// the heap did not grow, and `malloc` turns to `mmap`.
    pub const fn errno(self) -> i32 {
        match self {
            Call::Brk => 0,
            _ => libc::EPERM,
        }
    }

    /// The uses of the call that must be denied. Each is a list of tests that its arguments all pass.
    pub fn hazards(self) -> Vec<Vec<Bits>> {
        let is_low = |index| Bits::clear(index, !(END - 1));
        let is_low_under_any_tag = Bits::clear(0, (1 << TAG_BIT) - END);
        match self {
            Call::Mmap => vec![vec![is_low(0), MAP_FIXED]],
            Call::Munmap => vec![vec![is_low_under_any_tag]],
            Call::Mremap => vec![
                vec![is_low_under_any_tag],
                vec![MREMAP_FIXED, is_low(4)],
                // To shrink, the kernel unmaps from `address + new_length`, and lets that sum wrap around.
                vec![Bits::set(0, TOP)],
                vec![Bits::set(2, TOP)],
            ],
            Call::Shmat => vec![vec![is_low(1), SHM_REMAP]],
            // A program can set its heap's bounds with `prctl`, and then shrink it. `brk(0)` only asks for the break,
            // as long as `vm.mmap_min_addr` keeps a heap from starting at 0.
            Call::Brk => (0..END_BIT)
                .map(|bit| vec![Bits::highest(0, bit)])
                .collect(),
        }
    }
}

/// The test for the flag with which `mmap` replaces memory.
pub const MAP_FIXED: Bits = Bits::set(3, libc::MAP_FIXED as u64);
/// The test for the flag with which `mremap` replaces memory.
pub const MREMAP_FIXED: Bits = Bits::set(3, libc::MREMAP_FIXED as u64);
/// The test for the flag with which `shmat` replaces memory.
pub const SHM_REMAP: Bits = Bits::set(2, libc::SHM_REMAP as u64);
