//! The events node of a gVisor sandbox. Each open of it stands in for one event file of the host, such as a
//! completion channel, since gVisor cannot wait on those.
//!
//! The preload, our library in the sandbox, opens the node, names the new descriptor in a `NAME` frame, and then makes
//! the call that creates the host's file, which is bound to that open.
//!
//! The host's file is read only when the program reads. A relay that read ahead would leave `ibv_destroy_cq` waiting
//! for acknowledgements of events that the program never got.

use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, Weak};

use abi::tunnel::{EVENTS_NODE, NAME};
use parking_lot::Mutex;
use proxycore::policy::Resource;
use proxycore::{Caller, Errno, Failure, GrantState, Programs, Token, Watch};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::frame::parse;
use crate::reply::errno_of;
use crate::{CuseNode, Reply, Waker, Write};

/// How many event files a sandbox may have for each file that its limit `open_files` allows.
const PER_OPEN_FILE: u64 = 4;

/// The secret token that identifies a program, and that program's descriptor for an event file.
type DescriptorId = (Token, i32);

/// The events node of a grant, the set of devices that a sandbox was given. Its clones are the same node.
#[derive(Clone)]
pub struct EventsNode(Arc<EventRegistry>);

/// The state of an [`EventsNode`].
struct EventRegistry {
    grant: Arc<GrantState>,
    /// How many event files are open.
    open: AtomicU64,
    /// The files that have been named, among which a call finds the one to bind. An entry stays until its file is
    /// closed or its number is named again.
    unbound: Mutex<HashMap<DescriptorId, Weak<EventFile>>>,
}

/// One open of the events node.
pub struct EventFile {
    registry: Arc<EventRegistry>,
    /// The program's descriptor for this file, from its `NAME` frame.
    name: OnceLock<DescriptorId>,
    /// The host's event file once it is bound, and the watch that calls `waker` when it is readable.
    host: OnceLock<(OwnedFd, Watch)>,
    /// Wakes whoever last slept in `poll` on this file.
    waker: Arc<Mutex<Option<Waker>>>,
}

impl EventsNode {
    /// Returns a node whose opens are limited by the grant's `open_files`.
    pub fn new(grant: &Arc<GrantState>) -> EventsNode {
        EventsNode(Arc::new(EventRegistry {
            grant: Arc::clone(grant),
            open: AtomicU64::new(0),
            unbound: Mutex::default(),
        }))
    }

    /// Returns the file that a program has under this descriptor, if it is not bound yet.
    pub(super) fn unbound(&self, token: Token, number: i32) -> Option<Arc<EventFile>> {
        if number < 0 {
            return None;
        }
        let file = self.0.unbound.lock().get(&(token, number)).cloned();
        file?.upgrade().filter(|file| file.host.get().is_none())
    }
}

impl EventFile {
    /// Makes this file stand in for `host`. Fails with `EBUSY` if it is already bound.
    pub(super) fn bind(&self, host: OwnedFd, programs: &dyn Programs) -> Result<(), Failure> {
        // The host's file never blocks. If the program's descriptor does, gVisor does the waiting.
        rustix::io::ioctl_fionbio(&host, true).map_err(|errno| Errno(errno.raw_os_error()))?;
        let waker = Arc::clone(&self.waker);
        let wake = move || waker.lock().clone().iter().for_each(Waker::wake);
        let watch = programs.watch_file(host.as_fd(), Arc::new(wake))?;
        Ok(self.host.set((host, watch)).map_err(|_| Errno::EBUSY)?)
    }
}

impl Drop for EventFile {
    fn drop(&mut self) {
        self.registry.open.fetch_sub(1, Ordering::Relaxed);
        if let Some(name) = self.name.get() {
            let mut unbound = self.registry.unbound.lock();
            // The program may have opened another file under the same number.
            if unbound
                .get(name)
                .is_some_and(|file| file.strong_count() == 0)
            {
                unbound.remove(name);
            }
        }
    }
}

impl CuseNode for EventsNode {
    type File = Arc<EventFile>;

