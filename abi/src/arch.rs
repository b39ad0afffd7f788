//! All that differs between x86-64 and aarch64, for the preload and for the worker.

#![allow(unsafe_code)]

use core::arch::asm;

/// Picks the value for this architecture.
const fn either<T: Copy>(x86_64: T, aarch64: T) -> T {
    if cfg!(target_arch = "x86_64") {
        x86_64
    } else {
        aarch64
    }
}

#[cfg(not(all(
    any(target_arch = "x86_64", target_arch = "aarch64"),
    target_pointer_width = "64"
)))]
compile_error!("rdmaproxy runs on x86-64 and aarch64");

/// The system calls that the preload makes itself, and those that the libc crate may lack.
pub mod number {
    use super::either;

    pub const CLONE: usize = either(56, 220);
    pub const CLOSE: usize = either(3, 57);
    pub const EPOLL_CREATE1: usize = either(291, 20);
    pub const EVENTFD2: usize = either(290, 19);
    pub const EXIT: usize = either(60, 93);
    pub const FCNTL: usize = either(72, 25);
    pub const FSTAT: usize = either(5, 80);
    pub const FUTEX: usize = either(202, 98);
    pub const GETPID: usize = either(39, 172);
    pub const GETRANDOM: usize = either(318, 278);
    pub const GETSOCKNAME: usize = either(51, 204);
    pub const GETSOCKOPT: usize = either(55, 209);
    pub const IOCTL: usize = either(16, 29);
    pub const KILL: usize = either(62, 129);
    pub const MADVISE: usize = either(28, 233);
    pub const MMAP: usize = either(9, 222);
    pub const MPROTECT: usize = either(10, 226);
    pub const MREMAP: usize = either(25, 216);
    pub const MSEAL: usize = 462;
    pub const MUNMAP: usize = either(11, 215);
    pub const NANOSLEEP: usize = either(35, 101);
    pub const OPENAT: usize = either(257, 56);
    pub const PPOLL: usize = either(271, 73);
    pub const PRCTL: usize = either(157, 167);
    pub const PREAD: usize = either(17, 67);
    pub const PRLIMIT: usize = either(302, 261);
    pub const PWRITEV: usize = either(296, 70);
    pub const READ: usize = either(0, 63);
    pub const READLINKAT: usize = either(267, 78);
    pub const RECVMSG: usize = either(47, 212);
    pub const SENDTO: usize = either(44, 206);
    pub const SIGPROCMASK: usize = either(14, 135);
    pub const SOCKET: usize = either(41, 198);
    pub const SOCKETPAIR: usize = either(53, 199);
    pub const STATFS: usize = either(137, 43);
    pub const WAIT4: usize = either(61, 260);
    pub const WRITE: usize = either(1, 64);
}

/// System calls of the 32-bit ABI: i386, or arm.
pub mod compat {
    use super::either;

    pub const REMAP_FILE_PAGES: u32 = either(257, 253);
    pub const SOCKET: u32 = either(359, 281);
    pub const SOCKETCALL: Option<u32> = either(Some(102), None);
}

/// Offsets in `struct stat`, which the kernel, glibc and musl agree on.
pub mod stat {
    use super::either;

    pub const SIZE: usize = either(144, 128);
    pub const MODE: usize = either(24, 16);
    pub const RDEV: usize = either(40, 32);
    pub const LENGTH: usize = 48;
}

/// The relocations that fill a GOT slot with a function's address: `GLOB_DAT` and `JUMP_SLOT`.
pub const GOT_RELOCATIONS: [u32; 2] = either([6, 7], [1025, 1026]);

/// `AUDIT_ARCH_*` of a native system call.
pub const AUDIT_ARCH: u32 = either(0xc000_003e, 0xc000_00b7);

/// The bytes of the instruction that makes a system call.
pub const SYSCALL_INSTRUCTION: &[u8] = either(&[0x0f, 0x05], &[0x01, 0, 0, 0xd4]);

