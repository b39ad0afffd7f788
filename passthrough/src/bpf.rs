//! The steps of a seccomp filter. `seccompiler` kills a task of another architecture, and ours must not.

use libc::{BPF_ABS, BPF_ALU, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W};
use zerocopy::{Immutable, IntoBytes};

// Offsets in `struct seccomp_data`.
pub const NUMBER: u32 = 0;
pub const ARCHITECTURE: u32 = 4;
pub const ARGUMENTS: [u32; 3] = [16, 24, 32];

pub const ALLOW: Step = step(BPF_RET | BPF_K, libc::SECCOMP_RET_ALLOW, [0, 0]);
pub const DENY: Step = step(
    BPF_RET | BPF_K,
    libc::SECCOMP_RET_ERRNO | libc::EPERM as u32,
    [0, 0],
);

/// `struct sock_filter`
#[derive(Clone, Copy, IntoBytes, Immutable)]
#[repr(C)]
pub struct Step {
    code: u16,
    skip_if_true: u8,
    skip_if_false: u8,
    operand: u32,
}

const fn step(code: u32, operand: u32, [skip_if_true, skip_if_false]: [u8; 2]) -> Step {
    Step {
        code: code as u16,
        skip_if_true,
        skip_if_false,
        operand,
    }
}

pub fn load(offset: u32) -> Step {
    step(BPF_LD | BPF_W | BPF_ABS, offset, [0, 0])
}

/// Changes the word that was loaded.
pub fn compute(operation: u32, operand: u32) -> Step {
    step(BPF_ALU | operation | BPF_K, operand, [0, 0])
}

/// Takes the steps `then` only if the loaded word passes the test.
pub fn when(test: u32, operand: u32, then: &[Step]) -> Vec<Step> {
    let jump = step(BPF_JMP | test | BPF_K, operand, [0, then.len() as u8]);
    [&[jump], then].concat()
}

/// Denies the call unless the word at `offset` is `value`.
pub fn require(offset: u32, value: u32) -> Vec<Step> {
    let jump = step(BPF_JMP | BPF_JEQ | BPF_K, value, [1, 0]);
    vec![load(offset), jump, DENY]
}
