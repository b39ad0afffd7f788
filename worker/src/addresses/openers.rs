//! Tracks which network namespaces have a device open, by wrapping the host's device and its open files.
//!
//! `rdmaproxy status` lists the GIDs (addresses) of those namespaces, and the worker (this process) keeps its cache of
//! a namespace's GIDs for as long as that has a file open.

use std::sync::Arc;

use proxycore::doorbells::{RingerStart, RunningRinger};
use proxycore::schema::Driver;
use proxycore::{Call, Caller, Charges, Failure, HostFile, MmapArgs, Tally, UverbsHost};
use sysfsfs::Device;

use super::lookup::Addresses;
use super::ownership::NetNamespace;

/// Wraps `host`, so that `addresses` knows the opener's namespace for as long as each file of `device` is open.
pub fn track_openers(
    host: Box<dyn UverbsHost>,
    addresses: &Arc<Addresses>,
    device: &Device,
) -> Box<dyn UverbsHost> {
    Box::new(TrackedHost {
        host,
        addresses: Arc::clone(addresses),
        device: device.clone(),
    })
}

/// A device that notes the namespace of each thread that opens it.
struct TrackedHost {
    host: Box<dyn UverbsHost>,
    addresses: Arc<Addresses>,
    device: Device,
}

/// An open file that passes every call on unchanged.
struct TrackedFile {
    file: Box<dyn HostFile>,
    /// The opener's namespace, which counts as having the device open until this is dropped.
    _namespace: Arc<NetNamespace>,
}

impl UverbsHost for TrackedHost {
    fn open(&self, caller: Caller) -> Result<Box<dyn HostFile>, Failure> {
        let file = self.host.open(caller)?;
        Ok(match self.addresses.add_opener(caller.tid, &self.device) {
            Some(_namespace) => Box::new(TrackedFile { file, _namespace }),
            None => file,
        })
    }
}

impl HostFile for TrackedFile {
    fn call(&self, caller: Caller, call: &mut Call) -> Result<(), Failure> {
        self.file.call(caller, call)
    }

    fn map(&self, caller: Caller, mapping: MmapArgs) -> Result<u64, Failure> {
        self.file.map(caller, mapping)
    }

    fn ringer(
        &self,
        caller: Caller,
        driver: &'static Driver,
        start: RingerStart,
    ) -> Result<RunningRinger, Failure> {
        self.file.ringer(caller, driver, start)
    }

    fn tally(&self) -> Option<Arc<dyn Tally>> {
        self.file.tally()
    }

    fn close(self: Box<Self>, charges: Charges) {
        self.file.close(charges);
    }
}