    const REPLIES_LAST: bool = true;
    const IGNORES_READERS: bool = true;

    fn open(&self, caller: Caller) -> Result<Arc<EventFile>, Errno> {
        let (count, grant) = (self.0.open.fetch_add(1, Ordering::Relaxed), &self.0.grant);
        let file = Arc::new(EventFile {
            registry: Arc::clone(&self.0),
            name: OnceLock::new(),
            host: OnceLock::new(),
            waker: Arc::default(),
        });
        let limit = grant
            .budget
            .limits()
            .in_force(Resource::OpenFiles)
            .unwrap_or(0)
            * PER_OPEN_FILE;
        if count < limit {
            return Ok(file);
        }
        let reason = format!(
            "{limit} event files are open, which is {PER_OPEN_FILE} for each of open_files; raise that under [limits] in the policy"
        );
        let failure = Failure::refused(Errno::EMFILE, reason);
        grant.report(caller, EVENTS_NODE, "open", &failure);
        Err(errno_of(&failure))
    }

    fn write(&self, file: &Arc<EventFile>, write: Write<'_>, reply: Reply) {
        let request = parse(write.bytes)
            .ok()
            .filter(|request| request.frame.kind == NAME);
        let name = request.map(|request| (request.token, request.frame.event_file));
        match name.filter(|name| file.name.set(*name).is_ok()) {
            Some(name) => {
                self.0.unbound.lock().insert(name, Arc::downgrade(file));
                reply.written(write.bytes.len());
            }
            None => reply.error(Errno::EINVAL),
        }
    }

    fn read(&self, file: &Arc<EventFile>, size: usize, reply: Reply) {
        let Some((host, _)) = file.host.get() else {
            return reply.error(Errno::EINVAL);
        };
        let mut event = vec![0; size.min(abi::tunnel::MAX_LEN)];
        match rustix::io::read(host, &mut event) {
            Ok(len) => reply.bytes(&event[..len]),
            Err(errno) => reply.error(Errno(errno.raw_os_error())),
        }
    }

    fn poll(&self, file: &Arc<EventFile>, waker: Option<Waker>) -> i16 {
        if waker.is_some() {
            *file.waker.lock() = waker;
        }
        file.host.get().map_or(0, |(host, _)| {
            let mut polled = [PollFd::new(host, PollFlags::IN | PollFlags::RDNORM)];
            let _ = poll(&mut polled, Some(&Timespec::default()));
            polled[0].revents().bits().cast_signed()
        })
    }
}

/// The event files that calls on one open node have created, by their programs' descriptors. A later call names one
/// by that descriptor, as when a CQ is given a completion channel.
#[derive(Default)]
pub(super) struct BoundEventFiles(Mutex<Vec<(DescriptorId, Weak<EventFile>)>>);

impl BoundEventFiles {
    /// Records a file, and forgets those that are closed or had the same descriptor.
    pub fn add(&self, token: Token, number: i32, file: &Arc<EventFile>) {
        let mut files = self.0.lock();
        files.retain(|(name, file)| file.strong_count() > 0 && *name != (token, number));
        files.push(((token, number), Arc::downgrade(file)));
    }

    /// Duplicates the host's file behind a program's descriptor. A fork has a new token but its parent's descriptors,
    /// so another program's file with that number is used if this program has none.
    pub fn copy_of(&self, token: Token, number: i32) -> Result<OwnedFd, Failure> {
        let files = self.0.lock();
        let numbered = files
            .iter()
            .filter(|((_, known), file)| *known == number && file.strong_count() > 0);
        let best = numbered.max_by_key(|((owner, _), _)| *owner == token);
        let file = best.and_then(|(_, file)| file.upgrade());
        let Some((host, _)) = file.as_ref().and_then(|file| file.host.get()) else {
            let reason = format!(
                "descriptor {number} is no event file of this context, and gVisor can pass the host no other; \
                register host memory in place of a dma-buf"
            );
            return Err(Failure::refused(Errno::EBADF, reason));
        };
        Ok(host.try_clone().map_err(Errno::from)?)
    }
}
