//! The answers that wait for a `read` on one open file. Under gVisor the preload, our library in the sandbox, writes
//! each call to a node as a frame and then reads its answer (`abi::tunnel`).
//!
//! Each has a ticket, a small number that the frame's `write` returns. The preload adds it to the size of its `read`,
//! which tells that thread's answer from those of others.

use std::time::{Duration, Instant};

use abi::need;
use abi::tunnel::{AnswerHeader, IN_SLOT};
use parking_lot::Mutex;
use proxycore::Errno;
use zerocopy::IntoBytes;

/// The most bytes that a file's tickets may reserve together, which bounds this process's memory.
const MAX_ROOM: usize = 256 << 10;
/// How long an answer is kept once a new call needs its place. By then its thread is taken to have been killed.
const UNREAD_TIMEOUT: Duration = Duration::from_secs(10);

/// The tickets of one open file that are in use.
#[derive(Default)]
pub(super) struct Answers(Mutex<Vec<Reservation>>);

/// One ticket that is in use.
struct Reservation {
    ticket: usize,
    /// The most bytes that the answer may have.
    room: usize,
    /// The answer and when it was stored, once the call has ended.
    answer: Option<(Vec<u8>, Instant)>,
}

/// A place for an answer, reserved before its call is made. Dropping it unfilled frees the place.
pub(super) struct Ticket<'a> {
    answers: &'a Answers,
    number: usize,
}

impl Answers {
    /// Reserves a place for an answer of up to `room` bytes. If there is none, it discards the answers that have
    /// timed out and fails with `need::LATER`, so that the preload tries again.
    pub fn reserve(&self, room: usize) -> Result<Ticket<'_>, Errno> {
        let mut entries = self.0.lock();
        let fits = entries.iter().map(|entry| entry.room).sum::<usize>() + room <= MAX_ROOM;
        let is_free = |number: &usize| entries.iter().all(|entry| entry.ticket != *number);
        let Some(number) = (1..IN_SLOT).find(is_free).filter(|_| fits) else {
            let is_recent = |(_, at): &(_, Instant)| at.elapsed() < UNREAD_TIMEOUT;
            entries.retain(|entry| entry.answer.as_ref().is_none_or(is_recent));
            return Err(Errno(need::LATER));
        };
        entries.push(Reservation {
            ticket: number,
            room,
            answer: None,
        });
        Ok(Ticket {
            answers: self,
            number,
        })
    }

    /// Removes and returns the answer whose room and ticket add up to `size`.
    pub fn take(&self, size: usize) -> Result<Vec<u8>, Errno> {
        let mut entries = self.0.lock();
        let matches =
            |entry: &Reservation| entry.room + entry.ticket == size && entry.answer.is_some();
        let index = entries.iter().position(matches).ok_or(Errno::EINVAL)?;
        let (answer, _) = entries.swap_remove(index).answer.ok_or(Errno::EINVAL)?;
        Ok(answer)
    }
}

impl Ticket<'_> {
    /// Stores the answer, and returns the ticket's number.
    pub fn fill(self, mut answer: Vec<u8>) -> usize {
        let (mut entries, number) = (self.answers.0.lock(), self.number);
        if let Some(entry) = entries.iter_mut().find(|entry| entry.ticket == number) {
            // An answer outgrows its room only if the call's outputs overlap, and such a call fails.
            if answer.len() > entry.room {
                answer = AnswerHeader {
                    errno: libc::EINVAL,
                    regions: 0,
                }
                .as_bytes()
                .to_vec();
            }
            entry.answer = Some((answer, Instant::now()));
        }
        std::mem::forget(self);
        number
    }
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        self.answers
            .0
            .lock()
            .retain(|entry| entry.ticket != self.number);
    }
}

#[cfg(test)]
mod tests {
    use abi::tunnel::TICKETS;

    use super::*;

    #[test]
    fn each_reader_gets_its_own_answer_once() {
        let answers = Answers::default();
        let [first, second] = [(); 2].map(|()| answers.reserve(TICKETS).unwrap());
        let (second, first) = (second.fill(vec![2]), first.fill(vec![1]));
        assert_eq!(answers.take(TICKETS + first), Ok(vec![1]));
        assert_eq!(answers.take(TICKETS + first), Err(Errno::EINVAL));
        assert_eq!(answers.take(TICKETS + second), Ok(vec![2]));
    }

    #[test]
    fn unread_answers_are_bounded_in_number_and_in_size() {
        for (room, most) in [(TICKETS, IN_SLOT - 1), (MAX_ROOM / 2, 2)] {
            let answers = Answers::default();
            let filled = std::iter::from_fn(|| Some(answers.reserve(room).ok()?.fill(vec![0])));
            assert_eq!(filled.take(1000).count(), most);
        }
    }
}
