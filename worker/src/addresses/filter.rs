//! Makes another namespace's GIDs empty slots to the verbs calls.

use std::net::Ipv6Addr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use proxycore::schema::methods::{QUERY_GID_ENTRY, QUERY_GID_TABLE};
use proxycore::schema::{Attr, CORE_IN, Field, Method, Verb};
use proxycore::{Arg, Call, CallFilter, Caller, Errno, Failure, HostFile};
use sysfsfs::Device;
use zerocopy::FromBytes;

use super::Addresses;
use super::links::Netdev;

/// `struct ib_uverbs_gid_entry`
#[derive(FromBytes)]
#[repr(C)]
struct GidEntry {
    gid: [u8; 16],
    _index: u32,
    port: u32,
    _kind: u32,
    netdev: u32,
}

const ENTRY_PORT: &Attr = attr(&QUERY_GID_ENTRY, 0);
const ENTRY_INDEX: &Attr = attr(&QUERY_GID_ENTRY, 1);
const ENTRY_FLAGS: &Attr = attr(&QUERY_GID_ENTRY, 2);
const ENTRY: &Attr = attr(&QUERY_GID_ENTRY, 3);
const TABLE_ENTRY_SIZE: &Attr = attr(&QUERY_GID_TABLE, 0);
const TABLE_ENTRIES: &Attr = attr(&QUERY_GID_TABLE, 2);
const TABLE_COUNT: &Attr = attr(&QUERY_GID_TABLE, 3);

