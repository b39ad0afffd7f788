//! The answers that wait for a `read` on one open file, each under a ticket.

use std::time::{Duration, Instant};

use abi::need;
use abi::tunnel::{Answer, TICKETS};
use parking_lot::Mutex;
use proxycore::Errno;
use zerocopy::IntoBytes;

/// The most room that a file's tickets may hold together. It bounds the worker's memory.
const MAX_ROOM: usize = 256 << 10;
/// An answer that has waited this long gives way to a new call. Its thread has been killed.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Answers(Mutex<Vec<Entry>>);

struct Entry {
    ticket: usize,
    room: usize,
    /// The answer and its time, once the call has ended.
    answer: Option<(Vec<u8>, Instant)>,
}

/// A place for an answer, taken before its call is made. Dropping it gives the place back.
pub(super) struct Ticket<'a> {
    answers: &'a Answers,
    number: usize,
}

impl Answers {
    pub fn reserve(&self, room: usize) -> Result<Ticket<'_>, Errno> {
        let mut entries = self.0.lock();
        let fits = entries.iter().map(|entry| entry.room).sum::<usize>() + room <= MAX_ROOM;
        let is_free = |number: &usize| entries.iter().all(|entry| entry.ticket != *number);
        let Some(number) = (1..TICKETS).find(is_free).filter(|_| fits) else {
            entries.retain(|entry| {
                entry
                    .answer
                    .as_ref()
                    .is_none_or(|(_, at)| at.elapsed() < PATIENCE)
            });
            return Err(Errno(need::LATER));
        };
        entries.push(Entry {
            ticket: number,
            room,
            answer: None,
        });
        Ok(Ticket {
            answers: self,
            number,
        })
    }

    /// `size` is the room and the ticket.
    pub fn take(&self, size: usize) -> Result<Vec<u8>, Errno> {
        let mut entries = self.0.lock();
        let is_it = |entry: &Entry| entry.room + entry.ticket == size && entry.answer.is_some();
        let index = entries.iter().position(is_it).ok_or(Errno::EINVAL)?;
        Ok(entries
            .swap_remove(index)
            .answer
            .map(|(answer, _)| answer)
            .unwrap_or_default())
    }
}

impl Ticket<'_> {
    /// Stores the answer, and returns the ticket's number.
    pub fn fill(self, mut answer: Vec<u8>) -> usize {
        let (mut entries, number) = (self.answers.0.lock(), self.number);
        if let Some(entry) = entries.iter_mut().find(|entry| entry.ticket == number) {
            // Only outputs that overlap can outgrow the frame that brought them.
            if answer.len() > entry.room {
                answer = Answer {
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
        for (room, most) in [(TICKETS, TICKETS - 1), (MAX_ROOM / 2, 2)] {
            let answers = Answers::default();
            let filled = std::iter::from_fn(|| Some(answers.reserve(room).ok()?.fill(vec![0])));
            assert_eq!(filled.take(1000).count(), most);
        }
    }
}
