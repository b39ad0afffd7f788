//! The writes that have not been answered. One that waits for an event holds no thread.

use std::collections::{BTreeMap, HashMap};
use std::time::Instant;

use parking_lot::Mutex;
use proxycore::Caller;
use proxycore::cm::Command;

use crate::Reply;

pub struct Request {
    pub caller: Caller,
    pub command: Command,
    pub may_wait: bool,
    /// The length of the write, or `None` if it came as an ioctl.
    pub count: Option<usize>,
    pub started: Instant,
    pub reply: Reply,
}

#[derive(Default)]
pub struct Waiting(Mutex<Requests>);

#[derive(Default)]
struct Requests {
    /// By the kernel's number for the request.
    unanswered: HashMap<u64, Unanswered>,
    /// By file, and then oldest first.
    parked: BTreeMap<(u64, u64), Request>,
}

struct Unanswered {
    file: u64,
    is_interrupted: bool,
}

impl Waiting {
    pub fn begin(&self, file: u64, unique: u64) {
        let request = Unanswered {
            file,
            is_interrupted: false,
        };
        self.0.lock().unanswered.insert(unique, request);
    }

    pub fn end(&self, unique: u64) {
        self.0.lock().unanswered.remove(&unique);
    }

    /// Gives the request back if its caller has had a signal.
    pub fn park(&self, request: Request) -> Option<Request> {
        let (requests, unique) = (&mut *self.0.lock(), request.reply.unique());
        match requests.unanswered.get(&unique) {
            Some(known) if !known.is_interrupted => {
                requests.parked.insert((known.file, unique), request)
            }
            _ => Some(request),
        }
    }

    pub fn resume(&self, file: u64) -> Option<Request> {
        let parked = &mut self.0.lock().parked;
        let oldest = *parked.range((file, 0)..=(file, u64::MAX)).next()?.0;
        parked.remove(&oldest)
    }

    /// `None` if the request has not begun, or has ended. Else the request, if it was parked.
    pub fn interrupt(&self, unique: u64) -> Option<Option<Request>> {
        let requests = &mut *self.0.lock();
        let known = requests.unanswered.get_mut(&unique)?;
        known.is_interrupted = true;
        Some(requests.parked.remove(&(known.file, unique)))
    }
}
