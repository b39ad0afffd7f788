//! Safe wrappers for single system calls: `kcmp`, limits, scheduling, mounts, byte locks and seccomp.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use linux_raw_sys::general::{__NR_mseal, MOUNT_ATTR_NODEV, RLIMIT_MEMLOCK, mount_attr, rlimit64};
use nix::fcntl::{FcntlArg, fcntl};

use super::check;
use crate::bpf::Instruction;

/// The number of `mseal`, which libc lacks for some targets.
pub const SYS_MSEAL: i64 = __NR_mseal as i64;

// From the kernel's `enum kcmp_type`, which neither libc nor linux-raw-sys has for Linux.
const KCMP_FILE: i32 = 0;
const KCMP_VM: i32 = 1;

/// Whether `kcmp` finds that two tasks have the same resource. An error counts as a difference.
fn is_same(kind: i32, [first, second]: [u32; 2], descriptors: [i32; 2]) -> bool {
    let [first_fd, second_fd] = descriptors.map(libc::c_long::from);
    // SAFETY: `KCMP_FILE` and `KCMP_VM` take no pointer.
    unsafe { libc::syscall(libc::SYS_kcmp, first, second, kind, first_fd, second_fd) == 0 }
}

/// Whether two tasks share an address space. Two tasks that have both exited also compare equal, so one of
/// them must be known to be alive.
pub fn share_memory(first: u32, second: u32) -> bool {
    is_same(KCMP_VM, [first, second], [0, 0])
}

/// Whether a task's descriptor `number` refers to the same open file as this process's descriptor `ours`.
pub fn holds_file(task: u32, number: i32, ours: BorrowedFd<'_>) -> bool {
    let tasks = [task, std::process::id()];
    is_same(KCMP_FILE, tasks, [number, ours.as_raw_fd()])
}

/// Whether `mseal` works here. The call is tried, since the kernel's version does not tell: `mseal` gets
/// backported, and a seccomp filter may deny it.
pub fn has_mseal() -> bool {
    // SAFETY: an empty range seals nothing.
    unsafe { libc::syscall(SYS_MSEAL, 0usize, 0usize, 0usize) == 0 }
}

/// Reads a task's soft `RLIMIT_MEMLOCK`. rustix cannot read another task's limit without setting it.
pub fn memlock_limit(task: u32) -> io::Result<u64> {
    let mut limit = rlimit64 {
        rlim_cur: 0,
        rlim_max: 0,
    };
    let (new, old) = (std::ptr::null::<rlimit64>(), &raw mut limit);
    // SAFETY: the kernel writes one `struct rlimit64` to `old`, and reads nothing.
    check(unsafe { libc::syscall(libc::SYS_prlimit64, task, RLIMIT_MEMLOCK, new, old) })?;
    Ok(limit.rlim_cur)
}

/// Gives a task the shortest time slice. From Linux 6.12 it then runs sooner when it wakes, and its share of
/// the CPU stays the same.
pub fn shorten_slice(task: u32) -> io::Result<()> {
    const SHORTEST_SLICE_NS: u64 = 100_000;
    // SAFETY: the struct holds only integers.
    let mut attributes: libc::sched_attr = unsafe { std::mem::zeroed() };
    let size = size_of_val(&attributes);
    // SAFETY: the kernel writes at most `size` bytes.
    check(unsafe { libc::syscall(libc::SYS_sched_getattr, task, &raw mut attributes, size, 0) })?;
    attributes.sched_runtime = SHORTEST_SLICE_NS;
    // SAFETY: the kernel reads as many bytes as it has just written.
    check(unsafe { libc::syscall(libc::SYS_sched_setattr, task, &raw const attributes, 0) })
        .map(drop)
}

/// Sets `nodev` on a mount, so that no device node can be opened through it.
pub fn forbid_devices(mount: BorrowedFd<'_>) -> io::Result<()> {
    let attributes = mount_attr {
        attr_set: MOUNT_ATTR_NODEV.into(),
        attr_clr: 0,
        propagation: 0,
        userns_fd: 0,
    };
    // SAFETY: the kernel reads a C string and a `struct mount_attr` of the size given.
    let result = unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            mount.as_raw_fd(),
            c"".as_ptr(),
            libc::AT_EMPTY_PATH,
            &raw const attributes,
            size_of_val(&attributes),
        )
    };
    check(result).map(drop)
}

/// Takes a shared lock on one byte of a file. The lock lasts until the kernel frees the open file.
pub fn lock_byte(file: BorrowedFd<'_>, byte: i64) -> io::Result<()> {
    let lock = byte_lock(libc::F_RDLCK, byte)?;
    fcntl(file, FcntlArg::F_OFD_SETLK(&lock))?;
    Ok(())
}

/// Whether another open file of the same inode has a lock on the byte.
pub fn is_byte_locked(file: BorrowedFd<'_>, byte: i64) -> io::Result<bool> {
    let mut lock = byte_lock(libc::F_WRLCK, byte)?;
    fcntl(file, FcntlArg::F_OFD_GETLK(&mut lock))?;
    Ok(i32::from(lock.l_type) != libc::F_UNLCK)
}

fn byte_lock(kind: i32, byte: i64) -> io::Result<libc::flock> {
    let short = |value| i16::try_from(value).map_err(io::Error::other);
    Ok(libc::flock {
        l_type: short(kind)?,
        l_whence: short(libc::SEEK_SET)?,
        l_start: byte,
        l_len: 1,
        l_pid: 0,
    })
}

/// Installs a seccomp filter on this thread and all its descendants. This needs `CAP_SYS_ADMIN`, since it does
/// not set `no_new_privs`: set-uid programs must go on working.
pub fn install_filter(filter: &[Instruction]) -> io::Result<()> {
    let program = libc::sock_fprog {
        len: filter.len().try_into().map_err(io::Error::other)?,
        filter: filter.as_ptr().cast_mut().cast(),
    };
    let mode = libc::SECCOMP_SET_MODE_FILTER;
    // Without this flag the kernel may turn on a speculation mitigation that slows the program.
    let flags = libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW;
    // SAFETY: the kernel only reads `program`, and the instructions that it describes.
    check(unsafe { libc::syscall(libc::SYS_seccomp, mode, flags, &raw const program) }).map(drop)
}
