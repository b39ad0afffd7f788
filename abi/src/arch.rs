//! Everything that differs between x86-64 and aarch64: register layouts, relocation types and inline assembly.
//!
//! Each `either(a, b)` gives the value for x86-64 first, and that for aarch64 second.

#![allow(unsafe_code)]

use core::arch::asm;

use linux_raw_sys::general::{
    __NR_clone, __NR_exit, __NR_nanosleep, __NR_prctl, __kernel_timespec, SIGKILL,
};
use linux_raw_sys::prctl::PR_SET_PDEATHSIG;
use linux_raw_sys::ptrace::{AUDIT_ARCH_AARCH64, AUDIT_ARCH_X86_64};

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

/// Numbers of system calls in the 32-bit ABI (i386 or arm), which a seccomp filter must cover too.
pub mod compat {
    use super::either;

    /// `remap_file_pages`.
    pub const REMAP_FILE_PAGES: u32 = either(257, 253);
    /// `socket`.
    pub const SOCKET: u32 = either(359, 281);
    /// `socketcall`, which multiplexes the socket calls on i386. arm has none.
    pub const SOCKETCALL: Option<u32> = either(Some(102), None);
}

/// The relocations that put an imported function's address in a slot of the global offset table (GOT): `GLOB_DAT` and
/// `JUMP_SLOT`.
pub const GOT_RELOCATIONS: [u32; 2] = either([6, 7], [1025, 1026]);

/// `AUDIT_ARCH_*` of a native system call.
pub const AUDIT_ARCH: u32 = either(AUDIT_ARCH_X86_64, AUDIT_ARCH_AARCH64);

/// The bytes of the instruction that makes a system call.
pub const SYSCALL_INSTRUCTION: &[u8] = either(&[0x0f, 0x05], &[0x01, 0, 0, 0xd4]);

/// The bytes that a call instruction pushes. A function expects its stack pointer this far below a multiple of 16.
pub const RETURN_ADDRESS_SIZE: usize = either(8, 0);

/// Indexes into the `NT_PRSTATUS` register set, seen as an array of 64-bit words.
pub mod registers {
    use linux_raw_sys::elf_uapi::NT_ARM_SYSTEM_CALL;

    use super::either;

    /// The number of words in the set.
    pub const COUNT: usize = either(27, 34);
    /// The registers of a system call's six arguments, in order.
    pub const ARGUMENTS: [usize; 6] = either([14, 13, 12, 7, 9, 8], [0, 1, 2, 3, 4, 5]);
    /// The register of a system call's result.
    pub const RESULT: usize = either(10, 0);
    /// `rip`, or `pc`.
    pub const PROGRAM_COUNTER: usize = either(16, 32);
    /// `rsp`, or `sp`.
    pub const STACK_POINTER: usize = either(19, 31);

    /// Where a tracer changes the number of the system call that is being entered.
    #[derive(Clone, Copy)]
    pub enum Number {
        /// The word of `NT_PRSTATUS` with this index.
        Word(usize),
        /// The register set of this `NT_*` type, which holds one `int`.
        Set(usize),
    }

    /// Where this architecture keeps the system call's number.
    pub const NUMBER: Number = either(Number::Word(15), Number::Set(NT_ARM_SYSTEM_CALL as usize));
}

/// Makes a system call, and returns its result or a negated errno.
///
/// # Safety
/// The arguments must be right for that call.
#[inline]
pub unsafe fn syscall(number: u32, [a, b, c, d, e, f]: [usize; 6]) -> isize {
    let result;
    // SAFETY: the kernel's calling convention; the caller vouches for the effect.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!(
            "syscall",
            inlateout("rax") number as usize => result,
            in("rdi") a, in("rsi") b, in("rdx") c, in("r10") d, in("r8") e, in("r9") f,
            lateout("rcx") _, lateout("r11") _,
            options(nostack),
        );
        #[cfg(target_arch = "aarch64")]
        asm!(
            "svc 0",
            in("x8") number as usize,
            inlateout("x0") a => result,
            in("x1") b, in("x2") c, in("x3") d, in("x4") e, in("x5") f,
            options(nostack),
        );
    }
    result
}

/// Clones a child that sleeps for `timeout` and exits. Returns its pid, or a negated errno.
///
/// The sleep and the exit are in a loop, so a tracer that overwrites each system call can keep the child running for
/// ever. The child is killed when the calling thread ends.
///
/// # Safety
/// Every signal must be blocked: with `CLONE_VM` the child has our stack pointer, and a handler would use it.
pub unsafe fn clone_sleeper(flags: usize, timeout: &'static __kernel_timespec) -> isize {
    let result;
    // SAFETY: the child never leaves the loop, and touches no memory but `timeout`.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!(
            "syscall",
            "test rax, rax",
            "jnz 3f",
            "mov eax, {prctl}", "mov edi, {option}", "mov esi, {signal}", "syscall",
            "2:",
            "mov eax, {sleep}", "mov rdi, r12", "xor esi, esi", "syscall",
            "mov eax, {exit}", "xor edi, edi", "syscall",
            "jmp 2b",
            "3:",
            prctl = const __NR_prctl,
            option = const PR_SET_PDEATHSIG,
            signal = const SIGKILL,
            sleep = const __NR_nanosleep,
            exit = const __NR_exit,
            inlateout("rax") __NR_clone as usize => result,
            in("rdi") flags, in("rsi") 0, in("rdx") 0, in("r10") 0, in("r8") 0, in("r12") timeout,
            lateout("rcx") _, lateout("r11") _,
            options(nostack),
        );
        #[cfg(target_arch = "aarch64")]
        asm!(
            "svc 0",
            "cbnz x0, 3f",
            "mov x8, {prctl}", "mov x0, {option}", "mov x1, {signal}", "svc 0",
            "2:",
            "mov x8, {sleep}", "mov x0, x9", "mov x1, 0", "svc 0",
            "mov x8, {exit}", "mov x0, 0", "svc 0",
            "b 2b",
            "3:",
            prctl = const __NR_prctl,
            option = const PR_SET_PDEATHSIG,
            signal = const SIGKILL,
            sleep = const __NR_nanosleep,
            exit = const __NR_exit,
            in("x8") __NR_clone as usize,
            inlateout("x0") flags => result,
            in("x1") 0, in("x2") 0, in("x3") 0, in("x4") 0, in("x9") timeout,
            options(nostack),
        );
    }
    result
}
