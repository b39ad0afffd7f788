//! Hides the GIDs (addresses) of other network namespaces from verbs calls.
//!
//! A RoCE device has one GID table for all namespaces. To a GID query, another namespace's slot looks empty. A call
//! that would use such a slot as its source address, for an address handle or a QP, is refused. The one exception is a
//! DC QP that leaves its source at index 0, which gets one of the caller's own slots instead.
//!
//! A `Field::new` here takes a name, an offset and a size, both in bytes.

use std::net::Ipv6Addr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use abi::cast::{low_u32, to_usize};
use proxycore::schema::methods::{QUERY_GID_ENTRY, QUERY_GID_TABLE};
use proxycore::schema::{Attr, CORE_IN, Field, Method, Verb};
use proxycore::{Arg, Call, CallFilter, Caller, Errno, Failure, HostFile};
use sysfsfs::Device;
use zerocopy::FromBytes;

use super::lookup::Addresses;
use super::netlink::Netdev;

/// The kernel's `struct ib_uverbs_gid_entry`: one slot in the answer to a GID query.
#[derive(FromBytes)]
#[repr(C)]
struct GidEntry {
    gid: [u8; 16],
    _index: u32,
    port: u32,
    _kind: u32,
    /// The index of the GID's netdev, in whichever namespace that is. 0 if it has none.
    netdev: u32,
}

// The attributes of the two GID queries, by their ids in `ib_user_ioctl_cmds.h`.
const ENTRY_PORT: &Attr = attr(&QUERY_GID_ENTRY, 0);
const ENTRY_INDEX: &Attr = attr(&QUERY_GID_ENTRY, 1);
const ENTRY_FLAGS: &Attr = attr(&QUERY_GID_ENTRY, 2);
const ENTRY: &Attr = attr(&QUERY_GID_ENTRY, 3);
const TABLE_ENTRY_SIZE: &Attr = attr(&QUERY_GID_TABLE, 0);
const TABLE_ENTRIES: &Attr = attr(&QUERY_GID_TABLE, 2);
const TABLE_COUNT: &Attr = attr(&QUERY_GID_TABLE, 3);

