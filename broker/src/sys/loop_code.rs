//! The machine code of a delegate's sealed loop, which [`crate::command`] describes. It is only data in this process.
//!
//! The loop runs in the tenant's address space with its seccomp filters suspended, so these instructions are all that
//! confines it. It has no stack and no indirect jump, and reads no memory but the command. Whatever that holds, the
//! loop makes one of five system calls.

use std::arch::global_asm;

use abi::verbs::RDMA_VERBS_IOCTL;

use crate::command::{BEGUN, BIAS, DONE, Operation, RESULT, SOCKET, WAKE};

/// The registers that the loop keeps, as indexes into the `NT_PRSTATUS` set.
pub struct LoopRegisters {
    /// The address of the command.
    pub command: usize,
    /// The result of the last command's system call.
    pub result: usize,
    /// The sequence number of the last command that the loop has taken.
    pub sequence: usize,
    /// The address of eight bytes to which the loop reads its eventfd. Their content is never used.
    pub scratch: usize,
    /// How many more times the loop polls before it sleeps.
    pub polls: usize,
}

/// `r12` to `r15`, and `rbp`.
#[cfg(target_arch = "x86_64")]
pub const REGISTERS: LoopRegisters = LoopRegisters {
    command: 3,
    result: 2,
    sequence: 1,
    scratch: 0,
    polls: 4,
};

/// `x20` to `x24`.
#[cfg(target_arch = "aarch64")]
pub const REGISTERS: LoopRegisters = LoopRegisters {
    command: 20,
    result: 21,
    sequence: 22,
    scratch: 23,
    polls: 24,
};

/// Assembles the loop, with the constants that both architectures use.
macro_rules! assemble {
    ($($line:literal)*) => {
        global_asm!(
            ".pushsection .rodata.rdmaproxy_loop, \"a\"",
            ".balign 8",
            ".globl rdmaproxy_loop_start, rdmaproxy_loop_returned, rdmaproxy_loop_end",
            $($line,)*
            ".popsection",
            sched_yield = const libc::SYS_sched_yield,
            read = const libc::SYS_read,
            write = const libc::SYS_write,
            lseek = const libc::SYS_lseek,
            ioctl = const libc::SYS_ioctl,
            mmap = const libc::SYS_mmap,
            recvmsg = const libc::SYS_recvmsg,
            fcntl = const libc::SYS_fcntl,
            close = const libc::SYS_close,
            SOCKET = const SOCKET,
            RESULT = const RESULT,
            WAKE = const WAKE,
            DONE = const DONE,
            BEGUN = const BEGUN,
            BIAS = const BIAS,
            Verbs = const Operation::Verbs as u32,
            Map = const Operation::Map as u32,
            Receive = const Operation::Receive as u32,
            Test = const Operation::Test as u32,
            VERBS_IOCTL = const RDMA_VERBS_IOCTL,
            READ_WRITE = const libc::PROT_READ | libc::PROT_WRITE,
            DONTWAIT = const libc::MSG_DONTWAIT,
            GETFD = const libc::F_GETFD,
            SET = const libc::SEEK_SET,
        );
    };
}

