//! The seccomp filter of the parser, the unprivileged process that serves a sandbox: an allow-list of the system calls
//! that it may make.
//!
//! Code that runs after [`restrict`] must keep to this list. It has no way to start a program or a process, to signal or
//! trace another, to make a socket, or to change a file's name or attributes.

use std::collections::BTreeMap;

use abi::verbs::RDMA_VERBS_IOCTL;
use linux_raw_sys::ioctl::{FIONBIO, UFFDIO_API, UFFDIO_CONTINUE, UFFDIO_REGISTER};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

/// The system calls that are allowed with any arguments.
#[rustfmt::skip]
const UNCONDITIONAL: &[i64] = {
    use libc::*;
    &[
        // Files: the nodes, sysfs, the procfs and memfds.
        SYS_read, SYS_readv, SYS_pread64, SYS_write, SYS_writev, SYS_pwrite64, SYS_openat, SYS_openat2, SYS_close,
        SYS_lseek, SYS_dup3, SYS_fstat, SYS_newfstatat, SYS_statx, SYS_fstatfs, SYS_getdents64, SYS_readlinkat,
        SYS_faccessat, SYS_faccessat2, SYS_ftruncate, SYS_memfd_create,
        // Waiting.
        SYS_futex, SYS_ppoll, SYS_epoll_create1, SYS_epoll_ctl, SYS_epoll_pwait, SYS_eventfd2, SYS_pidfd_open,
        SYS_nanosleep, SYS_clock_nanosleep, SYS_clock_gettime, SYS_restart_syscall,
        // Sockets that it was given.
        SYS_bind, SYS_accept4, SYS_shutdown, SYS_getsockopt, SYS_setsockopt, SYS_sendto, SYS_sendmsg, SYS_recvfrom,
        SYS_recvmsg,
        // Scheduling, and what a caller may do.
        SYS_sched_getaffinity, SYS_sched_yield, SYS_getcpu, SYS_capget,
        // libc and the standard library. The kernel lets `tgkill` reach only this user's tasks, which are the parser's.
        SYS_brk, SYS_munmap, SYS_mremap, SYS_madvise, SYS_getrandom, SYS_set_robust_list, SYS_rseq,
        SYS_rt_sigaction, SYS_rt_sigprocmask, SYS_rt_sigreturn, SYS_sigaltstack, SYS_tgkill, SYS_tkill,
        SYS_getpid, SYS_gettid, SYS_geteuid, SYS_exit, SYS_exit_group,
    ]
};

/// Older forms of the calls in [`UNCONDITIONAL`], which libc uses on x86-64 and newer architectures lack.
#[cfg(target_arch = "x86_64")]
#[rustfmt::skip]
const X86_ONLY: &[i64] = {
    use libc::*;
    &[SYS_open, SYS_dup2, SYS_poll, SYS_epoll_wait]
};
#[cfg(not(target_arch = "x86_64"))]
const X86_ONLY: &[i64] = &[];

/// Installs the filter on this thread, and so on those that it starts.
///
/// A call that is not listed fails with `ENOSYS`, on which libc falls back to an older call. So `clone3`, whose flags
/// a filter cannot see, becomes `clone`.
pub fn restrict() -> anyhow::Result<()> {
    let filter = SeccompFilter::new(
        rules()?,
        SeccompAction::Errno(libc::ENOSYS as u32),
        SeccompAction::Allow,
        std::env::consts::ARCH.try_into()?,
    )?;
    Ok(seccompiler::apply_filter(&BpfProgram::try_from(filter)?)?)
}

/// The allowed calls by number. A call's arguments must match one of its rules, if it has any.
fn rules() -> anyhow::Result<BTreeMap<i64, Vec<SeccompRule>>> {
    use SeccompCmpOp::{Eq, MaskedEq};
    const THREAD: u64 = libc::CLONE_THREAD as u64;
    const NAMESPACES: u64 = (libc::CLONE_NEWNS
        | libc::CLONE_NEWNET
        | libc::CLONE_NEWUTS
        | libc::CLONE_NEWIPC
        | libc::CLONE_NEWCGROUP) as u64;

    // `index` counts a call's arguments from 0: the protection of `mmap` is 2, and the request of `ioctl` is 1.
    let argument = |index, comparison, value| {
        SeccompCondition::new(index, SeccompCmpArgLen::Dword, comparison, value)
    };
    let only =
        |index, comparison, value| SeccompRule::new(vec![argument(index, comparison, value)?]);
    let among = |index, values: &[u32]| -> Result<Vec<_>, _> {
        values
            .iter()
            .map(|value| only(index, Eq, (*value).into()))
            .collect()
    };
    let not_executable = only(2, MaskedEq(libc::PROT_EXEC as u64), 0)?;
    let ioctls = [
        RDMA_VERBS_IOCTL,
        FIONBIO,
        UFFDIO_API,
        UFFDIO_REGISTER,
        UFFDIO_CONTINUE,
    ];
    let file_controls = [
        libc::F_DUPFD_CLOEXEC,
        libc::F_GETFD,
        libc::F_GETFL,
        libc::F_SETFL,
        libc::F_ADD_SEALS,
        libc::F_OFD_GETLK,
        libc::F_OFD_SETLK,
    ];

    let conditional = [
        // `clone` may make a thread, but no process and no namespace.
        (
            libc::SYS_clone,
            vec![only(0, MaskedEq(THREAD | NAMESPACES), THREAD)?],
        ),
        (libc::SYS_mmap, vec![not_executable.clone()]),
        (libc::SYS_mprotect, vec![not_executable]),
        (libc::SYS_ioctl, among(1, &ioctls)?),
        (
            libc::SYS_fcntl,
            among(1, &file_controls.map(i32::cast_unsigned))?,
        ),
        (
            libc::SYS_prctl,
            among(0, &[libc::PR_SET_NAME.cast_unsigned()])?,
        ),
    ];
    let calls = UNCONDITIONAL.iter().chain(X86_ONLY);
    let unconditional = calls.map(|call| (*call, Vec::new()));
    Ok(unconditional.chain(conditional).collect())
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use nix::errno::Errno;
    use nix::sched::{CloneFlags, unshare};
    use nix::unistd::{Pid, execv};
    use rustix::net::{AddressFamily, SocketType, socket};

    #[test]
    fn a_filtered_thread_can_start_threads_but_not_programs() {
        let filtered = || {
            super::restrict().unwrap();
            assert_eq!(std::thread::spawn(|| 7).join().unwrap(), 7);
            assert!(std::fs::read("/proc/self/status").is_ok());

            let spawned = Command::new("/bin/true").status();
            assert_eq!(spawned.unwrap_err().raw_os_error(), Some(libc::ENOSYS));
            assert_eq!(execv(c"/nonexistent", &[c""]), Err(Errno::ENOSYS));
            assert_eq!(
                nix::sys::ptrace::cont(Pid::this(), None),
                Err(Errno::ENOSYS)
            );
            assert_eq!(unshare(CloneFlags::empty()), Err(Errno::ENOSYS));
            for family in [
                AddressFamily::INET,
                AddressFamily::UNIX,
                AddressFamily::NETLINK,
            ] {
                let made = socket(family, SocketType::DGRAM, None);
                assert_eq!(made.unwrap_err(), rustix::io::Errno::NOSYS);
            }
            assert_eq!(
                nix::sys::signal::kill(Pid::this(), None),
                Err(Errno::ENOSYS)
            );
        };
        std::thread::spawn(filtered).join().unwrap();
    }
}
