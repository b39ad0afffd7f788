//! One thread that waits, with epoll, for all the event files that are open on the host for a sandbox, and runs their
//! callbacks.

use std::collections::HashMap;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use proxycore::{Failure, OnReady, Watch};
use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

use crate::error::cannot;

/// Calls back when a host file, such as a completion channel or an rdma_cm file, has a new event.
pub struct EventWatcher {
    epoll: OwnedFd,
    /// The callbacks, by the key that epoll reports for their file.
    callbacks: Mutex<HashMap<u64, OnReady>>,
    next_key: AtomicU64,
}

/// Removes a callback when dropped. The kernel removes the file from the epoll set when it is closed.
struct Registration(Arc<EventWatcher>, u64);

impl Drop for Registration {
    fn drop(&mut self) {
        self.0.callbacks.lock().remove(&self.1);
    }
}

impl EventWatcher {
    pub(crate) fn new() -> io::Result<Arc<EventWatcher>> {
        Ok(Arc::new(EventWatcher {
            epoll: epoll::create(CreateFlags::CLOEXEC)?,
            callbacks: Mutex::default(),
            next_key: AtomicU64::new(0),
        }))
    }

    /// Has `on_ready` called at each new event of `file`, until the result is dropped.
    pub(crate) fn watch(
        self: &Arc<Self>,
        file: BorrowedFd<'_>,
        on_ready: OnReady,
    ) -> Result<Watch, Failure> {
        self.watch_for(EventFlags::IN, file, on_ready)
    }

    /// Has `on_ready` called when `file` gets one of `events`, until the result is dropped.
    pub(crate) fn watch_for(
        self: &Arc<Self>,
        events: EventFlags,
        file: BorrowedFd<'_>,
        on_ready: OnReady,
    ) -> Result<Watch, Failure> {
        let key = self.next_key.fetch_add(1, Ordering::Relaxed);
        self.callbacks.lock().insert(key, on_ready);
        let registration = Registration(Arc::clone(self), key);
        let flags = events | EventFlags::ET;
        epoll::add(&self.epoll, file, EventData::new_u64(key), flags)
            .map_err(cannot("watch an event file"))?;
        Ok(Box::new(registration))
    }

    /// Starts the thread that runs the callbacks. It lasts as long as the process.
    pub fn start(self: Arc<EventWatcher>) -> io::Result<()> {
        let thread = common::threads::small_thread("events", 256);
        thread.spawn(move || self.run()).map(drop)
    }

    fn run(&self) {
        let mut events = Vec::with_capacity(16);
        loop {
            rustix::io::retry_on_intr(|| {
                epoll::wait(&self.epoll, spare_capacity(&mut events), None)
            })
            .expect("waiting on our own epoll cannot fail");
            for event in events.drain(..) {
                let callback = self.callbacks.lock().get(&event.data.u64()).cloned();
                if let Some(callback) = callback {
                    callback();
                }
            }
        }
    }
}
