//! Finds which slots of a port's GID table are empty on the host.
//!
//! Libraries scan the whole table, one query for each slot. With this bitmap the preload, our
//! library in the sandbox's processes, answers for the empty slots without asking the proxy.

use abi::cast::{low_u32, to_usize};

use crate::kernel_file::KernelFile;
use crate::schema::{Field, MAX_LEN, methods};
use crate::{Arg, Errno, Failure};

/// `sizeof(struct ib_uverbs_gid_entry)`. The next two fields, each a name, an offset and a size,
/// are in that struct.
const ENTRY_SIZE: usize = 32;
const ENTRY_INDEX: Field = Field::new("gid_index", 16, 4);
const ENTRY_PORT: Field = Field::new("port_num", 20, 4);
/// How many entries the first query of the table has room for.
const FEW_ENTRIES: usize = 64;
/// The number of slots, in `struct ib_uverbs_query_port_resp_ex`.
const TABLE_LENGTH: Field = Field::new("legacy_resp.gid_tbl_len", 16, 4);

/// Sets the bit of each slot that exists and holds no GID, and clears the rest. No
/// [`CallFilter`](crate::CallFilter) is consulted, since a slot that is empty on the host is empty
/// for every sandbox.
pub(crate) fn mark_empty(
    kernel: KernelFile<'_>,
    port: u64,
    bits: &mut [u64],
) -> Result<(), Failure> {
    let ([number, attributes], [size, _, entries, count]) =
        (methods::QUERY_PORT.attrs, methods::QUERY_GID_TABLE.attrs)
    else {
        return Err(Errno::EOPNOTSUPP.into());
    };
    let args = vec![
        Arg::with_value(number, port),
        Arg::with_value(attributes, 0),
    ];
    let call = kernel.query(&methods::QUERY_PORT, args)?;
    let slots = TABLE_LENGTH.read_usize(call.bytes(attributes));

    // The kernel fails the query if the entries do not fit. Most tables have only a few, so try a
    // small buffer first.
    let table_in = |room: usize| {
        let args = vec![
            Arg::with_value(size, ENTRY_SIZE as u64),
            Arg::new(entries, vec![0; room * ENTRY_SIZE]),
            Arg::with_value(count, 0),
        ];
        kernel.query(&methods::QUERY_GID_TABLE, args)
    };
    let table = table_in(FEW_ENTRIES).or_else(|_| table_in(MAX_LEN / ENTRY_SIZE))?;
    let filled = table
        .bytes(entries)
        .chunks(ENTRY_SIZE)
        .take(to_usize(table.arg(count).map_or(0, Arg::value)));

    // Mark every slot that exists, and then clear those that hold a GID.
    for (index, word) in bits.iter_mut().enumerate() {
        let existing = low_u32(slots.saturating_sub(index * 64).min(64) as u64);
        *word = u64::MAX.unbounded_shr(64 - existing);
    }
    for entry in filled.filter(|entry| ENTRY_PORT.read(entry) == port) {
        let index = ENTRY_INDEX.read_usize(entry);
        if let Some(word) = bits.get_mut(index / 64) {
            *word &= !(1 << (index % 64));
        }
    }
    Ok(())
}
