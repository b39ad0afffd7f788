//! What the parser and a delegate's *sealed loop* agree on.
//!
//! A delegate is a task that makes system calls for us in a program's address space. Stepping it through each call with
//! ptrace takes the broker and two stops. So where the kernel has `mseal`, the broker lets it run a loop of its own,
//! whose code nobody can change. The parser then drives it alone:
//!
//! 1. It sets the offset of [`RESULT`] to [`WAITING`], writes a command, raises the command's sequence number, and
//!    writes to [`WAKE`].
//! 2. The loop sets the offset to [`BEGUN`], makes the system call, sets the offset to the result plus [`BIAS`], and
//!    writes to [`DONE`].
//!
//! A result thus goes from a register to the kernel, and never through memory that the tenant can write.

/// The loop's descriptor for the socket on which it is given all others.
pub const SOCKET: u32 = 0;
/// The loop's descriptor for the file of its own code, whose offset carries the results.
pub const RESULT: u32 = 1;
/// The loop's descriptor for the eventfd on which it sleeps.
pub const WAKE: u32 = 2;
/// The loop's descriptor for the eventfd on which the parser sleeps. The loop closes no descriptor up to this one.
pub const DONE: u32 = 3;

/// The offset of [`RESULT`] while the loop has not taken the command.
pub const WAITING: u64 = 0;
/// The offset of [`RESULT`] from just before the system call until just after it.
pub const BEGUN: u64 = 1;
/// What is added to a result. It lifts every negated errno above [`BEGUN`].
pub const BIAS: u64 = 4097;

/// The words of a command: its sequence number, its [`Operation`], six arguments, and [`POLLS`].
pub const WORDS: usize = 9;
/// The word that says how many times the loop then yields the CPU and looks for the next command, before it sleeps.
/// Only its low byte counts.
pub const POLLS: usize = 8;

/// The system calls that the loop can make. An argument that is named in capitals is fixed, whatever the command says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    /// `ioctl(descriptor, RDMA_VERBS_IOCTL, request)`
    Verbs,
    /// `mmap`, with no protection but reading and writing
    Map,
    /// `recvmsg(SOCKET, message, MSG_DONTWAIT)`
    Receive,
    /// `fcntl(descriptor, F_GETFD)`, which tells whether a descriptor is open
    Test,
    /// `close(descriptor)`. The loop takes an unknown operation for this one.
    Close,
}
