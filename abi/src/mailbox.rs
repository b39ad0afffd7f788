//! A mailbox: a page that a program shares with the worker, through which a burst of calls passes with no system call.
//!
//! It belongs to one open file. It does not show who writes to it, so it carries only calls that need nothing of their
//! caller. The page is an array of 32-bit words: the state, the length of a [`Packed`](crate::Packed) message in bytes,
//! and that message.
//!
//! The worker sets [`LISTENING`] while it polls. The preload then writes a message, and swaps that state for
//! [`POSTED`]. The worker overwrites the message with its answer, and sets [`LISTENING`] or [`CLOSED`].

/// The size of the page, in bytes.
pub const SIZE: usize = 4096;
/// The index of the state, which is also a futex.
pub const STATE: usize = 0;
/// The index of the length.
pub const LENGTH: usize = 1;
/// The index of the message's first word.
pub const MESSAGE: usize = 2;
/// The most bytes that a message may have.
pub const CAPACITY: usize = SIZE - MESSAGE * size_of::<u32>();

/// State: nobody polls the mailbox, so calls go by ioctl.
pub const CLOSED: u32 = 0;
/// State: the worker polls the mailbox.
pub const LISTENING: u32 = 1;
/// State: a message waits for its answer.
pub const POSTED: u32 = 2;
/// State: the same, and its sender sleeps on the futex.
pub const SLEEPING: u32 = 3;
