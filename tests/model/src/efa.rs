//! The model of the driver of AWS's Elastic Fabric Adapter, after the kernel's `hw/efa/efa_verbs.c`. Offsets
//! are those of the structs in `rdma/efa-abi.h`.

use abi::cast::to_usize;
use proxycore::{Caller, Errno};

use crate::bytes::{build_struct, field};
use crate::driver::DriverModel;
use crate::file::kind::*;
use crate::file::{MmapEntry, ObjectState, PAGE, QPT_UD, Qp, UverbsFile};
use crate::memory::{attach_dma_buf, pin_buffer};
use crate::request::{IoctlRequest, Result, UHW_IN, ensure};

/// The number of sub-queues that make up each completion queue.
const SUB_QUEUES: u64 = 2;

/// The driver, which keeps no state of its own.
pub struct Efa;

/// Allocates `length` bytes of device pages for the object that is being created, and returns their mmap
/// offset. `which` distinguishes one object's ranges.
fn new_mmap_key(file: &mut UverbsFile, which: u64, length: u64) -> u64 {
    let offset = (file.next_number << 3 | which) << 20;
    file.add_mmap_entry(MmapEntry {
        offset,
        length: length.next_multiple_of(PAGE),
        is_writable: true,
        owner: Some(file.next_handle()),
    });
    offset
}

impl DriverModel for Efa {
    fn identity(&self) -> (u64, u64, u64) {
        (0x1d0f, 0xefa1, 0)
    }

    fn alloc_context(&mut self, _: &mut UverbsFile, request: &mut IoctlRequest<'_>) -> Result {
        const BATCH_AND_DEPTH: u64 = 3;
        // The library must declare that it supports max_tx_batch and min_sq_wr.
        ensure(
            field(&request.bytes(UHW_IN, 0)?, 0, 4) & BATCH_AND_DEPTH == BATCH_AND_DEPTH,
            Errno::EOPNOTSUPP,
        )?;
        // cmds_supp_udata_mask, sub_cqs_per_cq, inline_buf_size, max_llq_size, max_tx_batch and min_sq_wr.
        request.put_udata(&build_struct(
            24,
            &[
                (4, 4, 3),
                (8, 2, SUB_QUEUES),
                (10, 2, 32),
                (12, 4, 1 << 18),
                (16, 2, 16),
                (18, 2, 32),
            ],
        ))
    }

    fn query_device(&self, request: &mut IoctlRequest<'_>) -> Result {
        const READ_NOTIFY_EXTERNAL_MEMORY_COUNTERS: u64 = 1 | 1 << 2 | 1 << 7 | 1 << 8;
        // max_sq_wr, max_rq_wr, max_sq_sge, max_rq_sge, max_rdma_size and device_caps.
        let limits = [
            (4, 4, 4096),
            (8, 4, 32768),
            (12, 2, 2),
            (14, 2, 3),
            (16, 4, 1 << 30),
            (20, 4, READ_NOTIFY_EXTERNAL_MEMORY_COUNTERS),
        ];
        request.put_udata(&build_struct(24, &limits))
    }

    fn alloc_pd(&self, request: &mut IoctlRequest<'_>, number: u64) -> Result {
        request.put_udata(&build_struct(8, &[(4, 2, number)]))
    }

    fn create_ah(&self, request: &mut IoctlRequest<'_>, number: u64) -> Result {
        request.put_udata(&build_struct(8, &[(4, 2, number)]))
    }

    fn create_cq(
        &self,
        file: &mut UverbsFile,
        request: &mut IoctlRequest<'_>,
        entries: u64,
    ) -> Result<u64> {
        // `efa_ibv_create_cq`: 0 comp_mask, 4 cq_entry_size, 8 num_sub_cqs.
        let udata = request.bytes(UHW_IN, 10)?;
        ensure(
            field(&udata, 0, 4) == 0 && field(&udata, 8, 2) == SUB_QUEUES,
            Errno::EINVAL,
        )?;
        let size = (entries * field(&udata, 4, 4) * SUB_QUEUES).next_multiple_of(PAGE);
        // The caller may supply the queue as a dma-buf, with the attributes 9 length, 10 descriptor and 11
        // offset.
        let queue = match request.optional(10, 0)? {
            Some(number) => {
                ensure(request.number(9, 8)? >= size, Errno::EINVAL)?;
                attach_dma_buf(request.descriptor(number)?, request.number(11, 8)?, size)
                    .map(|()| 0)?
            }
            None => new_mmap_key(file, 0, size),
        };
        let doorbell = new_mmap_key(file, 1, PAGE);
        // comp_mask, q_mmap_key, q_mmap_size, cq_idx and db_mmap_key.
        request.put_udata(&build_struct(
            40,
            &[
                (0, 4, 1),
                (8, 8, queue),
                (16, 8, size),
                (24, 2, file.next_number),
                (32, 8, doorbell),
            ],
        ))?;
        Ok(entries)
    }

