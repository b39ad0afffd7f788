//! The seccomp filter for a sandbox that `rdmaproxy exec` makes, where no container runtime installs one.

use std::io;

use abi::arch::compat;
use abi::cast::low_u32;
use common::low_addresses::{self, Bits, Call};
use libc::{BPF_AND, BPF_JEQ};
use linux_raw_sys::general::{
    __NR_brk, __NR_io_uring_setup, __NR_mmap, __NR_mremap, __NR_munmap, __NR_pidfd_getfd,
    __NR_remap_file_pages, __NR_shmat, __NR_socket,
};
use linux_raw_sys::net::{AF_NETLINK, SYS_SOCKET};

use crate::bpf::{
    ALLOW, ARCHITECTURE, DENY, Instruction, NUMBER, argument, compute, fail, load, when,
};
use crate::sys::calls::install_filter;

/// `__X32_SYSCALL_BIT`, which x86-64's x32 ABI adds to the number of each system call.
const X32_SYSCALL_BIT: u32 = 1 << 30;

/// Installs a seccomp filter on this thread and all its descendants.
///
/// The filter denies `pidfd_getfd`, which could take the real device's open file from a delegate (our task in the
/// application's address space), and `remap_file_pages`, which could map other offsets of that file. With
/// `hides_netlink` it also denies each way to open an RDMA netlink socket, and with `guards_low_addresses` each way to
/// change a mapping at a [low address](common::low_addresses).
pub fn confine(hides_netlink: bool, guards_low_addresses: bool) -> io::Result<()> {
    if guards_low_addresses {
        install_filter(&by_architecture(&native_guard(), compat_guard()))?;
    }
    let native = rules(__NR_remap_file_pages, __NR_socket, None, hides_netlink);
    let compat = rules(
        compat::REMAP_FILE_PAGES,
        compat::SOCKET,
        compat::SOCKETCALL,
        hides_netlink,
    );
    install_filter(&by_architecture(&native, compat))
}

/// Joins the rules for the native ABI and those for the 32-bit one into a filter.
fn by_architecture(native: &[Instruction], compat: Vec<Instruction>) -> Vec<Instruction> {
    let native = when(BPF_JEQ, abi::arch::AUDIT_ARCH, native);
    [vec![load(ARCHITECTURE)], native, compat].concat()
}

/// Builds the rules that guard the low addresses from native calls. x32 has the same calls, with the same arguments.
fn native_guard() -> Vec<Instruction> {
    let mut filter = vec![load(NUMBER), compute(BPF_AND, !X32_SYSCALL_BIT)];
    for (call, number) in [
        (Call::Mmap, __NR_mmap),
        (Call::Munmap, __NR_munmap),
        (Call::Mremap, __NR_mremap),
        (Call::Shmat, __NR_shmat),
        (Call::Brk, __NR_brk),
    ] {
        filter.extend(deny_hazards(call, number, u64::MAX));
    }
    filter.push(ALLOW);
    filter
}

/// Builds the rules that guard the low addresses from 32-bit calls, and leave 32-bit programs working.
fn compat_guard() -> Vec<Instruction> {
    const IS_X86: bool = cfg!(target_arch = "x86_64");
    const USELIB: u32 = 86;
    const OLD_MMAP: u32 = 90;
    const IPC: u32 = 117;
    const IPC_SHMAT: u32 = 21;
    let mut filter = vec![load(NUMBER)];
    for (call, number) in [
        // This one is `mmap2`.
        (Call::Mmap, 192),
        (Call::Munmap, 91),
        (Call::Mremap, 163),
        (Call::Shmat, if IS_X86 { 397 } else { 305 }),
        (Call::Brk, 45),
    ] {
        filter.extend(deny_hazards(call, number, u32::MAX.into()));
    }
    // `uselib` takes its addresses from a file, and the old `mmap` from memory.
    filter.extend(when(BPF_JEQ, USELIB, &[DENY]));
    if IS_X86 {
        filter.extend(when(BPF_JEQ, OLD_MMAP, &[DENY]));
        // The arguments are those of `ipc(call, id, flags, result, address)`. The call's upper half is a version.
        let shmat = Bits {
            index: 0,
            mask: 0xffff,
            value: IPC_SHMAT.into(),
        };
        let remaps = deny_if(
            &[shmat, low_addresses::SHM_REMAP],
            libc::EPERM,
            u32::MAX.into(),
        );
        filter.extend(when(BPF_JEQ, IPC, &remaps));
    }
    filter.push(ALLOW);
    filter
}

/// Builds the rules that end the filter if the accumulator is `number`, and deny the hazards of `call`. The kernel
/// takes only the bits in `width` of each argument.
fn deny_hazards(call: Call, number: u32, width: u64) -> Vec<Instruction> {
    let hazards = call.hazards();
    let denials = hazards
        .iter()
        .flat_map(|it| deny_if(it, call.errno(), width));
    when(BPF_JEQ, number, &denials.chain([ALLOW]).collect::<Vec<_>>())
}

/// Builds the rules that fail a call with `errno` if the bits in `width` of its arguments pass all `tests`.
fn deny_if(tests: &[Bits], errno: i32, width: u64) -> Vec<Instruction> {
    let halves = tests.iter().flat_map(|test| [(test, 0), (test, 1)]);
    halves.fold(vec![fail(errno)], |then, (test, half)| {
        let [mask, value] = [test.mask & width, test.value].map(|it| low_u32(it >> (32 * half)));
        if (mask, value) == (0, 0) {
            return then;
        }
        let word = load(argument(test.index) + half * size_of::<u32>());
        [
            vec![word, compute(BPF_AND, mask)],
            when(BPF_JEQ, value, &then),
        ]
        .concat()
    })
}

/// Builds the rules for one ABI from its system call numbers. `pidfd_getfd` and `io_uring_setup` have the
/// same number in every ABI.
fn rules(
    remap_file_pages: u32,
    socket: u32,
    socketcall: Option<u32>,
    hides_netlink: bool,
) -> Vec<Instruction> {
    let deny = |value: u32| when(BPF_JEQ, value, &[DENY]);
    let mut filter = vec![load(NUMBER), compute(BPF_AND, !X32_SYSCALL_BIT)];
    filter.extend(deny(__NR_pidfd_getfd));
    filter.extend(deny(remap_file_pages));
    if hides_netlink {
        // io_uring opens sockets without a system call that a filter could see.
        filter.extend(deny(__NR_io_uring_setup));
        let rdma = libc::NETLINK_RDMA.cast_unsigned();
        // The arguments are those of `socket(family, type, protocol)`.
        let by_protocol = [vec![load(argument(2))], deny(rdma)].concat();
        let by_family = [
            vec![load(argument(0))],
            when(BPF_JEQ, AF_NETLINK, &by_protocol),
            vec![ALLOW],
        ];
        filter.extend(when(BPF_JEQ, socket, &by_family.concat()));
        if let Some(socketcall) = socketcall {
            // `socketcall` passes the family in memory, which a filter cannot read, so it may open no socket.
            let any_socket = [vec![load(argument(0))], deny(SYS_SOCKET), vec![ALLOW]];
            filter.extend(when(BPF_JEQ, socketcall, &any_socket.concat()));
        }
    }
    filter.push(ALLOW);
    filter
}
