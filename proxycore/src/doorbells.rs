//! The fixed doorbell requests that a ringer may send.
//!
//! A soft device such as rxe is told of new work by a `POST_SEND` with no work request in it: its
//! doorbell. A ringer is a task in the sandbox that sends these straight to the real device's open
//! file, which saves a round trip to the proxy. If a ringer is killed, the proxy sends them all itself.
//!
//! A doorbell names a QP and nothing else, so a table holds one ready-made request for each handle,
//! and no byte of it comes from the tenant, the sandbox's untrusted code. Handles are private to
//! the open file, so the kernel's own lookup is the only check needed.

use zerocopy::IntoBytes;

use crate::schema::{CORE_IN, CORE_OUT, Driver, WRITE_CMD, commands, methods};
use abi::cast::{low_u16, low_u32, to_usize};
use abi::verbs::{ATTR_MANDATORY, IoctlAttr, IoctlHeader};

/// The number of requests in the table. A QP with a higher handle rings through the proxy.
pub const COUNT: u64 = 1024;
/// The distance in bytes between two requests. It is a power of two, so that a seccomp filter can
/// check that an address is the start of one.
pub const STRIDE: u64 = 128;

/// The response address, which is outside user space. The kernel rings the doorbell and then fails
/// to write the response, so it never tries to flag that attribute as written in the read-only
/// table. A request therefore fails even when it has rung.
const INVALID_ADDRESS: u64 = u64::MAX << 8;
/// `sizeof(struct ib_uverbs_send_wr)`, which is the smallest `wqe_size` that the kernel accepts.
const WQE_SIZE: u32 = 56;

/// How to start a ringer. The tenant chooses all of it, and the code that the ringer runs. That is
/// safe because a seccomp filter lets the ringer send only these requests.
#[derive(Clone, Copy, Debug)]
pub struct RingerStart {
    /// The pid, in the caller's namespace, of the child that the caller made to become the ringer.
    pub seed: u64,
    /// The address of the function to run.
    pub entry: u64,
    /// The initial stack pointer.
    pub stack: u64,
    /// The function's second argument, an address. The kernel clears the 32 bits there when the
    /// task ends.
    pub state: u64,
}

/// A ringer that has been started, described as the sandbox sees it.
#[derive(Clone, Copy, Debug)]
pub struct RunningRinger {
    /// The ringer's pid, in the caller's namespace.
    pub pid: u64,
    /// The number of the device's file in the ringer's descriptor table.
    pub descriptor: i32,
    /// The address of the table of [`requests`].
    pub requests: u64,
}

/// Whether the driver has a doorbell that needs nothing of the task that rings it.
pub fn supports_ringer(driver: &Driver) -> bool {
    let doorbell = driver.command(commands::POST_SEND.number);
    doorbell.is_some_and(|command| command.routing.caller_needs.is_empty())
}

/// Builds the table of requests, one for each handle, to be mapped at `address`.
pub fn requests(driver: &Driver, address: u64) -> Vec<u8> {
    let (method, command) = (&methods::INVOKE_WRITE, &commands::POST_SEND);
    // Each request is this header, the three attributes below, and the command's body.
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
        // `struct ib_uverbs_post_send`, as 32-bit words: the response pointer (two), `qp_handle`,
        // `wr_count`, `sge_count` and `wqe_size`.
        table.extend([0, 0, low_u32(handle), 0, 0, WQE_SIZE].as_bytes());
        table.resize(to_usize((handle + 1) * STRIDE), 0);
    }
    table
}
