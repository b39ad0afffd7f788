//! The one thread that waits for the event files of a grant.

use std::collections::HashMap;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use proxycore::{Failure, OnReady, Watch};
use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

use crate::trouble;

pub struct Watcher {
    epoll: OwnedFd,
    callbacks: Mutex<HashMap<u64, OnReady>>,
    next_key: AtomicU64,
}

/// Removes a callback when dropped. The kernel takes the file out of the set when it is closed.
struct Registration(Arc<Watcher>, u64);

impl Drop for Registration {
    fn drop(&mut self) {
        self.0.callbacks.lock().remove(&self.1);
    }
}

impl Watcher {
    pub(crate) fn new() -> io::Result<Arc<Watcher>> {
        Ok(Arc::new(Watcher {
            epoll: epoll::create(CreateFlags::CLOEXEC)?,
            callbacks: Mutex::default(),
            next_key: AtomicU64::new(0),
        }))
    }

    /// Has `on_ready` called at each new event of the file, once the thread is started.
    pub(crate) fn watch(
        self: &Arc<Self>,
        file: BorrowedFd<'_>,
        on_ready: OnReady,
    ) -> Result<Watch, Failure> {
        let key = self.next_key.fetch_add(1, Ordering::Relaxed);
        self.callbacks.lock().insert(key, on_ready);
        let registration = Registration(Arc::clone(self), key);
        let flags = EventFlags::IN | EventFlags::ET;
        epoll::add(&self.epoll, file, EventData::new_u64(key), flags)
            .map_err(trouble("watch an event file"))?;
        Ok(Box::new(registration))
    }

    pub fn start(self: Arc<Watcher>) -> io::Result<()> {
        let thread = std::thread::Builder::new().name("events".to_owned());
        thread
            .stack_size(256 << 10)
            .spawn(move || self.run())
            .map(drop)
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
