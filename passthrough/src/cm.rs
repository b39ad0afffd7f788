//! The host's rdma_cm node, and the files that are opened on it for a sandbox.
//!
//! The kernel takes a write only from a thread that has the opener's own `struct cred`, not an equal one.
//! So all threads that open or use these files must descend from one thread, with no change of
//! capabilities in between. Entering a network namespace is no such change.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use proxycore::cm::{CmCommand, CmHost, CmHostFile, CmKind};
use proxycore::{Caller, Errno, Failure, OnReady, Watch};
use rustix::fs::{AtFlags, CWD, FileType, OFlags, StatxFlags, fcntl_setfl, statx};

use crate::error::{cannot, errno_of};
use crate::node;
use crate::processes::Processes;
use crate::sys::rdma::cm_call;

/// The host's `/dev/infiniband/rdma_cm`.
pub struct HostCm {
    path: PathBuf,
    /// The node's `st_rdev`.
    number: u64,
    processes: Arc<Processes>,
}

impl HostCm {
    /// Describes the node at `path`, whose device number is `number`. Fails if it cannot be opened.
    pub fn new(path: PathBuf, number: u64, processes: &Arc<Processes>) -> io::Result<HostCm> {
        node::open_privately(&path, number)?;
        Ok(HostCm {
            path,
            number,
            processes: Arc::clone(processes),
        })
    }
}

impl CmHost for HostCm {
    fn open(&self) -> Result<Arc<dyn CmHostFile>, Failure> {
        let file = node::open_privately(&self.path, self.number)
            .map_err(cannot("open the host's rdma_cm"))?;
        fcntl_setfl(&file, OFlags::NONBLOCK).map_err(cannot("make rdma_cm non-blocking"))?;
        Ok(Arc::new(OpenCm {
            file,
            processes: Arc::clone(&self.processes),
            watch: OnceLock::new(),
        }))
    }
}

/// One open, non-blocking file of a [`HostCm`].
struct OpenCm {
    file: OwnedFd,
    processes: Arc<Processes>,
    /// Keeps the file's event callback registered.
    watch: OnceLock<Watch>,
}

impl CmHostFile for OpenCm {
    fn call(&self, caller: Caller, command: &mut CmCommand) -> Result<(), Failure> {
        let kind = command.kind();
        let mut write = || cm_call(self.file.as_fd(), command);
        let result = match kind {
            // An id belongs for good to the network namespace of the thread that creates it.
            CmKind::Create => self.processes.in_network_of(caller, write)?,
            _ => write(),
        };
        result.map_err(|error| errno_of(error).into())
    }

    fn descriptor(&self) -> i32 {
        self.file.as_raw_fd()
    }

    fn watch(&self, on_event: OnReady) -> Result<(), Failure> {
        let watch = self.processes.watcher.watch(self.file.as_fd(), on_event)?;
        let _ = self.watch.set(watch);
        Ok(())
    }
}

/// Returns the major and minor number of the character device that a caller's descriptor has open, or `None`
/// for another kind of file.
///
/// This takes no copy of the descriptor: it may be of a node that this process serves, and closing the last copy would
/// then wait for this process's own answer.
pub fn device_behind(caller: Caller, descriptor: i32) -> Result<Option<(u32, u32)>, Errno> {
    let path = format!("/proc/{}/fd/{descriptor}", caller.tid);
    // The file may be on a file system that the untrusted sandbox serves, so only cached attributes are read.
    let status = statx(CWD, path, AtFlags::STATX_DONT_SYNC, StatxFlags::TYPE).map_err(errno_of)?;
    let is_device = FileType::from_raw_mode(status.stx_mode.into()) == FileType::CharacterDevice;
    Ok(is_device.then_some((status.stx_rdev_major, status.stx_rdev_minor)))
}
