//! One uverbs node of the host (`/dev/infiniband/uverbsN`), and the files that are opened on it for a sandbox.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Weak};

use broker::message::Request;
use broker::{Error, HostNode};
use parking_lot::Mutex;
use proxycore::doorbells::{RingerStart, RunningRinger};
use proxycore::schema::{Driver, methods};
use proxycore::{
    Budget, Call, Caller, Charges, Errno, Failure, HostFile, MmapArgs, Tally, UverbsHost,
};

use crate::channel::descriptor_of;
use crate::direct;
use crate::error::{cannot, to_io};
use crate::ledger::Entry;
use crate::lingering::LivenessLock;
use crate::processes::Processes;
use crate::shared_file::SharedFile;
use crate::sys::rdma::call_unknown_method;

/// The host's uverbs node of a device that the sandbox was granted.
pub struct HostDevice {
    /// The device's index in the broker's list.
    index: u16,
    /// Whether the granted device is still the one that has this node.
    is_present: Box<dyn Fn() -> bool + Send + Sync>,
    processes: Arc<Processes>,
    /// An open of the node that makes no call, through which every [`LivenessLock`] is tested. It is closed
    /// with the last of those.
    probe: Mutex<Weak<OwnedFd>>,
}

impl HostDevice {
    /// Describes the broker's device `index`. `is_present` must tell whether the granted device still has its node.
    ///
    /// The device's files that an earlier parser has left are charged to `budget`, until the kernel has freed them.
    pub fn new(
        index: u16,
        is_present: impl Fn() -> bool + Send + Sync + 'static,
        processes: &Arc<Processes>,
        budget: &Arc<Budget>,
    ) -> HostDevice {
        let device = HostDevice {
            index,
            is_present: Box::new(is_present),
            processes: Arc::clone(processes),
            probe: Mutex::default(),
        };
        let left: Vec<_> = (processes.left_entries.lock())
            .extract_if(.., |entry| entry.is_of(index))
            .collect();
        // A device that cannot be opened has been removed, and the kernel has then destroyed its objects.
        if !left.is_empty()
            && let Ok((_, probe)) = device.open_with_probe(0)
        {
            for entry in left {
                let lock = LivenessLock {
                    probe: Arc::clone(&probe),
                    byte: entry.locked_byte(),
                };
                processes
                    .lingering
                    .hold(lock, Box::new((entry.charge_again(budget), entry)));
            }
        }
        device
    }

    /// Has the broker open the node for the thread `task`. Also returns the probe.
    fn open_with_probe(&self, task: u32) -> Result<(OwnedFd, Arc<OwnedFd>), Error> {
        let known = self.probe.lock().upgrade();
        let request = Request::OpenDevice {
            task,
            device: self.index,
            twice: known.is_none(),
        };
        let mut reply = self.processes.broker.ask(request)?;
        let probe = known.or_else(|| reply.descriptors.pop().map(Arc::new));
        let probe = probe.ok_or(Error::Lost)?;
        *self.probe.lock() = Arc::downgrade(&probe);
        Ok((descriptor_of(reply)?, probe))
    }
}

/// Finds the `rdma_driver_id` of a uverbs node, without netlink. This takes `CAP_SYS_ADMIN`.
///
/// Each id is tried with a method that does not exist. The kernel checks the id first, so only the right id
/// gives `EPROTONOSUPPORT`.
pub fn driver_id(node: &HostNode) -> io::Result<u32> {
    let file = broker::open_privately(node)?;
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
        let opened = self.open_with_probe(self.processes.network_task(caller)?);
        // This is checked after the open, so that another device cannot take over the node in between.
        if !(self.is_present)() {
            return Err(Failure::refused(
                Errno::ENODEV,
                "the device has been removed from the host",
            ));
        }
        let (file, probe) = opened.map_err(|error| match error {
            Error::Kernel(libc::EPERM) => Failure::refused(
                Errno::EPERM,
                "the device belongs to another network namespace; move it with `rdma dev set NAME netns NS`",
            ),
            Error::Kernel(errno) => {
                Failure::refused(Errno(errno), format!("cannot open the host's node: {}", to_io(error)))
            }
            other => cannot("open the host's node")(other),
        })?;
        let lock =
            LivenessLock::new(file.as_fd(), probe).map_err(cannot("lock the host's node"))?;
        let entry = self.processes.ledger.add(self.index, lock.byte);
        Ok(Box::new(OpenDevice {
            shared: SharedFile::new(file, &self.processes.delegates),
            lock,
            entry: Arc::new(entry.ok_or(Errno::EMFILE)?),
            processes: Arc::clone(&self.processes),
        }))
    }
}

/// One open file of a [`HostDevice`].
struct OpenDevice {
    shared: SharedFile,
    lock: LivenessLock,
    /// The record of what the file is charged.
    entry: Arc<Entry>,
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
        let (thread, file) = (self.processes.threads.of(caller)?, &self.shared.file);
        self.processes
            .delegates
            .start_ringer(caller, &thread.task, file, driver, start)
    }

    fn tally(&self) -> Option<Arc<dyn Tally>> {
        Some(self.entry.clone())
    }

    fn close(self: Box<Self>, charges: Charges) {
        drop(self.shared);
        self.processes.lingering.hold(self.lock, charges);
    }
}
