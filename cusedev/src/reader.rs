//! Decides which of a node's threads reads the next CUSE request.
//!
//! Waking a thread costs as much as serving a query, and calls come in bursts. So a thread that has just answered
//! becomes the spinner: it polls the channel for a moment, and meanwhile no sleeping thread is woken. Once it has
//! found a request or given up, the next request wakes one sleeper. The spinner can poll one file's mailbox too.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

use crate::channel::CuseChannel;
use crate::mailbox::Mailbox;

/// How many reads a spin makes. It is a count and not a time, so that it lasts a few wake-ups on any machine.
const SPIN_READS: usize = 128;
/// The most spins that are cut to one read after a spin that found no request. The back-off is exponential, because
/// spinning can starve a caller on the same CPU.
const MAX_SHORT_SPINS: u32 = 32;

/// The value of `spinner` while no thread spins.
const NOBODY: u64 = u64::MAX;
const NO_DATA: EventData = EventData::new_u64(0);

/// What a thread has read into its buffer.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Taken {
    /// A CUSE request. It is in a burst if it came while this thread spun, and so from another CPU.
    Request { len: usize, is_in_burst: bool },
    /// The message from the mailbox.
    Posted { len: usize },
}

/// Shares one channel's requests among threads.
#[derive(Debug)]
pub(crate) struct RequestReader {
    channel: Arc<CuseChannel>,
    /// An epoll set that is readable when the channel is. Sleepers wait on the channel only through this set: FUSE's
    /// wake-ups name no event, and so would wake a disarmed set that held the channel itself.
    requests: OwnedFd,
    /// The epoll set on which idle threads sleep, which holds `requests` as a one-shot. Each arming wakes one thread,
    /// the one that slept last.
    sleepers: OwnedFd,
    /// The turn of the thread that spins, or [`NOBODY`]. The kernel's request id would not do: an interrupt that is
    /// sent again keeps its id, so two threads could both take themselves for the spinner.
    spinner: AtomicU64,
    /// The number of the next turn.
    turns: AtomicU64,
    /// How many more spins are cut to one read.
    short_spins: AtomicU32,
    /// Twice the number of short spins after the last empty one, or 0 after a spin that paid off.
    backoff: AtomicU32,
}

impl RequestReader {
    /// Returns a reader for the channel, which it makes non-blocking.
    pub fn new(channel: &Arc<CuseChannel>) -> io::Result<RequestReader> {
        rustix::io::ioctl_fionbio(channel, true)?;
        let (requests, sleepers) = (
            epoll::create(CreateFlags::CLOEXEC)?,
            epoll::create(CreateFlags::CLOEXEC)?,
        );
        epoll::add(&requests, channel, NO_DATA, EventFlags::IN)?;
        epoll::add(
            &sleepers,
            &requests,
            NO_DATA,
            EventFlags::IN | EventFlags::ONESHOT,
        )?;
        Ok(RequestReader {
            channel: Arc::clone(channel),
            requests,
            sleepers,
            spinner: AtomicU64::new(NOBODY),
            turns: AtomicU64::new(0),
            short_spins: AtomicU32::new(0),
            backoff: AtomicU32::new(0),
        })
    }

    /// Returns a new turn: a number that identifies one thread's work on one request.
    pub fn next_turn(&self) -> u64 {
        self.turns.fetch_add(1, Relaxed)
    }

    /// Makes the thread of this turn the spinner, unless there is one. A spinner must go on to [`RequestReader::next`]
    /// without delay, since no sleeper is woken from here on.
    pub fn claim(&self, turn: u64) {
        if (self.spinner.compare_exchange(NOBODY, turn, SeqCst, SeqCst)).is_ok() {
            // If disarming fails, a sleeper takes the next request, which is only slower.
            let _ = self.arm(EventFlags::empty());
        }
    }

    /// Whether the thread of this turn is the spinner.
    pub fn is_claimed_by(&self, turn: u64) -> bool {
        self.spinner.load(SeqCst) == turn
    }

    /// Waits for a request, with no timeout. The spinner spins before it sleeps, and also polls `mailbox`, which must be
    /// listening. After an error the next sleeper wakes and gets it too, so all threads end with the channel.
    pub fn next(
        &self,
        buffer: &mut [u8],
        is_spinner: bool,
        mailbox: Option<&Mailbox>,
    ) -> io::Result<Taken> {
        if is_spinner && let Some(taken) = self.spin(buffer, mailbox)? {
            return Ok(taken);
        }
        loop {
            let mut event = [MaybeUninit::uninit()];
            rustix::io::retry_on_intr(|| epoll::wait(&self.sleepers, &mut event, None).map(drop))?;
            let taken = self.channel.read_request(buffer);
            if let Some(len) = self.arm(EventFlags::IN).and(taken)? {
                return Ok(Taken::Request {
                    len,
                    is_in_burst: false,
                });
            }
        }
    }

