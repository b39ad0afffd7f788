//! Keeps the `/proc` directories of recent callers open, so that a call need not open them again.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use proxycore::{Caller, Errno, Failure};

use crate::error::cannot;
use crate::thread::Thread;

/// How many threads the cache holds. It is emptied when it is full.
const CAPACITY: usize = 128;

/// The threads that have made requests lately, by thread id.
#[derive(Default)]
pub struct ThreadCache(Mutex<HashMap<u32, Arc<Thread>>>);

impl ThreadCache {
    /// Returns the caller's thread, and opens it if it is not cached.
    pub fn get(&self, caller: Caller) -> Result<Arc<Thread>, Failure> {
        // CUSE reports 0 for a thread that has no id in the pid namespace of this process, the worker.
        if caller.tid == 0 {
            let reason =
                "the caller is outside the worker's pid namespace; start the worker in the host's";
            return Err(Failure::refused(Errno::EPERM, reason));
        }
        if let Some(thread) = self.cached(caller) {
            return Ok(thread);
        }
        let thread = Thread::open(caller.tid).map_err(cannot("find the caller in /proc"))?;
        let thread = Arc::new(thread);
        let mut threads = self.0.lock();
        if threads.len() >= CAPACITY {
            threads.clear();
        }
        threads.insert(caller.tid, Arc::clone(&thread));
        Ok(thread)
    }

    /// Returns the caller's thread only if it is cached and has not ended.
    pub fn cached(&self, caller: Caller) -> Option<Arc<Thread>> {
        let cached = self.0.lock().get(&caller.tid).cloned();
        cached.filter(|thread| thread.exists())
    }

    /// Empties the cache, which closes its descriptors.
    pub fn clear(&self) {
        self.0.lock().clear();
    }
}
