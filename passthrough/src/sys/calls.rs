//! Single system calls.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use abi::verbs::{IoctlHeader, RDMA_VERBS_IOCTL};
use proxycore::schema::{Driver, Role};
use proxycore::{Call, Frame, doorbells};

use super::check;
use super::memory::Mapping;
use crate::bpf::Step;

const KCMP_FILE: i32 = 0;
const KCMP_VM: i32 = 1;

fn is_same(kind: i32, [first, second]: [u32; 2], [first_index, second_index]: [i32; 2]) -> bool {
    let index = libc::c_long::from;
    // SAFETY: these kinds take no pointer.
    unsafe {
        libc::syscall(
            libc::SYS_kcmp,
            first,
            second,
            kind,
            index(first_index),
            index(second_index),
        ) == 0
    }
}

/// Also true if both have exited. One of the two must be known to be alive.
pub fn share_memory(first: u32, second: u32) -> bool {
    is_same(KCMP_VM, [first, second], [0, 0])
}

/// Whether a task's descriptor is the same open file as ours.
pub fn holds_file(task: u32, number: i32, ours: BorrowedFd<'_>) -> bool {
    is_same(
        KCMP_FILE,
        [task, std::process::id()],
        [number, ours.as_raw_fd()],
    )
}

/// Whether the kernel can seal mappings. Versions tell nothing: it gets backported, and filtered.
pub fn has_mseal() -> bool {
    // SAFETY: an empty range seals nothing.
    unsafe {
        libc::syscall(
            abi::arch::number::MSEAL as libc::c_long,
            0usize,
            0usize,
            0usize,
        ) == 0
    }
}

/// A task's soft limit.
pub fn soft_limit(task: u32, resource: i32) -> io::Result<u64> {
    let mut limit = [0u64; 2];
    // SAFETY: the kernel writes two words.
    check(unsafe { libc::syscall(libc::SYS_prlimit64, task, resource, 0usize, &raw mut limit) })?;
    Ok(limit[0])
}

/// From Linux 6.12, a task with a short slice runs sooner when it wakes. Its share of the CPU stays.
pub fn shorten_slice(task: u32) -> io::Result<()> {
    const SHORTEST_NS: u64 = 100_000;
    // `struct sched_attr`, whose fourth word is the slice.
    let mut attributes = [0u64; 6];
    let size = size_of_val(&attributes);
    // SAFETY: the kernel writes no more than the size given.
    check(unsafe { libc::syscall(libc::SYS_sched_getattr, task, &raw mut attributes, size, 0) })?;
    attributes[3] = SHORTEST_NS;
    // SAFETY: the kernel reads as much as it has just written.
    check(unsafe { libc::syscall(libc::SYS_sched_setattr, task, &raw const attributes, 0) })
        .map(drop)
}

/// Makes a mount refuse to open device nodes.
pub fn forbid_devices(mount: BorrowedFd<'_>) -> io::Result<()> {
    const MOUNT_ATTR_NODEV: u64 = 4;
    let attributes = [MOUNT_ATTR_NODEV, 0, 0, 0];
    // SAFETY: the path is a C string, and the attributes are a `struct mount_attr`.
    let result = unsafe {
        let (path, size) = (c"".as_ptr(), size_of_val(&attributes));
        libc::syscall(
            libc::SYS_mount_setattr,
            mount.as_raw_fd(),
            path,
            libc::AT_EMPTY_PATH,
            &raw const attributes,
            size,
        )
    };
    check(result).map(drop)
}

fn verbs_ioctl(file: BorrowedFd<'_>, address: u64) -> io::Result<()> {
    // SAFETY: each caller below passes a request whose pointers are to memory of their own.
    check(unsafe { libc::syscall(libc::SYS_ioctl, file.as_raw_fd(), RDMA_VERBS_IOCTL, address) })
        .map(drop)
}

/// Sends a header that has no attributes, and so no pointers.
pub fn empty_verbs_ioctl(
    file: BorrowedFd<'_>,
    driver: u32,
    object: u16,
    method: u16,
) -> io::Result<()> {
    let header = IoctlHeader::new(driver, object, method, 0);
    verbs_ioctl(file, &raw const header as u64)
}

/// Rings the doorbell of each QP that a ringer of this file could have rung.
pub fn ring_all(file: BorrowedFd<'_>, driver: &Driver) {
    let mut table = vec![0; (doorbells::COUNT * doorbells::STRIDE) as usize];
    let address = table.as_ptr() as u64;
    table.copy_from_slice(&doorbells::requests(driver, address));
    for request in table.chunks(doorbells::STRIDE as usize) {
        // Each fails, since it has no place for an answer.
        let _ = verbs_ioctl(file, request.as_ptr() as u64);
    }
}

/// Takes a shared lock on one byte, which lasts until the kernel frees the open file.
pub fn lock_byte(file: BorrowedFd<'_>, byte: i64) -> io::Result<()> {
    byte_lock(file, libc::F_OFD_SETLK, libc::F_RDLCK, byte).map(drop)
}

/// Whether another open of the same inode has a lock on the byte.
pub fn is_byte_locked(file: BorrowedFd<'_>, byte: i64) -> io::Result<bool> {
    Ok(byte_lock(file, libc::F_OFD_GETLK, libc::F_WRLCK, byte)? != libc::F_UNLCK)
}

fn byte_lock(file: BorrowedFd<'_>, command: i32, kind: i32, byte: i64) -> io::Result<i32> {
    let mut lock = libc::flock {
        l_type: kind as i16,
        l_whence: libc::SEEK_SET as i16,
        l_start: byte,
        l_len: 1,
        l_pid: 0,
    };
    // SAFETY: both commands take a `struct flock`.
    check(unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) }.into())?;
    Ok(lock.l_type.into())
}

/// Makes a call in this task. Every pointer in a frame is into the frame, and the schema sends any call
/// that names other memory to a delegate.
pub fn verbs_call(file: BorrowedFd<'_>, call: &mut Call, staging: &mut Mapping) -> io::Result<()> {
    let numbers: Vec<_> = call
        .descriptors()
        .map(|descriptor| descriptor.as_raw_fd())
        .collect();
    let mut frame = Frame::new(call, staging.address() + Frame::HALF as u64, &numbers);
    staging.write(Frame::HALF - frame.sealed.len(), &frame.sealed);
    staging.write(Frame::HALF, &frame.open);
    let result = verbs_ioctl(file, frame.address);
    staging.read(Frame::HALF, &mut frame.open);
    frame.unpack(call);
    if let (Ok(()), Some(number)) = (&result, call.value(Role::NewDescriptor)) {
        // SAFETY: the kernel has just installed it, and wrote its number to memory that only we can reach.
        call.created = Some(unsafe { OwnedFd::from_raw_fd(number as i32) });
    }
    result
}

/// Filters this thread and all that descends from it. With `CAP_SYS_ADMIN` that needs no `no_new_privs`, so
/// set-uid programs go on working.
pub fn install_filter(filter: &mut [Step]) -> io::Result<()> {
    let program = libc::sock_fprog {
        len: filter.len() as u16,
        filter: filter.as_mut_ptr().cast(),
    };
    let (mode, flags) = (
        libc::SECCOMP_SET_MODE_FILTER,
        libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW,
    );
    // SAFETY: the kernel copies the program, which describes `filter`.
    check(unsafe { libc::syscall(libc::SYS_seccomp, mode, flags, &raw const program) }).map(drop)
}