/// What a call pushes on a stack that was aligned to 16 bytes.
pub const RETURN_ADDRESS_SIZE: usize = either(8, 0);

/// The `NT_PRSTATUS` register set, as an array of words.
pub mod registers {
    use super::either;

    pub const COUNT: usize = either(27, 34);
    pub const ARGUMENTS: [usize; 6] = either([14, 13, 12, 7, 9, 8], [0, 1, 2, 3, 4, 5]);
    pub const RESULT: usize = either(10, 0);
    pub const PROGRAM_COUNTER: usize = either(16, 32);
    pub const STACK_POINTER: usize = either(19, 31);

    /// Where a tracer changes the number of the system call that is being entered.
    #[derive(Clone, Copy)]
    pub enum Number {
        Word(usize),
        /// A register set of its own, which holds one `int`.
        Set(usize),
    }

    pub const NUMBER: Number = either(Number::Word(15), Number::Set(0x404));
}

/// Makes a system call, and returns its result or a negated errno.
///
/// # Safety
/// The arguments must be right for that call.
#[inline]
pub unsafe fn syscall(number: usize, [a, b, c, d, e, f]: [usize; 6]) -> isize {
    let result;
    // SAFETY: the kernel's calling convention; the caller vouches for the effect.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!(
            "syscall",
            inlateout("rax") number => result,
            in("rdi") a, in("rsi") b, in("rdx") c, in("r10") d, in("r8") e, in("r9") f,
            lateout("rcx") _, lateout("r11") _,
            options(nostack),
        );
        #[cfg(target_arch = "aarch64")]
        asm!(
            "svc 0",
            in("x8") number,
            inlateout("x0") a => result,
            in("x1") b, in("x2") c, in("x3") d, in("x4") e, in("x5") f,
            options(nostack),
        );
    }
    result
}

/// Clones a task that only sleeps for `patience` and exits, in a loop. A tracer that overwrites each
/// system call keeps it going round. It dies with the calling thread. Returns its pid, or a negated errno.
///
/// # Safety
/// Every signal must be blocked: with `CLONE_VM` the child has our stack pointer, and a handler would use it.
pub unsafe fn clone_idler(flags: usize, patience: &'static [i64; 2]) -> isize {
    let result;
    // SAFETY: the child never leaves the loop, and touches no memory but `patience`.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!(
            "syscall",
            "test rax, rax",
            "jnz 3f",
            // PR_SET_PDEATHSIG, SIGKILL
            "mov eax, {prctl}", "mov edi, 1", "mov esi, 9", "syscall",
            "2:",
            "mov eax, {sleep}", "mov rdi, r12", "xor esi, esi", "syscall",
            "mov eax, {exit}", "xor edi, edi", "syscall",
            "jmp 2b",
            "3:",
            prctl = const number::PRCTL,
            sleep = const number::NANOSLEEP,
            exit = const number::EXIT,
            inlateout("rax") number::CLONE => result,
            in("rdi") flags, in("rsi") 0, in("rdx") 0, in("r10") 0, in("r8") 0, in("r12") patience,
            lateout("rcx") _, lateout("r11") _,
            options(nostack),
        );
        #[cfg(target_arch = "aarch64")]
        asm!(
            "svc 0",
            "cbnz x0, 3f",
            "mov x8, {prctl}", "mov x0, 1", "mov x1, 9", "svc 0",
            "2:",
            "mov x8, {sleep}", "mov x0, x9", "mov x1, 0", "svc 0",
            "mov x8, {exit}", "mov x0, 0", "svc 0",
            "b 2b",
            "3:",
            prctl = const number::PRCTL,
            sleep = const number::NANOSLEEP,
            exit = const number::EXIT,
            in("x8") number::CLONE,
            inlateout("x0") flags => result,
            in("x1") 0, in("x2") 0, in("x3") 0, in("x4") 0, in("x9") patience,
            options(nostack),
        );
    }
    result
}
