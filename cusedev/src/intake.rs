//! Decides which of a node's threads reads its next request.
//!
//! Waking a thread costs as much as a query, and calls come in bursts. So the thread that has just answered
//! watches for a moment, and the others are woken only while it is busy or has given up.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

use crate::Channel;

/// How often a watcher looks. A count, so that it is a few wake-ups' worth of time on any machine.
const LOOKS: usize = 128;
/// Watching in vain may have kept the caller from this CPU. Each time, more chances are passed up.
const MOST_PASSED_UP: u32 = 32;

const NOBODY: u64 = u64::MAX;
const NO_DATA: EventData = EventData::new_u64(0);

#[derive(Debug)]
pub(crate) struct Intake {
    channel: Arc<Channel>,
    /// Readable when the channel is. FUSE does not say why it wakes, and so would wake a disarmed set too.
    requests: OwnedFd,
    /// Idle threads sleep here, and the last to come is woken first. It fires once for each arming.
    sleepers: OwnedFd,
    /// The turn that the watcher served last. It is no number of the kernel's: an interrupt that is sent again
    /// keeps its own, so two threads would both think that they watch.
    watcher: AtomicU64,
    turns: AtomicU64,
    to_pass_up: AtomicU32,
    penalty: AtomicU32,
}

impl Intake {
    pub fn new(channel: &Arc<Channel>) -> io::Result<Intake> {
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
        Ok(Intake {
            channel: Arc::clone(channel),
            requests,
            sleepers,
            watcher: AtomicU64::new(NOBODY),
            turns: AtomicU64::new(0),
            to_pass_up: AtomicU32::new(0),
            penalty: AtomicU32::new(0),
        })
    }

    /// Names one thread's work on one request.
    pub fn next_turn(&self) -> u64 {
        self.turns.fetch_add(1, Relaxed)
    }

    /// Makes the thread whose turn this is the watcher, unless there is one. It must go on to
    /// [`Intake::next`] without delay: from here on no sleeper is woken.
    pub fn claim(&self, turn: u64) {
        let passes_up = self
            .to_pass_up
            .fetch_update(Relaxed, Relaxed, |count| count.checked_sub(1));
        if passes_up.is_err()
            && self
                .watcher
                .compare_exchange(NOBODY, turn, SeqCst, SeqCst)
                .is_ok()
        {
            // If this fails, a sleeper takes the request.
            let _ = self.arm(EventFlags::empty());
        }
    }

    pub fn is_claimed_by(&self, turn: u64) -> bool {
        self.watcher.load(SeqCst) == turn
    }

    /// Waits for a request and returns its length. After an error, the next sleeper wakes and gets it too.
    pub fn next(&self, buffer: &mut [u8], is_watcher: bool) -> io::Result<usize> {
        if is_watcher && let Some(len) = self.watch(buffer)? {
            return Ok(len);
        }
        loop {
            let mut event = [MaybeUninit::uninit()];
            rustix::io::retry_on_intr(|| epoll::wait(&self.sleepers, &mut event, None).map(drop))?;
            let taken = self.channel.take(buffer);
            if let Some(len) = self.arm(EventFlags::IN).and(taken)? {
                return Ok(len);
            }
        }
    }

    fn watch(&self, buffer: &mut [u8]) -> io::Result<Option<usize>> {
        let taken = (0..LOOKS).find_map(|_| self.channel.take(buffer).transpose());
        let penalty = match taken {
            Some(_) => 0,
            None => (2 * self.penalty.load(Relaxed) + 1).min(2 * MOST_PASSED_UP),
        };
        self.penalty.store(penalty, Relaxed);
        self.to_pass_up.store(penalty / 2, Relaxed);
        let armed = self.arm(EventFlags::IN);
        self.watcher.store(NOBODY, SeqCst);
        armed.and(taken.transpose())
    }

    /// With `IN`, the next request wakes one sleeper. With no events, none does.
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
