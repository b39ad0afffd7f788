//! One uverbs node of the host.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use proxycore::doorbells::{Ringer, Start};
use proxycore::schema::{Driver, Place, methods};
use proxycore::{Call, Caller, Charges, Errno, Failure, Host, HostFile, Mapping};

use crate::lingering::Lifeline;
use crate::sys::calls::empty_verbs_ioctl;
use crate::{Processes, Shared, direct, node};

pub struct HostDevice {
    path: PathBuf,
    /// The node's `st_rdev`.
    number: u64,
    /// Whether the granted device is still the one that has this node.
    is_present: Box<dyn Fn() -> bool + Send + Sync>,
    processes: Arc<Processes>,
    /// An open that makes no call, for each [`Lifeline`]. It goes with the last of them.
    witness: Mutex<Weak<OwnedFd>>,
}

impl HostDevice {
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
            witness: Mutex::default(),
        }
    }

    fn open_with_lifeline(&self) -> io::Result<(OwnedFd, Lifeline)> {
        node::privately(&self.path, self.number, |open| {
            let (file, mut known) = (open()?, self.witness.lock());
            let witness = match known.upgrade() {
                Some(witness) => witness,
                None => Arc::new(open()?),
            };
            *known = Arc::downgrade(&witness);
            let lifeline = Lifeline::new(file.as_fd(), witness)?;
            Ok((file, lifeline))
        })
    }
}

/// Finds the `rdma_driver_id` without netlink: the kernel checks the id before it looks for the method.
pub fn driver_id(path: &Path, number: u64) -> io::Result<u32> {
    const UNUSED_OBJECT: u16 = 0xfff;
    let file = node::open_privately(path, number)?;
    let accepts = |id: &u32| {
        let answer = empty_verbs_ioctl(file.as_fd(), *id, UNUSED_OBJECT, 0);
        answer.is_err_and(|error| error.raw_os_error() == Some(libc::EPROTONOSUPPORT))
    };
    (0..256)
        .find(accepts)
        .ok_or_else(|| io::Error::other("it does not answer the verbs ioctl"))
}

impl Host for HostDevice {
    fn open(&self, caller: Caller) -> Result<Box<dyn HostFile>, Failure> {
        // In exclusive mode the kernel asks whether the opener's network namespace has the device.
        let opened = self
            .processes
            .in_network_of(caller, || self.open_with_lifeline())?;
        // Checked after the open, so that a successor with the same number cannot slip in between.
        if !(self.is_present)() {
            return Err(Failure::refused(
                Errno::ENODEV,
                "the device has been removed from the host",
            ));
        }
        let (file, lifeline) = opened.map_err(|error| {
            let reason = match error.raw_os_error() {
                Some(libc::EPERM) => {
                    "the device belongs to another network namespace; move it with `rdma dev set NAME netns NS`".to_owned()
                }
                _ => format!("cannot open {}: {error}", self.path.display()),
            };
            Failure::refused(error.into(), reason)
        })?;
        Ok(Box::new(OpenDevice {
            file: self.processes.share(file),
            lifeline,
            processes: Arc::clone(&self.processes),
        }))
    }
}

struct OpenDevice {
    file: Shared,
    lifeline: Lifeline,
    processes: Arc<Processes>,
}

impl HostFile for OpenDevice {
    fn call(&self, caller: Caller, call: &mut Call) -> Result<(), Failure> {
        // The accounts would take the answer for final.
        if call.method.is(&methods::INFO_HANDLES) && self.file.has_lost_call() {
            return Err(Failure::refused(
                Errno::EBUSY,
                "a killed process's call is still under way in the kernel",
            ));
        }
        match call.place {
            Place::Worker => direct::call(self.file.as_fd(), call),
            Place::Delegate => self.processes.call(caller, &self.file, call),
        }
    }

    fn map(&self, caller: Caller, mapping: Mapping) -> Result<u64, Failure> {
        self.processes.map(caller, &self.file, mapping)
    }

    fn ringer(
        &self,
        caller: Caller,
        driver: &'static Driver,
        start: Start,
    ) -> Result<Ringer, Failure> {
        self.processes.ringer(caller, &self.file, driver, start)
    }

    fn close(self: Box<Self>, charges: Charges) {
        drop(self.file);
        self.processes.lingering.keep(self.lifeline, charges);
    }
}
