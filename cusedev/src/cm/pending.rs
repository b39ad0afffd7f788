//! The rdma_cm requests that have not been answered. One that waits for an event is parked here, and holds no thread.

use std::collections::{BTreeMap, HashMap};
use std::time::Instant;

use parking_lot::Mutex;
use proxycore::Caller;
use proxycore::cm::CmCommand;

use crate::Reply;
use crate::packed::PackedCall;

/// The form in which a command came.
pub enum Form {
    /// A `write` of this length.
    Write(usize),
    /// An ioctl of the preload, our library in the sandbox, with a copy of the memory that takes the response.
    Packed(Box<PackedCall>),
}

/// A decoded command, with what is needed to answer it later.
pub struct CmRequest {
    pub caller: Caller,
    pub command: CmCommand,
    /// Whether it is a blocking `GET_EVENT`, which is parked if there is no event.
    pub may_wait: bool,
    /// How the command came, and so how it is answered.
    pub form: Form,
    /// When the request arrived, for the statistics.
    pub started: Instant,
    pub reply: Reply,
}

/// The unanswered requests of all of a node's open files. A request is known by the kernel's id for it, `unique`.
#[derive(Default)]
pub struct PendingRequests(Mutex<Tables>);

#[derive(Default)]
struct Tables {
    /// Every request between `begin` and `end`, by its id.
    unanswered: HashMap<u64, Unanswered>,
    /// The requests that wait for an event, by file and then by id, which puts the oldest first.
    parked: BTreeMap<(u64, u64), CmRequest>,
}

/// What an interrupt needs to know of a request, which may be running or parked.
struct Unanswered {
    file: u64,
    is_interrupted: bool,
}

impl PendingRequests {
    /// Records that a request on `file` has started.
    pub fn begin(&self, file: u64, unique: u64) {
        let request = Unanswered {
            file,
            is_interrupted: false,
        };
        self.0.lock().unanswered.insert(unique, request);
    }

    /// Forgets a request that is about to be answered.
    pub fn end(&self, unique: u64) {
        self.0.lock().unanswered.remove(&unique);
    }

    /// Parks a request until an event comes. Returns it instead if its caller has already had a signal.
    pub fn park(&self, request: CmRequest) -> Option<CmRequest> {
        let (requests, unique) = (&mut *self.0.lock(), request.reply.unique());
        match requests.unanswered.get(&unique) {
            Some(known) if !known.is_interrupted => {
                requests.parked.insert((known.file, unique), request)
            }
            _ => Some(request),
        }
    }

    /// Takes the oldest parked request of a file.
    pub fn resume(&self, file: u64) -> Option<CmRequest> {
        let parked = &mut self.0.lock().parked;
        let oldest = *parked.range((file, 0)..=(file, u64::MAX)).next()?.0;
        parked.remove(&oldest)
    }

    /// Marks a request as interrupted. Returns `None` if it has not begun or has ended, `Some(None)` if it is
    /// running, and the request itself if it was parked.
    pub fn interrupt(&self, unique: u64) -> Option<Option<CmRequest>> {
        let requests = &mut *self.0.lock();
        let known = requests.unanswered.get_mut(&unique)?;
        known.is_interrupted = true;
        Some(requests.parked.remove(&(known.file, unique)))
    }
}
