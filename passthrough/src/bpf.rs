//! Builds seccomp filters from classic BPF instructions.
//!
//! `seccompiler` is not used here: its filters kill a task that makes a system call of another architecture,
//! and these must let 32-bit programs run.

use std::mem::offset_of;

use abi::cast::{low_u16, low_u32};
use libc::{BPF_ABS, BPF_ALU, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, seccomp_data};
use zerocopy::{Immutable, IntoBytes};

/// The offset of the system call's number in `struct seccomp_data`.
pub const NUMBER: usize = offset_of!(seccomp_data, nr);
/// The offset of the system call's `AUDIT_ARCH_*` value.
pub const ARCHITECTURE: usize = offset_of!(seccomp_data, arch);

/// The offset of the low 32 bits of an argument. The high 32 bits follow them.
pub const fn argument(index: usize) -> usize {
    offset_of!(seccomp_data, args) + index * size_of::<u64>()
}

/// Ends the filter and allows the system call.
pub const ALLOW: Instruction = statement(BPF_RET | BPF_K, libc::SECCOMP_RET_ALLOW);
/// Ends the filter and fails the system call with `EPERM`.
pub const DENY: Instruction = fail(libc::EPERM);

/// Ends the filter, and has the system call return the negated `errno` without running.
pub const fn fail(errno: i32) -> Instruction {
    statement(
        BPF_RET | BPF_K,
        libc::SECCOMP_RET_ERRNO | errno.cast_unsigned(),
    )
}

/// One instruction. It has the layout of `struct sock_filter`, and unlike libc's type it converts to bytes.
#[derive(Clone, Copy, IntoBytes, Immutable)]
#[repr(C)]
pub struct Instruction {
    code: u16,
    skip_if_true: u8,
    skip_if_false: u8,
    operand: u32,
}

/// An instruction that does not jump, as from the kernel's `BPF_STMT`.
const fn statement(code: u32, operand: u32) -> Instruction {
    Instruction {
        code: low_u16(code as u64),
        skip_if_true: 0,
        skip_if_false: 0,
        operand,
    }
}

/// Loads the 32-bit word at `offset` of `struct seccomp_data` into the accumulator.
pub fn load(offset: usize) -> Instruction {
    statement(BPF_LD | BPF_W | BPF_ABS, low_u32(offset as u64))
}

/// Applies an arithmetic operation, such as `BPF_AND`, to the accumulator.
pub fn compute(operation: u32, operand: u32) -> Instruction {
    statement(BPF_ALU | operation | BPF_K, operand)
}

/// Runs `then` only if the accumulator passes `test`, such as `BPF_JEQ`, against `operand`.
pub fn when(test: u32, operand: u32, then: &[Instruction]) -> Vec<Instruction> {
    let jump = Instruction {
        skip_if_false: u8::try_from(then.len()).expect("our filters have short branches"),
        ..statement(BPF_JMP | test | BPF_K, operand)
    };
    [&[jump], then].concat()
}

/// Denies the system call unless the word at `offset` is `value`.
pub fn require(offset: usize, value: u32) -> Vec<Instruction> {
    let jump = Instruction {
        skip_if_true: 1,
        ..statement(BPF_JMP | BPF_JEQ | BPF_K, value)
    };
    vec![load(offset), jump, DENY]
}