const fn attr(method: &'static Method, id: u16) -> &'static Attr {
    let attr = &method.attrs[id as usize];
    assert!(attr.id == id, "these methods list their attributes by id");
    attr
}

/// Where an address vector lies in a request.
struct Vector {
    sgid_index: usize,
    is_global: usize,
    port: usize,
}

const HANDLE_VECTOR: Vector = Vector {
    sgid_index: 44,
    is_global: 53,
    port: 54,
};
const QP_CHANGES: Field = Field::new("attr_mask", 68, 4);
/// With `IB_QP_AV` and `IB_QP_ALT_PATH`. The kernel looks each source up on the vector's own port.
const QP_VECTORS: [(u64, Vector); 2] = [(1 << 7, qp_vector(0)), (1 << 14, qp_vector(32))];

/// `struct ib_uverbs_qp_dest`
const fn qp_vector(start: usize) -> Vector {
    Vector {
        sgid_index: start + 24,
        is_global: start + 30,
        port: start + 31,
    }
}

pub struct GidFilter {
    addresses: Arc<Addresses>,
    device: Device,
    /// Whether a query has been told that a filled slot is empty.
    has_hidden: AtomicBool,
}

impl GidFilter {
    pub fn new(addresses: &Arc<Addresses>, device: &Device) -> GidFilter {
        GidFilter {
            addresses: Arc::clone(addresses),
            device: device.clone(),
            has_hidden: AtomicBool::new(false),
        }
    }

    fn is_own(&self, caller: Caller, entry: &[u8]) -> bool {
        let Ok((entry, _)) = GidEntry::read_from_prefix(entry) else {
            return false;
        };
        let (addresses, gid) = (&self.addresses, Ipv6Addr::from(entry.gid));
        let netdev = Some(Netdev::Index(entry.netdev));
        entry.netdev == 0
            || addresses.network_of(caller.tid).is_ok_and(|network| {
                addresses.owns(&network, &self.device, entry.port, gid, netdev)
            })
    }

    fn check_source(
        &self,
        caller: Caller,
        call: &Call,
        vector: &Vector,
        file: &dyn HostFile,
    ) -> Result<(), Failure> {
        let byte = |offset| Field::new("", offset, 1).read(call.bytes(&CORE_IN));
        let (port, index) = (byte(vector.port), byte(vector.sgid_index));
        if byte(vector.is_global) == 0 {
            // RoCE takes no such vector, which is what a program makes of an empty GID.
            let is_roce = || self.device.link_layer(port as u32).as_deref() == Some("Ethernet");
            if self.has_hidden.load(Ordering::Relaxed) && is_roce() {
                let cause =
                    "RoCE needs a GID, and an index of another network namespace reads as empty";
                return Err(Failure::invalid(self.reason(caller, cause, port)));
            }
            return Ok(());
        }
        let args = [
            (ENTRY_PORT, port),
            (ENTRY_INDEX, index),
            (ENTRY_FLAGS, 0),
            (ENTRY, 0),
        ];
        let args = args.map(|(attr, value)| Arg::with_value(attr, value));
        let mut query = Call::new(call.driver, &QUERY_GID_ENTRY, args.into());
        // An empty slot or a bad port fails this as it would fail the call.
        file.call(caller, &mut query)?;
        if self.is_own(caller, query.bytes(ENTRY)) {
            return Ok(());
        }
        let cause =
            format!("GID index {index} of port {port} is an address of another network namespace");
        Err(Failure::refused(
            Errno::ENODATA,
            self.reason(caller, &cause, port),
        ))
    }

    /// Adds to `cause` which indexes the sandbox can use, or says that it has none.
    fn reason(&self, caller: Caller, cause: &str, port: u64) -> String {
        const MOST_NAMED: usize = 8;
        let lack = self
            .addresses
            .lack(caller.tid, std::slice::from_ref(&self.device));
        lack.unwrap_or_else(|| {
            let own = self
                .addresses
                .own_indexes(caller.tid, &self.device, port as u32)
                .take(MOST_NAMED);
            let own: Vec<_> = own.map(|index| index.to_string()).collect();
            format!(
                "{cause}; use one of the container's own GID indexes: {}",
                own.join(", ")
            )
        })
    }

    /// Moves the caller's entries to the front, and blanks the rest.
    fn filter_table(&self, caller: Caller, call: &mut Call) {
        let value = |attr| call.arg(attr).map_or(0, Arg::value) as usize;
        let (size, count) = (value(TABLE_ENTRY_SIZE), value(TABLE_COUNT));
        let Some(entries) = call.arg_mut(TABLE_ENTRIES) else {
            return;
        };
        let listed = size.saturating_mul(count).min(entries.bytes.len());
        let listed = &mut entries.bytes[..listed];
        let own: Vec<_> = listed
            .chunks_exact(size)
            .filter(|entry| self.is_own(caller, entry))
            .collect();
        let (count, own) = (own.len() as u64, own.concat());
        listed.fill(0);
        listed[..own.len()].copy_from_slice(&own);
        if let Some(arg) = call.arg_mut(TABLE_COUNT) {
            Field::new("", 0, 8).write(&mut arg.bytes, count);
        }
    }
}

impl CallFilter for GidFilter {
    fn before(&self, caller: Caller, call: &Call, file: &dyn HostFile) -> Result<(), Failure> {
        match call.routing().verb {
            Verb::CreateAh => self.check_source(caller, call, &HANDLE_VECTOR, file),
            Verb::ModifyQp => {
                let changes = QP_CHANGES.read(call.bytes(&CORE_IN));
                QP_VECTORS
                    .iter()
                    .filter(|(bit, _)| changes & bit != 0)
                    .try_for_each(|(_, vector)| self.check_source(caller, call, vector, file))
            }
            Verb::QueryGidTable
                if call.arg(TABLE_ENTRY_SIZE).map_or(0, Arg::value)
                    < size_of::<GidEntry>() as u64 =>
            {
                Err(Failure::invalid(
                    "the GID entries are too short to name their netdev",
                ))
            }
            _ => Ok(()),
        }
    }

    fn after(&self, caller: Caller, call: &mut Call) -> Result<(), Failure> {
        match call.routing().verb {
            Verb::QueryGidEntry if !self.is_own(caller, call.bytes(ENTRY)) => {
                self.has_hidden.store(true, Ordering::Relaxed);
                return Err(Errno::ENODATA.into());
            }
            Verb::QueryGidTable => self.filter_table(caller, call),
            _ => {}
        }
        Ok(())
    }
}