    fn create_qp(
        &self,
        file: &mut UverbsFile,
        request: &mut IoctlRequest<'_>,
        qp: &mut Qp,
    ) -> Result {
        const QPT_DRIVER: u64 = 0xff;
        const SRD: u64 = 0;
        // `efa_ibv_create_qp`: 4 rq_ring_size, 8 sq_ring_size, 12 driver_qp_type.
        let udata = request.bytes(UHW_IN, 16)?;
        let is_srd = (qp.qp_type, field(&udata, 12, 4)) == (QPT_DRIVER, SRD);
        ensure(
            (is_srd || qp.qp_type == QPT_UD) && !qp.has_srq,
            Errno::EOPNOTSUPP,
        )?;
        let receive_size = field(&udata, 4, 4).next_multiple_of(PAGE);
        qp.doorbell = new_mmap_key(file, 0, PAGE);
        // rq_mmap_key, rq_mmap_size, rq_db_mmap_key, sq_db_mmap_key and llq_desc_mmap_key.
        let keys = [
            (16, 8, new_mmap_key(file, 1, receive_size)),
            (24, 8, receive_size),
            (32, 8, new_mmap_key(file, 2, PAGE)),
            (40, 8, qp.doorbell),
            (48, 8, new_mmap_key(file, 3, field(&udata, 8, 4))),
        ];
        request.put_udata(&build_struct(64, &keys))
    }

    fn report_doorbell(&self, file: &UverbsFile, _: Caller, _: u64, qp: &Qp) -> Result {
        if let posted @ 1.. = field(&file.page(qp.doorbell)?, 0, 4) {
            note!("doorbell: {posted} posted");
        }
        Ok(())
    }

    fn method(&mut self, file: &mut UverbsFile, request: &mut IoctlRequest<'_>) -> Result {
        match (request.object, request.method) {
            // efa's MR_QUERY: 0x1000 handle, then four outputs about interconnect ids.
            (MR, 0x1000) => {
                file.handle(request, 0x1000, MR)?;
                (0x1001..=0x1004).try_for_each(|id| request.put_number(id, 2, 7))
            }
            // QUERY_COMP_CNTR_CAPS: three optional outputs.
            (DEVICE, 8) => [(0, 4), (1, 8), (2, 4)]
                .into_iter()
                .try_for_each(|(id, size)| request.put_optional(id, size, 0x3f)),
            // COMP_CNTR_CREATE: 0 new handle, 0x1000 and 0x1001 the memory of its two values.
            (COMP_CNTR, 0) => {
                for id in [0x1000, 0x1001] {
                    ensure(request.has(id), Errno::EINVAL)?;
                    pin_buffer(file, request, id, 0, 8)?;
                }
                file.create_in(
                    request,
                    0,
                    COMP_CNTR,
                    Vec::new(),
                    ObjectState::Counter([0; 2]),
                )
            }
            (COMP_CNTR, 1) => file.destroy(request, 0).map(drop),
            // COMP_CNTR_MODIFY: 2 operation (1 adds, and any other sets), 3 value.
            (COMP_CNTR, 2) => {
                let (counter, adds) = (counter(file, request)?, request.number(2, 8)? == 1);
                *counter = request.number(3, 8)? + if adds { *counter } else { 0 };
                Ok(())
            }
            // COMP_CNTR_READ: 2 value (out).
            (COMP_CNTR, 3) => {
                let value = *counter(file, request)?;
                request.put_number(2, 8, value)
            }
            // QP_ATTACH_COMP_CNTR: 0 QP, 1 counter, 2 the operations to count.
            (QP, 2) => {
                let (qp, counter) = (
                    file.handle(request, 0, QP)?,
                    file.handle(request, 1, COMP_CNTR)?,
                );
                ensure(request.flags(2, 0x3f)? != 0, Errno::EINVAL)?;
                file.objects.entry(qp).or_default().uses.push(counter);
                Ok(())
            }
            _ => Err(Errno::EPROTONOSUPPORT),
        }
    }
}

/// Returns the counter value that a call names: attribute 0 is the handle, and 1 the index of the value.
fn counter<'a>(file: &'a mut UverbsFile, request: &IoctlRequest<'_>) -> Result<&'a mut u64> {
    let ObjectState::Counter(entries) = file.state(file.handle(request, 0, COMP_CNTR)?) else {
        return Err(Errno::EINVAL);
    };
    entries
        .get_mut(to_usize(request.number(1, 8)?))
        .ok_or(Errno::EINVAL)
}
