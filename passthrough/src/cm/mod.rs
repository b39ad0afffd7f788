//! The host's rdma_cm node.
//!
//! The kernel takes a write only from a thread that shares the opener's very credentials, not equal ones.
//! So all threads that open or use these files must descend from one thread, with no change of
//! capabilities in between. Entering a network namespace is no such change.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use proxycore::cm::{Command, Host, HostFile, Kind};
use proxycore::{Caller, Errno, Failure};
use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::fs::{AtFlags, CWD, FileType, OFlags, StatxFlags, fcntl_setfl, statx};

use crate::{Processes, errno_of, node, trouble};

pub struct HostCm {
    path: PathBuf,
    /// The node's `st_rdev`.
    number: u64,
    processes: Arc<Processes>,
    watcher: Arc<Watcher>,
}

impl HostCm {
    /// Fails if the node cannot be opened. Events are noticed once the watcher is started.
    pub fn new(
        path: PathBuf,
        number: u64,
        processes: &Arc<Processes>,
    ) -> io::Result<(HostCm, Arc<Watcher>)> {
        node::open_privately(&path, number)?;
        let watcher = Arc::new(Watcher {
            epoll: epoll::create(CreateFlags::CLOEXEC)?,
            callbacks: Mutex::default(),
            next_key: AtomicU64::new(0),
        });
        let host = HostCm {
            path,
            number,
            processes: Arc::clone(processes),
            watcher: Arc::clone(&watcher),
        };
        Ok((host, watcher))
    }
}

impl Host for HostCm {
    fn open(&self) -> Result<Arc<dyn HostFile>, Failure> {
        let file = node::open_privately(&self.path, self.number)
            .map_err(trouble("open the host's rdma_cm"))?;
        fcntl_setfl(&file, OFlags::NONBLOCK).map_err(trouble("make rdma_cm non-blocking"))?;
        Ok(Arc::new(OpenCm {
            file,
            key: self.watcher.next_key.fetch_add(1, Ordering::Relaxed),
            processes: Arc::clone(&self.processes),
            watcher: Arc::clone(&self.watcher),
        }))
    }
}

struct OpenCm {
    file: OwnedFd,
    key: u64,
    processes: Arc<Processes>,
    watcher: Arc<Watcher>,
}

impl HostFile for OpenCm {
    fn call(&self, caller: Caller, command: &mut Command) -> Result<(), Failure> {
        // The kernel writes the response into `command`, which stays borrowed until it has.
        let request = command.request();
        let write = || rustix::io::write(&self.file, &request);
        let result = match command.kind() {
            Kind::Create => self.processes.in_network_of(caller, write)?,
            _ => write(),
        };
        result.map(drop).map_err(|error| errno_of(error).into())
    }

    fn descriptor(&self) -> i32 {
        self.file.as_raw_fd()
    }

    fn watch(&self, on_event: Callback) -> Result<(), Failure> {
        self.watcher.callbacks.lock().insert(self.key, on_event);
        let (key, flags) = (
            EventData::new_u64(self.key),
            EventFlags::IN | EventFlags::ET,
        );
        epoll::add(&self.watcher.epoll, &self.file, key, flags).map_err(trouble("watch rdma_cm"))
    }
}

impl Drop for OpenCm {
    fn drop(&mut self) {
        self.watcher.callbacks.lock().remove(&self.key);
    }
}

type Callback = Arc<dyn Fn() + Send + Sync>;

/// The one thread that waits for the events of all of a grant's files.
pub struct Watcher {
    epoll: OwnedFd,
    callbacks: Mutex<HashMap<u64, Callback>>,
    next_key: AtomicU64,
}

impl Watcher {
    pub fn start(self: Arc<Watcher>) -> io::Result<()> {
        let thread = std::thread::Builder::new().name("cm-events".to_owned());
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

/// The major and minor number of the character device that a caller's descriptor has open.
///
/// This takes no copy of it: a worker that closed one of its own nodes would wait for itself.
pub fn device_behind(caller: Caller, descriptor: i32) -> Result<Option<(u32, u32)>, Errno> {
    let path = format!("/proc/{}/fd/{descriptor}", caller.tid);
    // The file may be on a file system that the tenant serves.
    let status = statx(CWD, path, AtFlags::STATX_DONT_SYNC, StatxFlags::TYPE).map_err(errno_of)?;
    let is_device = FileType::from_raw_mode(status.stx_mode.into()) == FileType::CharacterDevice;
    Ok(is_device.then_some((status.stx_rdev_major, status.stx_rdev_minor)))
}
