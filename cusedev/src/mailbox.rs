//! The host's end of a [mailbox](abi::mailbox).
//!
//! The tenant can write every word of it at any time. So a message is copied out once, and the server never waits for
//! the state to change.

use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use abi::cast::low_u32;
use abi::mailbox::{CAPACITY, CLOSED, LENGTH, LISTENING, MESSAGE, POSTED, SLEEPING, STATE};
use abi::{Packed, need};
use proxycore::{Caller, CallerAccess, Errno, Failure, Need, SharedMemory};
use rustix::thread::futex;
use zerocopy::IntoBytes;

/// One open file's mailbox. Only the thread that spins for the node's next request listens to it.
pub struct Mailbox {
    words: SharedMemory,
    /// The thread that asked for it.
    opener: Caller,
}

impl Mailbox {
    /// Wraps memory of [`abi::mailbox::SIZE`] bytes.
    pub fn new(words: SharedMemory, opener: Caller) -> Mailbox {
        Mailbox { words, opener }
    }

    fn state(&self) -> &AtomicU32 {
        &self.words[STATE]
    }

    /// Invites a message, unless another thread is at work on one. Returns whether it did.
    pub(crate) fn listen(&self) -> bool {
        self.state()
            .compare_exchange(CLOSED, LISTENING, SeqCst, SeqCst)
            .is_ok()
    }

    /// Whether a message has been posted since the invitation.
    pub(crate) fn has_message(&self) -> bool {
        matches!(self.state().load(SeqCst), POSTED | SLEEPING)
    }

    /// Whether the sender of the message still polls for its answer, and so runs on another CPU than this thread.
    pub(crate) fn is_sender_polling(&self) -> bool {
        self.state().load(SeqCst) == POSTED
    }

    /// Withdraws the invitation. A message that has come meanwhile is turned away, and is then sent by ioctl.
    pub(crate) fn close(&self) {
        if self
            .state()
            .compare_exchange(LISTENING, CLOSED, SeqCst, SeqCst)
            .is_err()
        {
            self.turn_away();
            self.announce(false);
        }
    }

    /// Copies the message to the start of `buffer`, and returns its length.
    pub(crate) fn take(&self, buffer: &mut [u8]) -> usize {
        let len = CAPACITY.min(self.words[LENGTH].load(Relaxed) as usize);
        let pieces = buffer[..len.next_multiple_of(4)].as_chunks_mut().0;
        for (piece, word) in pieces.iter_mut().zip(&self.words[MESSAGE..]) {
            *piece = word.load(Relaxed).to_ne_bytes();
        }
        len
    }

    /// Writes the answer that says that the message was not looked at.
    pub(crate) fn turn_away(&self) {
        self.put(
            Packed {
                errno: need::LATER,
                ..Packed::default()
            }
            .as_bytes(),
        );
    }

    /// Overwrites the start of the message with its answer.
    pub(crate) fn put(&self, answer: &[u8]) {
        store_bytes(&self.words[MESSAGE..], answer);
        self.words[LENGTH].store(low_u32(answer.len() as u64), Relaxed);
    }

    /// Tells the sender that its answer is there, and with `goes_on` invites the next message.
    pub(crate) fn announce(&self, goes_on: bool) {
        if self
            .state()
            .swap(if goes_on { LISTENING } else { CLOSED }, SeqCst)
            == SLEEPING
        {
            let _ = futex::wake(self.state(), futex::Flags::empty(), 1);
        }
    }
}

/// Copies as many of `bytes` as fit to shared memory.
pub(crate) fn store_bytes(words: &[AtomicU32], bytes: &[u8]) {
    let (pieces, rest) = bytes.as_chunks();
    let mut last = [0; 4];
    last[..rest.len()].copy_from_slice(rest);
    for (word, piece) in words.iter().zip(pieces.iter().chain([&last])) {
        word.store(u32::from_ne_bytes(*piece), Relaxed);
    }
}

/// The sender of a message is unknown, so nothing of its own can be reached.
impl CallerAccess for Mailbox {
    fn caller(&self) -> Caller {
        self.opener
    }

    fn read(&self, _: &mut [(u64, &mut [u8])]) -> Result<(), Failure> {
        Err(Failure::Needs(Need::Caller))
    }

    /// The call has been made by now, so it must not be asked for again.
    fn write(&self, _: &[(u64, &[u8])]) -> Result<(), Failure> {
        Err(Errno::EFAULT.into())
    }

    fn descriptor(&self, _: i32) -> Result<Option<OwnedFd>, Failure> {
        Err(Failure::Needs(Need::Caller))
    }

    fn has_fd_socket(&self) -> bool {
        false
    }

    fn is_anonymous(&self) -> bool {
        true
    }
}

#[cfg(test)]
mod tests {
    use zerocopy::FromBytes;

    use super::*;

    fn mailbox() -> Mailbox {
        let words: Vec<_> = (0..abi::mailbox::SIZE / 4)
            .map(|_| AtomicU32::new(0))
            .collect();
        Mailbox::new(Box::new(words), Caller::default())
    }

    #[test]
    fn a_message_of_any_stated_length_is_copied_within_the_page() {
        let (mailbox, mut buffer) = (mailbox(), [0; abi::mailbox::SIZE]);
        mailbox.put(b"seven b");
        assert_eq!(
            (mailbox.take(&mut buffer), &buffer[..7]),
            (7, &b"seven b"[..])
        );
        mailbox.words[LENGTH].store(u32::MAX, Relaxed);
        assert_eq!(mailbox.take(&mut buffer), CAPACITY);
        mailbox.put(&buffer[..CAPACITY]);
    }

    #[test]
    fn a_message_that_comes_as_the_mailbox_closes_is_turned_away() {
        let (mailbox, mut buffer) = (mailbox(), [0; abi::mailbox::SIZE]);
        assert!(mailbox.listen() && !mailbox.has_message());
        mailbox.state().store(POSTED, SeqCst);
        assert!(mailbox.has_message() && !mailbox.listen());
        mailbox.close();
        assert_eq!(mailbox.state().load(SeqCst), CLOSED);
        let len = mailbox.take(&mut buffer);
        assert_eq!(
            Packed::read_from_bytes(&buffer[..len]).unwrap().errno,
            need::LATER
        );
    }
}