/// Finds a method's attribute by its id, at compile time.
const fn attr(method: &'static Method, id: u16) -> &'static Attr {
    let attr = &method.attrs[id as usize];
    assert!(attr.id == id, "these methods list their attributes by id");
    attr
}

/// Where the one-byte fields of an address vector lie in a command. The vector describes a path to a peer.
struct VectorOffsets {
    /// The index of the source address in the port's GID table.
    sgid_index: usize,
    /// The flag that says that the path uses GIDs. `sgid_index` counts only if it is set.
    is_global: usize,
    port: usize,
}

/// The address vector in `struct ib_uverbs_create_ah`.
const CREATE_AH_VECTOR: VectorOffsets = VectorOffsets {
    sgid_index: 44,
    is_global: 53,
    port: 54,
};
/// The field of `struct ib_uverbs_modify_qp` that says which attributes the call sets.
const QP_ATTR_MASK: Field = Field::new("attr_mask", 68, 4);
/// The two address vectors in `struct ib_uverbs_modify_qp`, each with its bit in the mask: `IB_QP_AV` and
/// `IB_QP_ALT_PATH`. The kernel looks each source address up on the vector's own port.
const QP_VECTORS: [(u64, VectorOffsets); 2] = [(1 << 7, qp_vector(0)), (1 << 14, qp_vector(32))];

/// The bit of the mask that every RC, UC and XRC QP has along with its path, and no DC QP: `IB_QP_DEST_QPN`.
const QP_PEER_NUMBER: u64 = 1 << 20;
/// The size of the destination GID, with which `struct ib_uverbs_modify_qp` starts.
const GID_SIZE: usize = 16;

/// The offsets in a `struct ib_uverbs_qp_dest` that lies at `start`.
const fn qp_vector(start: usize) -> VectorOffsets {
    VectorOffsets {
        sgid_index: start + 24,
        is_global: start + 30,
        port: start + 31,
    }
}

/// A one-byte field.
const fn byte_at(offset: usize) -> Field {
    Field::new("", offset, 1)
}

/// The filter on one device's calls that keeps each caller to the GIDs of its own network namespace.
pub struct GidFilter {
    addresses: Arc<Addresses>,
    device: Device,
    /// Whether a query for one slot has ever been told that a filled slot is empty.
    has_hidden: AtomicBool,
}

impl GidFilter {
    /// Makes the filter for `device`.
    pub fn new(addresses: &Arc<Addresses>, device: &Device) -> GidFilter {
        GidFilter {
            addresses: Arc::clone(addresses),
            device: device.clone(),
            has_hidden: AtomicBool::new(false),
        }
    }

    /// Whether the caller may use the GID in `entry`, which holds a [`GidEntry`] from the kernel.
    fn is_own(&self, caller: Caller, entry: &[u8]) -> bool {
        let Ok((entry, _)) = GidEntry::read_from_prefix(entry) else {
            return false;
        };
        let (addresses, gid) = (&self.addresses, Ipv6Addr::from(entry.gid));
        let netdev = Netdev::Index(entry.netdev);
        entry.netdev == 0
            || addresses.namespace_of(caller.tid).is_ok_and(|namespace| {
                addresses.owns(&namespace, &self.device, entry.port, gid, netdev)
            })
    }

    /// Gives a QP's path one of the caller's own slots as its source, if the path has no peer and leaves its source
    /// at index 0. Returns whether it did.
    ///
    /// That is how UCX readies a DC initiator, whose WQEs name their own source, and the DC target with which it
    /// probes the device. Slot 0 is the host's, and if that were refused, UCX in a pod would go without DC and not
    /// say so.
    fn replace_unset_source(&self, caller: Caller, call: &mut Call) -> bool {
        let (request, [(has_path, vector), _]) = (call.bytes(&CORE_IN), &QP_VECTORS);
        let source = byte_at(vector.sgid_index);
        let is_unset = QP_ATTR_MASK.read(request) & (has_path | QP_PEER_NUMBER) == *has_path
            && request.iter().take(GID_SIZE).all(|&byte| byte == 0)
            && byte_at(vector.is_global).read(request) != 0
            && source.read(request) == 0;
        if !is_unset {
            return false;
        }
        let port = low_u32(byte_at(vector.port).read(request));
        let mut own = self.addresses.own_indexes(caller.tid, &self.device, port);
        let index = own.next().and_then(|index| u8::try_from(index).ok());
        index
            .zip(call.arg_mut(&CORE_IN))
            .map(|(index, request)| source.write(&mut request.bytes, index.into()))
            .is_some()
    }

    /// Refuses a `MODIFY_QP` if a path that it sets has another namespace's GID as its source.
    fn check_paths(&self, caller: Caller, call: &Call, file: &dyn HostFile) -> Result<(), Failure> {
        let mask = QP_ATTR_MASK.read(call.bytes(&CORE_IN));
        QP_VECTORS
            .iter()
            .filter(|(bit, _)| mask & bit != 0)
            .try_for_each(|(_, vector)| self.check_source(caller, call, vector, file))
    }

    /// Refuses `call` if the address vector at `vector` has another namespace's GID as its source. It asks the kernel
    /// for that GID through `file`.
    fn check_source(
        &self,
        caller: Caller,
        call: &Call,
        vector: &VectorOffsets,
        file: &dyn HostFile,
    ) -> Result<(), Failure> {
        let byte = |offset| byte_at(offset).read(call.bytes(&CORE_IN));
        let (port, index) = (low_u32(byte(vector.port)), byte(vector.sgid_index));
        if byte(vector.is_global) == 0 {
            // A vector that is not global has no source GID, and RoCE refuses it. Programs make one when their GID
            // reads as empty, so if this filter may be the cause, it refuses the call itself, with an explanation.
            let is_roce = || self.device.link_layer(port).as_deref() == Some("Ethernet");
            if self.has_hidden.load(Ordering::Relaxed) && is_roce() {
                let cause =
                    "RoCE needs a GID, and an index of another network namespace reads as empty";
                return Err(Failure::invalid(self.reason(caller, cause, port)));
            }
            return Ok(());
        }
        let args = [
            (ENTRY_PORT, port.into()),
            (ENTRY_INDEX, index),
            (ENTRY_FLAGS, 0),
            (ENTRY, 0),
        ];
        let args = args.map(|(attr, value)| Arg::with_value(attr, value));
        let mut query = Call::new(call.driver, &QUERY_GID_ENTRY, args.into());
        // For an empty slot or a bad port, this query fails with the error that the call itself would get.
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

    /// Words a refusal: `cause` and the indexes that the caller can use on `port`, or that it has no address at all.
    fn reason(&self, caller: Caller, cause: &str, port: u32) -> String {
        const MAX_LISTED: usize = 8;
        let no_address = self
            .addresses
            .no_address_message(caller.tid, std::slice::from_ref(&self.device));
        no_address.unwrap_or_else(|| {
            let own = self
                .addresses
                .own_indexes(caller.tid, &self.device, port)
                .take(MAX_LISTED);
            let own: Vec<_> = own.map(|index| index.to_string()).collect();
            format!(
                "{cause}; use one of the container's own GID indexes: {}",
                own.join(", ")
            )
        })
    }

    /// Edits the answer to a query for the whole table: moves the caller's entries to the front, zeroes the rest, and
    /// corrects the count.
    fn filter_table(&self, caller: Caller, call: &mut Call) {
        let value = |attr| to_usize(call.arg(attr).map_or(0, Arg::value));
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
    fn ignores(&self, call: &Call) -> bool {
        !matches!(
            call.routing().verb,
            Verb::CreateAh | Verb::ModifyQp | Verb::QueryGidEntry | Verb::QueryGidTable
        )
    }

    fn before(&self, caller: Caller, call: &mut Call, file: &dyn HostFile) -> Result<(), Failure> {
        match call.routing().verb {
            Verb::CreateAh => self.check_source(caller, call, &CREATE_AH_VECTOR, file),
            Verb::ModifyQp => match self.check_paths(caller, call, file) {
                // The new source is checked like any other, since the table may have changed.
                Err(_) if self.replace_unset_source(caller, call) => {
                    self.check_paths(caller, call, file)
                }
                checked => checked,
            },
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