    /// Polls the channel for a request, updates the back-off, and hands the channel back to the sleepers.
    fn spin(&self, buffer: &mut [u8], mailbox: Option<&Mailbox>) -> io::Result<Option<Taken>> {
        let reads = self.next_spin_length();
        let taken = (0..reads).find_map(|count| match mailbox.filter(|it| it.has_message()) {
            Some(mailbox) => Some(Ok(Taken::Posted {
                len: mailbox.take(buffer),
            })),
            None => {
                let read = self.channel.read_request(buffer).transpose()?;
                Some(read.map(|len| Taken::Request {
                    len,
                    is_in_burst: count > 0,
                }))
            }
        });
        if let Some(mailbox) = mailbox.filter(|_| !matches!(taken, Some(Ok(Taken::Posted { .. }))))
        {
            mailbox.close();
        }
        if reads > 1 {
            self.note_outcome(taken.as_ref().and_then(|taken| taken.as_ref().ok()));
        }
        let armed = self.arm(EventFlags::IN);
        self.spinner.store(NOBODY, SeqCst);
        armed.and(taken.transpose())
    }

    /// Returns how many reads the next spin makes, and counts it.
    fn next_spin_length(&self) -> usize {
        let counted =
            (self.short_spins).fetch_update(Relaxed, Relaxed, |count| count.checked_sub(1));
        if counted.is_ok() { 1 } else { SPIN_READS }
    }

    /// Updates the back-off with what a full spin has found.
    fn note_outcome(&self, taken: Option<&Taken>) {
        let backoff = match taken {
            // The request was there before the first read, which says nothing about whether spinning pays.
            Some(Taken::Request {
                is_in_burst: false, ..
            }) => return,
            Some(_) => 0,
            None => (2 * self.backoff.load(Relaxed) + 1).min(2 * MAX_SHORT_SPINS),
        };
        self.backoff.store(backoff, Relaxed);
        self.short_spins.store(backoff / 2, Relaxed);
    }

    /// Sets whether the next request wakes a sleeper: `IN` wakes one, and no events wakes none.
    fn arm(&self, events: EventFlags) -> io::Result<()> {
        let events = events | EventFlags::ONESHOT;
        Ok(epoll::modify(
            &self.sleepers,
            &self.requests,
            NO_DATA,
            events,
        )?)
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixDatagram;

    use super::*;

    /// Returns a reader, and the socket on which a test sends it requests.
    fn reader() -> (RequestReader, UnixDatagram) {
        let (kernel, server) = UnixDatagram::pair().unwrap();
        let channel = CuseChannel::over(OwnedFd::from(server).into());
        (RequestReader::new(&channel).unwrap(), kernel)
    }

    /// Counts the short spins before the next full one.
    fn short_spins(reader: &RequestReader) -> Option<usize> {
        (0..1000).position(|_| reader.next_spin_length() == SPIN_READS)
    }

    /// Whether a sleeper would be woken now. Finding that it would uses up the arming.
    fn wakes_a_sleeper(reader: &RequestReader) -> bool {
        let (mut events, no_wait) = ([MaybeUninit::uninit()], Default::default());
        let (ready, _) = epoll::wait(&reader.sleepers, &mut events, Some(&no_wait)).unwrap();
        !ready.is_empty()
    }

    #[test]
    fn empty_spins_back_off_exponentially_until_one_pays() {
        let (reader, kernel) = reader();
        for expected in [0, 1, 3, 7, 15, 31, 32, 32] {
            assert_eq!(reader.spin(&mut [0; 8], None).unwrap(), None);
            assert_eq!(short_spins(&reader), Some(expected));
        }
        // A request that was already waiting leaves the back-off as it is.
        kernel.send(b"one").unwrap();
        assert_eq!(
            reader.spin(&mut [0; 8], None).unwrap(),
            Some(Taken::Request {
                len: 3,
                is_in_burst: false
            })
        );
        assert_eq!(reader.spin(&mut [0; 8], None).unwrap(), None);
        assert_eq!(short_spins(&reader), Some(32));

        reader.note_outcome(Some(&Taken::Request {
            len: 3,
            is_in_burst: true,
        }));
        for expected in [0, 1, 3] {
            assert_eq!(reader.spin(&mut [0; 8], None).unwrap(), None);
            assert_eq!(short_spins(&reader), Some(expected));
        }
    }

    #[test]
    fn only_one_thread_spins() {
        let (reader, _kernel) = reader();
        let turns = [reader.next_turn(), reader.next_turn()];
        turns.iter().for_each(|turn| reader.claim(*turn));
        assert_eq!(turns.map(|turn| reader.is_claimed_by(turn)), [true, false]);
    }

    #[test]
    fn sleepers_are_woken_only_for_what_the_spinner_leaves() {
        let (reader, kernel) = reader();
        reader.claim(reader.next_turn());
        kernel.send(b"one").unwrap();
        kernel.send(b"second").unwrap();
        assert!(!wakes_a_sleeper(&reader));
        assert!(matches!(
            reader.next(&mut [0; 8], true, None),
            Ok(Taken::Request { len: 3, .. })
        ));
        assert!(wakes_a_sleeper(&reader));
    }
}