#[cfg(target_arch = "x86_64")]
assemble! {
    "rdmaproxy_loop_start:"
    // Poll, and then sleep, until the sequence number changes.
    "2: mov rax, [r12]; cmp rax, r14; jne 3f"
    "test ebp, ebp; jz 4f; dec ebp; mov eax, {sched_yield}; syscall; jmp 2b"
    "4: mov eax, {read}; mov edi, {WAKE}; mov rsi, r15; mov edx, 8; syscall; jmp 2b"
    "3: mov r14, rax"
    "mov eax, {lseek}; mov edi, {RESULT}; mov esi, {BEGUN}; mov edx, {SET}; syscall"
    // Load the command, and fix what its operation does not leave open.
    "mov rbx, [r12 + 8]; mov rdi, [r12 + 16]; mov rsi, [r12 + 24]; mov rdx, [r12 + 32]"
    "mov r10, [r12 + 40]; mov r8, [r12 + 48]; mov r9, [r12 + 56]; movzx ebp, byte ptr [r12 + 64]"
    "cmp rbx, {Verbs}; jne 4f; mov eax, {ioctl}; mov esi, {VERBS_IOCTL}; jmp 5f"
    "4: cmp rbx, {Map}; jne 4f; mov eax, {mmap}; and edx, {READ_WRITE}; jmp 5f"
    "4: cmp rbx, {Receive}; jne 4f; mov eax, {recvmsg}; mov edi, {SOCKET}; mov edx, {DONTWAIT}; jmp 5f"
    "4: cmp rbx, {Test}; jne 4f; mov eax, {fcntl}; mov esi, {GETFD}; jmp 5f"
    "4: mov eax, {close}; cmp edi, {DONE}; ja 5f; mov edi, -1"
    "5: syscall"
    "rdmaproxy_loop_returned:"
    // Report the result.
    "mov r13, rax"
    "mov eax, {lseek}; mov edi, {RESULT}; lea rsi, [r13 + {BIAS}]; mov edx, {SET}; syscall"
    "mov eax, {write}; mov edi, {DONE}; lea rsi, [rip + 6f]; mov edx, 8; syscall; jmp 2b"
    "6: .quad 1"
    "rdmaproxy_loop_end:"
}

#[cfg(target_arch = "aarch64")]
assemble! {
    "rdmaproxy_loop_start:"
    // Poll, and then sleep, until the sequence number changes.
    "2: ldar x9, [x20]; cmp x9, x22; b.ne 3f"
    "cbz x24, 4f; sub x24, x24, 1; mov x8, {sched_yield}; svc 0; b 2b"
    "4: mov x8, {read}; mov x0, {WAKE}; mov x1, x23; mov x2, 8; svc 0; b 2b"
    "3: mov x22, x9"
    "mov x8, {lseek}; mov x0, {RESULT}; mov x1, {BEGUN}; mov x2, {SET}; svc 0"
    // Load the command, and fix what its operation does not leave open.
    "ldr x9, [x20, 8]; ldp x0, x1, [x20, 16]; ldp x2, x3, [x20, 32]; ldp x4, x5, [x20, 48]; ldrb w24, [x20, 64]"
    "cmp x9, {Verbs}; b.ne 4f; mov x8, {ioctl}"
    "movz x1, {VERBS_IOCTL} & 0xffff; movk x1, {VERBS_IOCTL} >> 16, lsl 16; b 5f"
    "4: cmp x9, {Map}; b.ne 4f; mov x8, {mmap}; and x2, x2, {READ_WRITE}; b 5f"
    "4: cmp x9, {Receive}; b.ne 4f; mov x8, {recvmsg}; mov x0, {SOCKET}; mov x2, {DONTWAIT}; b 5f"
    "4: cmp x9, {Test}; b.ne 4f; mov x8, {fcntl}; mov x1, {GETFD}; b 5f"
    "4: mov x8, {close}; cmp w0, {DONE}; b.hi 5f; mov x0, -1"
    "5: svc 0"
    "rdmaproxy_loop_returned:"
    // Report the result.
    "mov x21, x0"
    "mov x8, {lseek}; mov x0, {RESULT}; mov x1, {BIAS}; add x1, x1, x21; mov x2, {SET}; svc 0"
    "mov x8, {write}; mov x0, {DONE}; adr x1, 6f; mov x2, 8; svc 0; b 2b"
    "6: .quad 1"
    "rdmaproxy_loop_end:"
}

unsafe extern "C" {
    static rdmaproxy_loop_start: [u8; 0];
    static rdmaproxy_loop_returned: [u8; 0];
    static rdmaproxy_loop_end: [u8; 0];
}

/// The loop's code, which starts with its first instruction and can run at any address.
pub fn code() -> &'static [u8] {
    let (start, end) = (
        &raw const rdmaproxy_loop_start,
        &raw const rdmaproxy_loop_end,
    );
    // SAFETY: both labels lie in one read-only section, in this order.
    unsafe { std::slice::from_raw_parts(start.cast(), end.addr() - start.addr()) }
}

/// The offset in [`code`] of the instruction after a command's system call.
pub fn returned() -> u64 {
    ((&raw const rdmaproxy_loop_returned).addr() - code().as_ptr().addr()) as u64
}
