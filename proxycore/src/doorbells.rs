//! A soft device's doorbells, written out once for a task in the sandbox to ring without the worker.
//!
//! A doorbell names a QP and nothing else, so there is one request for each handle, and no byte of any is
//! the tenant's. Handles are private to the open file: the kernel's own lookup is the whole check.

use zerocopy::IntoBytes;

use crate::schema::{CORE_IN, CORE_OUT, Driver, WRITE_CMD, commands, methods};
use abi::cast::{low_u16, low_u32, to_usize};
use abi::verbs::{ATTR_MANDATORY, IoctlAttr, IoctlHeader};

/// QPs with a higher handle ring through the worker.
pub const COUNT: u64 = 1024;
/// The distance between two requests. A power of two, so that a seccomp filter can check an address.
pub const STRIDE: u64 = 128;

/// Not an address of user space. The kernel rings, fails to answer, and so never writes to the request.
const INVALID_ADDRESS: u64 = u64::MAX << 8;
/// `sizeof(struct ib_uverbs_send_wr)`, the least that the kernel takes.
const WQE_SIZE: u32 = 56;

/// Where a ringer starts. All of it is the tenant's choice, as is the code there.
#[derive(Clone, Copy, Debug)]
pub struct RingerStart {
    pub seed: u64,
    pub entry: u64,
    pub stack: u64,
    /// The entry's second argument. The kernel clears the 32 bits there when the task ends.
    pub state: u64,
}

/// A ringer that runs, as the sandbox sees it.
#[derive(Clone, Copy, Debug)]
pub struct RunningRinger {
    pub pid: u64,
    pub descriptor: i32,
    pub requests: u64,
}

/// Whether the driver has a doorbell that asks nothing of the task that rings it.
pub fn supports_ringer(driver: &Driver) -> bool {
    let doorbell = driver.command(commands::POST_SEND.number);
    doorbell.is_some_and(|command| command.routing.caller_needs.is_empty())
}

/// Every request, for the place `address`.
pub fn requests(driver: &Driver, address: u64) -> Vec<u8> {
    let (method, command) = (&methods::INVOKE_WRITE, &commands::POST_SEND);
    let header = IoctlHeader::new(driver.id, method.object.id, method.id, 3);
    let slot = |attr_id, len: usize, data| IoctlAttr {
        attr_id,
        len: low_u16(len as u64),
        flags: ATTR_MANDATORY,
        data,
        ..IoctlAttr::default()
    };
    let mut table = Vec::with_capacity(to_usize(COUNT * STRIDE));
    for handle in 0..COUNT {
        let body = address + handle * STRIDE + u64::from(header.length);
        let slots = [
            slot(WRITE_CMD.id, 8, command.number.into()),
            slot(CORE_IN.id, command.request.min, body),
            slot(CORE_OUT.id, command.response.size, INVALID_ADDRESS),
        ];
        table.extend(header.as_bytes());
        table.extend(slots.as_bytes());
        // `struct ib_uverbs_post_send`, with no work request and no SGE.
        table.extend([0, 0, low_u32(handle), 0, 0, WQE_SIZE].as_bytes());
        table.resize(to_usize((handle + 1) * STRIDE), 0);
    }
    table
}
