//! The seccomp filter of a sandbox that no container runtime makes.

use std::io;

use abi::arch::compat;
use libc::{BPF_AND, BPF_JEQ};

use crate::bpf::{ALLOW, ARCHITECTURE, ARGUMENTS, DENY, NUMBER, Step, compute, load, when};
use crate::sys::calls::install_filter;

/// Denies this thread, and all that descends from it, `pidfd_getfd` and `remap_file_pages`; and with
/// `hides_netlink` each way to open RDMA netlink.
pub fn confine(hides_netlink: bool) -> io::Result<()> {
    let native = rules(
        libc::SYS_remap_file_pages as u32,
        libc::SYS_socket as u32,
        None,
        hides_netlink,
    );
    let compat = rules(
        compat::REMAP_FILE_PAGES,
        compat::SOCKET,
        compat::SOCKETCALL,
        hides_netlink,
    );
    install_filter(
        &mut [
            vec![load(ARCHITECTURE)],
            when(BPF_JEQ, abi::arch::AUDIT_ARCH, &native),
            compat,
        ]
        .concat(),
    )
}

/// For one ABI. The calls that are not given have one number in all.
fn rules(
    remap_file_pages: u32,
    socket: u32,
    socketcall: Option<u32>,
    hides_netlink: bool,
) -> Vec<Step> {
    const X32_BIT: u32 = 1 << 30;
    const SOCKETCALL_SOCKET: u32 = 1;
    let deny = |value: u32| when(BPF_JEQ, value, &[DENY]);
    let mut steps = vec![load(NUMBER), compute(BPF_AND, !X32_BIT)];
    steps.extend(
        [libc::SYS_pidfd_getfd as u32, remap_file_pages]
            .into_iter()
            .flat_map(deny),
    );
    if hides_netlink {
        let by_protocol = [vec![load(ARGUMENTS[2])], deny(libc::NETLINK_RDMA as u32)].concat();
        let by_family = [
            vec![load(ARGUMENTS[0])],
            when(BPF_JEQ, libc::AF_NETLINK as u32, &by_protocol),
            vec![ALLOW],
        ];
        // The family is in memory there.
        let any_socket = [
            vec![load(ARGUMENTS[0])],
            deny(SOCKETCALL_SOCKET),
            vec![ALLOW],
        ]
        .concat();
        steps.extend(deny(libc::SYS_io_uring_setup as u32));
        steps.extend(when(BPF_JEQ, socket, &by_family.concat()));
        steps.extend(
            socketcall
                .into_iter()
                .flat_map(|call| when(BPF_JEQ, call, &any_socket)),
        );
    }
    steps.push(ALLOW);
    steps
}
