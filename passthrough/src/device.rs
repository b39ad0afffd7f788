//! One uverbs node of the host (`/dev/infiniband/uverbsN`), and the files that are opened on it for a sandbox.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use proxycore::doorbells::{RingerStart, RunningRinger};
use proxycore::schema::{Driver, methods};
use proxycore::{Call, Caller, Charges, Errno, Failure, HostFile, MmapArgs, UverbsHost};

use crate::lingering::LivenessLock;
use crate::processes::Processes;
use crate::shared_file::SharedFile;
use crate::sys::rdma::call_unknown_method;
use crate::{direct, node};

/// The host's uverbs node of a device that the sandbox was granted.
pub struct HostDevice {
    path: PathBuf,
    /// The node's `st_rdev`.
    number: u64,
    /// Whether the granted device is still the one that has this node.
    is_present: Box<dyn Fn() -> bool + Send + Sync>,
    processes: Arc<Processes>,
    /// An open of the node that makes no call, through which every [`LivenessLock`] is tested. It is closed
    /// with the last of those.
    probe: Mutex<Weak<OwnedFd>>,
}

impl HostDevice {
    /// Describes the node at `path`, whose device number is `number`, without opening it. `is_present` must
    /// tell whether the granted device still has that node.
    pub fn new(
        path: PathBuf,
        number: u64,
        is_present: impl Fn() -> bool + Send + Sync + 'static,
        processes: &Arc<Processes>,
    ) -> HostDevice {
        HostDevice {
            path,
            number,
            is_present: Box::new(is_present),
            processes: Arc::clone(processes),
            probe: Mutex::default(),
        }
    }

    /// Opens the node, and takes the lock that shows when the kernel has freed the new file.
    fn open_with_lock(&self) -> io::Result<(OwnedFd, LivenessLock)> {
        node::with_private_mount(&self.path, self.number, |open| {
            let (file, mut known) = (open()?, self.probe.lock());
            let probe = match known.upgrade() {
                Some(probe) => probe,
                None => Arc::new(open()?),
            };
            *known = Arc::downgrade(&probe);
            let lock = LivenessLock::new(file.as_fd(), probe)?;
            Ok((file, lock))
        })
    }
}

/// Finds the `rdma_driver_id` of the uverbs node at `path`, whose device number is `number`, without netlink.
///
/// Each id is tried with a method that does not exist. The kernel checks the id first, so only the right id
/// gives `EPROTONOSUPPORT`.
pub fn driver_id(path: &Path, number: u64) -> io::Result<u32> {
    let file = node::open_privately(path, number)?;
    let accepts = |id: &u32| {
        let answer = call_unknown_method(file.as_fd(), *id);
        answer.is_err_and(|error| error.raw_os_error() == Some(libc::EPROTONOSUPPORT))
    };
    // The kernel's ids are small, so this range covers them all.
    (0..256)
        .find(accepts)
        .ok_or_else(|| io::Error::other("it does not answer the verbs ioctl"))
}

impl UverbsHost for HostDevice {
    fn open(&self, caller: Caller) -> Result<Box<dyn HostFile>, Failure> {
        // In RDMA's exclusive namespace mode the kernel asks whether the opener's network namespace has the device.
        let opened = self
            .processes
            .in_network_of(caller, || self.open_with_lock())?;
        // This is checked after the open, so that another device cannot take over the node in between.
        if !(self.is_present)() {
            return Err(Failure::refused(
                Errno::ENODEV,
                "the device has been removed from the host",
            ));
        }
        let (file, lock) = opened.map_err(|error| {
            let reason = match error.raw_os_error() {
                Some(libc::EPERM) => {
                    "the device belongs to another network namespace; move it with `rdma dev set NAME netns NS`".to_owned()
                }
                _ => format!("cannot open {}: {error}", self.path.display()),
            };
            Failure::refused(error.into(), reason)
        })?;
        Ok(Box::new(OpenDevice {
            shared: self.processes.share(file),
            lock,
            processes: Arc::clone(&self.processes),
        }))
    }
}

/// One open file of a [`HostDevice`].
struct OpenDevice {
    shared: SharedFile,
    lock: LivenessLock,
    processes: Arc<Processes>,
}

impl HostFile for OpenDevice {
    fn call(&self, caller: Caller, call: &mut Call) -> Result<(), Failure> {
        // `proxycore` corrects its count of the sandbox's objects from this list of handles. A call whose task was
        // killed may still create an object, which the list would miss.
        if call.method.is(&methods::INFO_HANDLES) && self.shared.file.has_lost_call() {
            return Err(Failure::refused(
                Errno::EBUSY,
                "a killed process's call is still under way in the kernel",
            ));
        }
        if call.needs_caller() {
            self.processes.call(caller, &self.shared, call)
        } else {
            direct::call(self.shared.as_fd(), call)
        }
    }

    fn map(&self, caller: Caller, mapping: MmapArgs) -> Result<u64, Failure> {
        self.processes.map(caller, &self.shared, mapping)
    }

    fn ringer(
        &self,
        caller: Caller,
        driver: &'static Driver,
        start: RingerStart,
    ) -> Result<RunningRinger, Failure> {
        let (thread, file) = (self.processes.threads.get(caller)?, &self.shared.file);
        self.processes
            .delegates
            .start_ringer(caller, &thread, file, driver, start)
    }

    fn close(self: Box<Self>, charges: Charges) {
        drop(self.shared);
        self.processes.lingering.hold(self.lock, charges);
    }
}
