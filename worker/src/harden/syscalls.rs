//! The seccomp filter of the worker, the host process that serves a sandbox: an allow-list of the system calls that it
//! may make while it serves.
//!
//! Code that runs after [`restrict`] must keep to this list. The list has no `execve`, `fork`, `ptrace` or `mknod`.
//! Only the threads that trace delegates (the worker's tasks inside applications) are outside this filter: they descend
//! from a thread that starts earlier.

use std::collections::BTreeMap;

use linux_raw_sys::ioctl::{TIOCLINUX, TIOCSTI};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

/// The system calls that are allowed with any arguments.
#[rustfmt::skip]
const UNCONDITIONAL: &[i64] = {
    use libc::*;
    &[
        // Files, which include the nodes, sysfs and /proc.
        SYS_read, SYS_readv, SYS_pread64, SYS_preadv, SYS_write, SYS_writev, SYS_pwrite64, SYS_pwritev,
        SYS_openat, SYS_openat2, SYS_close, SYS_close_range, SYS_lseek, SYS_fcntl, SYS_dup, SYS_dup3,
        SYS_fstat, SYS_newfstatat, SYS_statx, SYS_fstatfs, SYS_statfs, SYS_getdents64, SYS_readlinkat,
        SYS_faccessat, SYS_faccessat2, SYS_unlinkat, SYS_ftruncate, SYS_memfd_create, SYS_pipe2,
        // Waiting.
        SYS_futex, SYS_futex_waitv, SYS_ppoll, SYS_epoll_create1, SYS_epoll_ctl, SYS_epoll_pwait,
        SYS_epoll_pwait2, SYS_eventfd2, SYS_timerfd_create, SYS_timerfd_settime, SYS_nanosleep,
        SYS_clock_nanosleep, SYS_clock_gettime, SYS_gettimeofday, SYS_restart_syscall,
        // Sockets, of the families that `socket` allows.
        SYS_socketpair, SYS_bind, SYS_connect, SYS_accept4, SYS_shutdown, SYS_getsockname, SYS_getsockopt,
        SYS_setsockopt, SYS_sendto, SYS_sendmsg, SYS_recvfrom, SYS_recvmsg,
        // A private mount for each host node, and the sysfs of a caller's network namespace.
        SYS_open_tree, SYS_mount_setattr, SYS_fsopen, SYS_fsconfig, SYS_fsmount, SYS_move_mount, SYS_setns,
        // The sandbox's threads, and the delegates that make calls in their address spaces.
        SYS_process_vm_readv, SYS_process_vm_writev, SYS_kcmp, SYS_pidfd_open, SYS_pidfd_getfd,
        SYS_pidfd_send_signal, SYS_prlimit64, SYS_capget,
        // Scheduling.
        SYS_sched_getaffinity, SYS_sched_setaffinity, SYS_sched_yield, SYS_sched_getattr, SYS_sched_setattr,
        SYS_sched_getparam, SYS_sched_setparam, SYS_sched_getscheduler, SYS_sched_setscheduler,
        SYS_getpriority, SYS_setpriority, SYS_getcpu, SYS_membarrier,
        // libc and the standard library.
        SYS_brk, SYS_munmap, SYS_mremap, SYS_madvise, SYS_getrandom, SYS_set_robust_list, SYS_rseq,
        SYS_rt_sigaction, SYS_rt_sigprocmask, SYS_rt_sigreturn, SYS_sigaltstack, SYS_tgkill, SYS_tkill,
        SYS_getpid, SYS_gettid, SYS_getuid, SYS_geteuid, SYS_getgid, SYS_getegid, SYS_getrusage, SYS_uname,
        SYS_sysinfo, SYS_exit, SYS_exit_group,
    ]
};

/// Older forms of the calls in [`UNCONDITIONAL`], which libc uses on x86-64 and newer architectures lack.
#[cfg(target_arch = "x86_64")]
#[rustfmt::skip]
const X86_ONLY: &[i64] = {
    use libc::*;
    &[SYS_open, SYS_stat, SYS_lstat, SYS_readlink, SYS_access, SYS_unlink, SYS_dup2, SYS_poll, SYS_epoll_wait]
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
    use SeccompCmpOp::{Eq, MaskedEq, Ne};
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
    let first_among = |values: &[i32]| -> Result<Vec<_>, _> {
        let rule = |value: &i32| only(0, Eq, value.cast_unsigned().into());
        values.iter().map(rule).collect()
    };
    let not_executable = only(2, MaskedEq(libc::PROT_EXEC as u64), 0)?;
    // The worker's log may be a terminal, into which these ioctls could inject input, given CAP_SYS_ADMIN.
    let no_terminal_input = SeccompRule::new(vec![
        argument(1, Ne, TIOCSTI.into())?,
        argument(1, Ne, TIOCLINUX.into())?,
    ])?;
    let families = [libc::AF_UNIX, libc::AF_NETLINK];
    let prctl_options = [
        libc::PR_SET_NAME,
        libc::PR_GET_NAME,
        libc::PR_SET_TIMERSLACK,
    ];

    let conditional = [
        // `clone` may make a thread, but no process and no namespace.
        (
            libc::SYS_clone,
            vec![only(0, MaskedEq(THREAD | NAMESPACES), THREAD)?],
        ),
        (libc::SYS_mmap, vec![not_executable.clone()]),
        (libc::SYS_mprotect, vec![not_executable]),
        (libc::SYS_ioctl, vec![no_terminal_input]),
        (libc::SYS_socket, first_among(&families)?),
        (libc::SYS_prctl, first_among(&prctl_options)?),
    ];
    let calls = UNCONDITIONAL.iter().chain(X86_ONLY);
    let unconditional = calls.map(|call| (*call, Vec::new()));
    Ok(unconditional.chain(conditional).collect())
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixDatagram;
    use std::process::Command;

    use nix::errno::Errno;
    use nix::sched::{CloneFlags, unshare};
    use nix::unistd::{Pid, execv};
    use rustix::net::{AddressFamily, SocketType, socket};

    #[test]
    fn a_filtered_thread_can_start_threads_but_not_programs() {
        let filtered = || {
            super::restrict().unwrap();
            assert!(
                std::thread::spawn(UnixDatagram::unbound)
                    .join()
                    .unwrap()
                    .is_ok()
            );
            assert!(std::fs::read("/proc/self/status").is_ok());

            let spawned = Command::new("/bin/true").status();
            assert_eq!(spawned.unwrap_err().raw_os_error(), Some(libc::ENOSYS));
            assert_eq!(execv(c"/nonexistent", &[c""]), Err(Errno::ENOSYS));
            assert_eq!(
                nix::sys::ptrace::cont(Pid::this(), None),
                Err(Errno::ENOSYS)
            );
            assert_eq!(unshare(CloneFlags::empty()), Err(Errno::ENOSYS));
            let internet = socket(AddressFamily::INET, SocketType::DGRAM, None);
            assert_eq!(internet.unwrap_err(), rustix::io::Errno::NOSYS);
        };
        std::thread::spawn(filtered).join().unwrap();
    }
}
