//! Safe wrappers for single system calls: byte locks and seccomp.

use std::io;
use std::os::fd::BorrowedFd;

use nix::fcntl::{FcntlArg, fcntl};

use super::check;
use crate::bpf::Instruction;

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
