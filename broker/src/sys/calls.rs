//! Safe wrappers for single system calls: `kcmp`, limits, scheduling and rdma_cm.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use linux_raw_sys::general::{__NR_mseal, RLIMIT_MEMLOCK, rlimit64};

use super::check;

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

/// Writes `RDMA_USER_CM_CMD_CREATE_ID` to an rdma_cm file, and returns the new id. The kernel writes that to an address
/// in the command, so this function is the only one to build such a command.
pub fn write_create_id(
    file: BorrowedFd<'_>,
    uid: u64,
    port_space: u16,
    qp_type: u8,
) -> io::Result<u32> {
    // `struct rdma_ucm_cmd_hdr`: the command 0, with 24 bytes in and 4 out.
    const HEADER: u64 = 24 << 32 | 4 << 48;
    let mut id = 0u32;
    let response = (&raw mut id).expose_provenance() as u64;
    let command = [
        HEADER,
        uid,
        response,
        u64::from(port_space) | u64::from(qp_type) << 16,
    ];
    // SAFETY: the kernel reads the command, and writes 4 bytes to `id`. rustix's `write` would not do: it tells the
    // compiler that no memory changes.
    let written = unsafe {
        libc::write(
            file.as_raw_fd(),
            command.as_ptr().cast(),
            size_of_val(&command),
        )
    };
    check(written as libc::c_long)?;
    Ok(id)
}
