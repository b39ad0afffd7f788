//! A queue pair (`ibv_qp`), and posting work requests to it.

use std::ffi::c_int;
use std::io;
use std::ptr::null_mut;

use super::context::DeviceContext;
use super::cq::Cq;
use super::ffi;
use super::library::status;
use super::owned::OwnedObject;
use super::pd::{AddressHandle, MemoryRegion, Pd};

/// The remote end of a work request on the send queue.
pub enum Target<'a> {
    /// The connected peer's next receive buffer, for a send.
    Peer,
    /// The start of one of the connected peer's regions, for an RDMA write or read.
    Memory(&'a MemoryRegion<'a>),
    /// An unreliable datagram (UD) queue pair, for a send.
    Datagram {
        /// The way to the receiver's port.
        address: &'a AddressHandle<'a>,
        /// The receiver's QP number.
        qp: u32,
        /// The receiver's Q_Key, which a datagram must carry to be accepted.
        qkey: u32,
    },
}

/// A small queue pair, on which every work request produces a completion.
pub struct Qp<'a> {
    context: &'a DeviceContext<'a>,
    object: OwnedObject<'a>,
}

impl<'a> Qp<'a> {
    /// Creates a queue pair of a `QPT_*` type, whose sends and receives both complete on `cq`.
    pub fn new(pd: &'a Pd<'a>, qp_type: u32, cq: &'a Cq<'a>) -> io::Result<Self> {
        let (context, library) = (pd.context, pd.context.library);
        let mut attr = ffi::QpInitAttr {
            qp_context: 0,
            send_cq: cq.object.pointer,
            recv_cq: cq.object.pointer,
            srq: 0,
            // Four sends and four receives, of one buffer each, and no inline data.
            cap: [4, 4, 1, 1, 0],
            qp_type,
            sq_sig_all: 1,
        };
        // SAFETY: the domain and the completion queue are live, and the result borrows both.
        let object = unsafe {
            let qp = (library.ibv_create_qp)(pd.object.pointer, &mut attr);
            OwnedObject::new(qp, library.ibv_destroy_qp)
        }?;
        Ok(Self { context, object })
    }

    /// The QP number, by which a peer addresses this queue pair.
    pub fn number(&self) -> u32 {
        // SAFETY: an `ibv_qp` starts with these fields.
        unsafe { (*self.object.pointer.cast::<ffi::QpPrefix>()).qp_num }
    }

    /// Applies the fields of `attr` that `mask`, a set of [`ffi::qp_mask`] bits, selects.
    pub fn modify(&self, attr: &mut ffi::QpAttr, mask: c_int) -> io::Result<()> {
        // SAFETY: the queue pair is live, and `attr` has the size of the C struct.
        status(unsafe { (self.context.library.ibv_modify_qp)(self.object.pointer, attr, mask) })
    }

    /// Posts the whole of a region as a receive buffer.
    pub fn receive(&self, into: &MemoryRegion<'_>) -> io::Result<()> {
        let sge = into.sge()?;
        let request = ffi::ReceiveRequest {
            sg_list: &raw const sge as usize,
            num_sge: 1,
            ..Default::default()
        };
        // SAFETY: the library copies the request. Once the region is gone, the device refuses its key.
        status(unsafe {
            (self.context.ops().post_recv)(self.object.pointer, &request, &mut null_mut())
        })
    }

    /// Posts a `WR_*` operation between the whole of the region `local` and `target`.
    pub fn send(
        &self,
        opcode: u32,
        local: &MemoryRegion<'_>,
        target: Target<'_>,
    ) -> io::Result<()> {
        let sge = local.sge()?;
        let (remote_addr_or_ah, rkey_or_remote_qpn, remote_qkey) = match target {
            Target::Peer => (0, 0, 0),
            Target::Memory(region) => (region.sge()?.addr, region.keys().rkey, 0),
            Target::Datagram { address, qp, qkey } => (address.0.pointer as u64, qp, qkey),
        };
        let request = ffi::SendRequest {
            sg_list: &raw const sge as usize,
            num_sge: 1,
            opcode,
            remote_addr_or_ah,
            rkey_or_remote_qpn,
            remote_qkey,
            ..Default::default()
        };
        // SAFETY: the library copies the request. Once a region is gone, the device refuses its key.
        status(unsafe {
            (self.context.ops().post_send)(self.object.pointer, &request, &mut null_mut())
        })
    }
}
