//! Notes which network namespaces have a device open.

use std::sync::Arc;

use proxycore::doorbells::{Ringer, Start};
use proxycore::schema::Driver;
use proxycore::{Call, Caller, Charges, Failure, Host, HostFile, Mapping};
use sysfsfs::Device;

use super::{Addresses, Network};

/// `host`, noting the namespace of each file for as long as that is open.
pub fn watched(host: Box<dyn Host>, addresses: &Arc<Addresses>, device: &Device) -> Box<dyn Host> {
    Box::new(Watched {
        host,
        addresses: Arc::clone(addresses),
        device: device.clone(),
    })
}

struct Watched {
    host: Box<dyn Host>,
    addresses: Arc<Addresses>,
    device: Device,
}

struct WatchedFile {
    file: Box<dyn HostFile>,
    _network: Arc<Network>,
}

impl Host for Watched {
    fn open(&self, caller: Caller) -> Result<Box<dyn HostFile>, Failure> {
        let file = self.host.open(caller)?;
        let granted = self.addresses.granted(&self.device);
        let (Some(granted), Ok(network)) = (granted, self.addresses.network_of(caller.tid)) else {
            return Ok(file);
        };
        let mut openers = granted.openers.lock();
        openers.retain(|opener| opener.strong_count() > 0);
        let mut open = openers.iter().filter_map(|opener| opener.upgrade());
        let known = open.find(|known| known.inode == network.inode);
        let _network = known.unwrap_or_else(|| {
            openers.push(Arc::downgrade(&network));
            network
        });
        Ok(Box::new(WatchedFile { file, _network }))
    }
}

impl HostFile for WatchedFile {
    fn call(&self, caller: Caller, call: &mut Call) -> Result<(), Failure> {
        self.file.call(caller, call)
    }

    fn map(&self, caller: Caller, mapping: Mapping) -> Result<u64, Failure> {
        self.file.map(caller, mapping)
    }

    fn ringer(
        &self,
        caller: Caller,
        driver: &'static Driver,
        start: Start,
    ) -> Result<Ringer, Failure> {
        self.file.ringer(caller, driver, start)
    }

    fn close(self: Box<Self>, charges: Charges) {
        self.file.close(charges);
    }
}
