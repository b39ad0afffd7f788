//! An Elastic Fabric Adapter, after `hw/efa/efa_verbs.c`.

use proxycore::{Caller, Errno};

use crate::file::kind::*;
use crate::file::{Detail, Driver, Entry, File, PAGE, QPT_UD, Qp, attach};
use crate::request::{Request, Result, UHW_IN, ensure, field, record};

const SUB_QUEUES: u64 = 2;

pub struct Efa;

/// Makes something mappable for the object that is being created, and gives its key.
fn offer(file: &mut File, which: u64, length: u64) -> u64 {
    let offset = (file.next_number << 3 | which) << 20;
    file.offer(Entry {
        offset,
        length: length.next_multiple_of(PAGE),
        is_writable: true,
        owner: Some(file.next_handle()),
    });
    offset
}

impl Driver for Efa {
    fn identity(&self) -> (u64, u64, u64) {
        (0x1d0f, 0xefa1, 0)
    }

    fn context(&mut self, _: &mut File, request: &mut Request<'_>) -> Result {
        const BATCH_AND_DEPTH: u64 = 3;
        ensure(
            field(&request.bytes(UHW_IN, 0)?, 0, 4) & BATCH_AND_DEPTH == BATCH_AND_DEPTH,
            Errno::EOPNOTSUPP,
        )?;
        request.answer(&record(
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

    fn query_device(&self, request: &mut Request<'_>) -> Result {
        const READ_NOTIFY_EXTERNAL_MEMORY_COUNTERS: u64 = 1 | 1 << 2 | 1 << 7 | 1 << 8;
        let limits = [
            (4, 4, 4096),
            (8, 4, 32768),
            (12, 2, 2),
            (14, 2, 3),
            (16, 4, 1 << 30),
            (20, 4, READ_NOTIFY_EXTERNAL_MEMORY_COUNTERS),
        ];
        request.answer(&record(24, &limits))
    }

    fn alloc_pd(&self, request: &mut Request<'_>, number: u64) -> Result {
        request.answer(&record(8, &[(4, 2, number)]))
    }

    fn create_ah(&self, request: &mut Request<'_>, number: u64) -> Result {
        request.answer(&record(8, &[(4, 2, number)]))
    }

    fn create_cq(&self, file: &mut File, request: &mut Request<'_>, entries: u64) -> Result<u64> {
        let wish = request.bytes(UHW_IN, 10)?;
        ensure(
            field(&wish, 0, 4) == 0 && field(&wish, 8, 2) == SUB_QUEUES,
            Errno::EINVAL,
        )?;
        let size = (entries * field(&wish, 4, 4) * SUB_QUEUES).next_multiple_of(PAGE);
        let queue = match request.optional(10, 0)? {
            Some(number) => {
                ensure(request.number(9, 8)? >= size, Errno::EINVAL)?;
                attach(request.descriptor(number)?, request.number(11, 8)?, size).map(|()| 0)?
            }
            None => offer(file, 0, size),
        };
        let doorbell = offer(file, 1, PAGE);
        request.answer(&record(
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

    fn create_qp(&self, file: &mut File, request: &mut Request<'_>, qp: &mut Qp) -> Result {
        const QPT_DRIVER: u64 = 0xff;
        const SRD: u64 = 0;
        let wish = request.bytes(UHW_IN, 16)?;
        let is_srd = (qp.qp_type, field(&wish, 12, 4)) == (QPT_DRIVER, SRD);
        ensure(
            (is_srd || qp.qp_type == QPT_UD) && !qp.has_srq,
            Errno::EOPNOTSUPP,
        )?;
        let receive_size = field(&wish, 4, 4).next_multiple_of(PAGE);
        qp.doorbell = offer(file, 0, PAGE);
        let keys = [
            (16, 8, offer(file, 1, receive_size)),
            (24, 8, receive_size),
            (32, 8, offer(file, 2, PAGE)),
            (40, 8, qp.doorbell),
            (48, 8, offer(file, 3, field(&wish, 8, 4))),
        ];
        request.answer(&record(64, &keys))
    }

    fn report_doorbell(&self, file: &File, _: Caller, _: u64, qp: &Qp) -> Result {
        if let posted @ 1.. = field(&file.page(qp.doorbell)?, 0, 4) {
            note!("doorbell: {posted} posted");
        }
        Ok(())
    }

    fn method(&mut self, file: &mut File, request: &mut Request<'_>) -> Result {
        match (request.object, request.method) {
            (MR, 0x1000) => {
                file.handle(request, 0x1000, MR)?;
                (0x1001..=0x1004).try_for_each(|id| request.put_number(id, 2, 7))
            }
            (DEVICE, 8) => [(0, 4), (1, 8), (2, 4)]
                .into_iter()
                .try_for_each(|(id, size)| request.put_optional(id, size, 0x3f)),
            (COMP_CNTR, 0) => {
                for id in [0x1000, 0x1001] {
                    ensure(request.has(id), Errno::EINVAL)?;
                    file.pin_buffer(request, id, 0, 8)?;
                }
                file.create_in(request, 0, COMP_CNTR, Vec::new(), Detail::Counter([0; 2]))
            }
            (COMP_CNTR, 1) => file.destroy(request, 0).map(drop),
            (COMP_CNTR, 2) => {
                let (counter, adds) = (counter(file, request)?, request.number(2, 8)? == 1);
                *counter = request.number(3, 8)? + if adds { *counter } else { 0 };
                Ok(())
            }
            (COMP_CNTR, 3) => {
                let value = *counter(file, request)?;
                request.put_number(2, 8, value)
            }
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

fn counter<'a>(file: &'a mut File, request: &Request<'_>) -> Result<&'a mut u64> {
    let Detail::Counter(entries) = file.detail(file.handle(request, 0, COMP_CNTR)?) else {
        return Err(Errno::EINVAL);
    };
    entries
        .get_mut(request.number(1, 8)? as usize)
        .ok_or(Errno::EINVAL)
}
