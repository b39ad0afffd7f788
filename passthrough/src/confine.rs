//! The seccomp filter for a sandbox that `rdmaproxy exec` makes, where no container runtime installs one.

use std::io;

use abi::arch::compat;
use libc::{BPF_AND, BPF_JEQ};
use linux_raw_sys::general::{
    __NR_io_uring_setup, __NR_pidfd_getfd, __NR_remap_file_pages, __NR_socket,
};
use linux_raw_sys::net::{AF_NETLINK, SYS_SOCKET};

use crate::bpf::{ALLOW, ARCHITECTURE, DENY, Instruction, NUMBER, argument, compute, load, when};
use crate::sys::calls::install_filter;

/// `__X32_SYSCALL_BIT`, which x86-64's x32 ABI adds to the number of each system call.
const X32_SYSCALL_BIT: u32 = 1 << 30;

/// Installs a seccomp filter on this thread and all its descendants.
///
/// The filter denies `pidfd_getfd`, which could take the real device's open file from a delegate (our task in the
/// application's address space), and `remap_file_pages`, which could map other offsets of that file. With
/// `hides_netlink` it also denies each way to open an RDMA netlink socket.
pub fn confine(hides_netlink: bool) -> io::Result<()> {
    let native = rules(__NR_remap_file_pages, __NR_socket, None, hides_netlink);
    let compat = rules(
        compat::REMAP_FILE_PAGES,
        compat::SOCKET,
        compat::SOCKETCALL,
        hides_netlink,
    );
    let filter = [
        vec![load(ARCHITECTURE)],
        when(BPF_JEQ, abi::arch::AUDIT_ARCH, &native),
        compat,
    ];
    install_filter(&filter.concat())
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
