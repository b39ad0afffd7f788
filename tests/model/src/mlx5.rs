//! A ConnectX-7 on InfiniBand, after `hw/mlx5`.

use proxycore::{Caller, Errno};

use crate::devx;
use crate::file::kind::*;
use crate::file::{Detail, Driver, Entry, File, PAGE, QPT_RC, QPT_UD, Qp, attach};
use crate::methods::{access, advise_mr, create_region, pin_region};
use crate::request::{Request, Result, UHW_IN, UHW_OUT, ensure, field, record, violation};

const UAR: u16 = 0x1008;

const MAP_CLOCK: u64 = 5;
const MAP_CLOCK_INFO: u64 = 7;
const MAP_DEVICE_MEMORY: u64 = 8;
const MAP_ALLOCATED: u64 = 9;

/// The enhanced connection options that the device supports.
const ECE: u64 = 0x1000_0003;

#[derive(Default)]
pub struct Mlx5 {
    has_devx: bool,
}

fn map_offset(command: u64, index: u64) -> u64 {
    ((index >> 8) << 16 | command << 8 | index & 0xff) * PAGE
}

/// The offset of the doorbell page that has this id, which must be the context's own.
fn doorbell_page(file: &File, id: u64) -> Result<u64> {
    let is_own = file
        .objects
        .values()
        .any(|object| (object.kind, object.number) == (UAR, id));
    ensure(is_own, Errno::EINVAL).map(|()| map_offset(MAP_ALLOCATED, id))
}

impl Driver for Mlx5 {
    fn identity(&self) -> (u64, u64, u64) {
        (0x2c9, 4129, 1)
    }

    fn context(&mut self, file: &mut File, request: &mut Request<'_>) -> Result {
        const DYNAMIC_UARS: u64 = 2;
        let wish = request.bytes(UHW_IN, 16)?;
        ensure(
            field(&wish, 8, 4) <= 1 && field(&wish, 12, 4) == 0,
            Errno::EOPNOTSUPP,
        )?;
        if field(&wish, 24, 8) & DYNAMIC_UARS == 0 {
            return Err(violation(
                "the library was driven to a short request, and has lost dynamic UARs",
            ));
        }
        self.has_devx = field(&wish, 8, 4) == 1;
        note!(
            "context {} DEVX",
            if self.has_devx { "with" } else { "without" }
        );
        for command in [MAP_CLOCK, MAP_CLOCK_INFO] {
            file.offer(Entry {
                offset: map_offset(command, 0),
                length: PAGE,
                is_writable: false,
                owner: None,
            });
        }
        let sizes = [
            (0, 4, 1 << 18),
            (4, 4, 512),
            (12, 4, 64),
            (16, 2, 1024),
            (18, 2, 512),
            (20, 4, 1 << 15),
            (24, 4, 1 << 15),
            (28, 4, 1 << 15),
        ];
        let (ports, clock_and_ece, length) = (
            (32, 2, 1),
            (36, 4, 1 | 4),
            (40, 4, request.len(UHW_OUT).min(72) as u64),
        );
        let versions = [
            (44, 1, 1),
            (45, 1, 3),
            (46, 1, 1),
            (47, 1, 1),
            (56, 4, 12),
            (60, 4, 1),
        ];
        request.answer(&record(
            72,
            &[&sizes[..], &[ports, clock_and_ece, length], &versions].concat(),
        ))
    }

    fn query_device(&self, request: &mut Request<'_>) -> Result {
        request.answer(&record(
            112,
            &[(4, 4, request.len(UHW_OUT).min(112) as u64)],
        ))
    }

    fn alloc_pd(&self, request: &mut Request<'_>, number: u64) -> Result {
        request.assume_room(UHW_OUT, 4)?;
        request.answer(&record(4, &[(0, 4, number)]))
    }

    fn create_ah(&self, _: &mut Request<'_>, _: u64) -> Result {
        Ok(())
    }

    fn create_cq(&self, file: &mut File, request: &mut Request<'_>, entries: u64) -> Result<u64> {
        const HAS_UAR_INDEX: u64 = 2;
        let wish = request.bytes(UHW_IN, 22)?;
        let (entries, entry_size) = ((entries + 1).next_power_of_two(), field(&wish, 16, 4));
        ensure(
            [64, 128].contains(&entry_size) && field(&wish, 22, 2) & HAS_UAR_INDEX != 0,
            Errno::EINVAL,
        )?;
        doorbell_page(file, field(&wish, 24, 2))?;
        file.pin_buffer(request, 12, field(&wish, 0, 8), entries * entry_size)?;
        file.pin_buffer(request, 0x1003, field(&wish, 8, 8), 8)?;
        request.assume_room(UHW_OUT, 4)?;
        request.answer(&record(4, &[(0, 4, file.next_number)]))?;
        Ok(entries - 1)
    }

    fn resize_cq(&self, file: &File, request: &Request<'_>, entries: u64) -> Result<u64> {
        request.assume_room(UHW_IN, 16)?;
        let (wish, entries) = (
            request.bytes(UHW_IN, 16)?,
            (entries + 1).next_power_of_two(),
        );
        file.pin(request, field(&wish, 0, 8), entries * field(&wish, 8, 2))?;
        Ok(entries - 1)
    }

    fn create_qp(&self, file: &mut File, request: &mut Request<'_>, qp: &mut Qp) -> Result {
        const HAS_UAR_INDEX: u64 = 1 << 10;
        ensure([QPT_RC, QPT_UD].contains(&qp.qp_type), Errno::EOPNOTSUPP)?;
        let wish = request.bytes(UHW_IN, 40)?;
        let (buffer, record_address, send_entries) =
            (field(&wish, 0, 8), field(&wish, 8, 8), field(&wish, 16, 4));
        ensure(
            send_entries.is_power_of_two() && field(&wish, 28, 4) & HAS_UAR_INDEX != 0,
            Errno::EINVAL,
        )?;
        let receive_bytes = field(&wish, 20, 4) << field(&wish, 24, 4);
        file.pin_buffer(request, 15, buffer, receive_bytes + send_entries * 64)?;
        file.pin_buffer(request, 0x1002, record_address, 8)?;
        qp.doorbell = doorbell_page(file, field(&wish, 36, 4))?;
        qp.rings = Some((buffer + receive_bytes, send_entries, record_address));
        request.answer(&record(40, &[(4, 4, ECE)]))
    }

    fn modify_qp(&self, request: &mut Request<'_>) -> Result {
        let wanted = field(&request.bytes(UHW_IN, 0)?, 12, 4);
        let agreed = if wanted == 0 { ECE } else { wanted & ECE };
        request.answer(&record(16, &[(0, 4, 16), (8, 4, agreed)]))
    }

    /// A doorbell is the first eight bytes of a work request, which end in the QP's number and a size.
    fn report_doorbell(&self, file: &File, caller: Caller, number: u64, qp: &Qp) -> Result {
        let page = file.page(qp.doorbell)?;
        let mut registers = page[0x800..].chunks(256).map(|register| &register[..8]);
        let rung = registers.find(|bell| bell[4..7] == number.to_be_bytes()[5..]);
        if let (Some(bell), Some((queue, entries, record))) = (rung, qp.rings) {
            let posted = u32::from_be_bytes(file.read_caller(caller, record + 4)?);
            let index = u16::from_be_bytes([bell[1], bell[2]]);
            if file.read_caller::<8>(caller, queue + 64 * (u64::from(index) % entries))? != bell {
                return Err(violation(
                    "the doorbell is for a request that is not in the queue",
                ));
            }
            note!("doorbell: {posted} posted, opcode {:#x}", bell[3]);
        }
        Ok(())
    }

    fn create_srq(&self, file: &File, request: &mut Request<'_>, entries: u64) -> Result {
        let wish = request.bytes(UHW_IN, 20)?;
        file.pin(
            request,
            field(&wish, 0, 8),
            (entries + 1).next_power_of_two() * 32,
        )?;
        file.pin(request, field(&wish, 8, 8), 8)?;
        request.answer(&record(8, &[(0, 4, file.next_number)]))
    }

    fn dma_buf_flags(&self, request: &Request<'_>) -> Result<u64> {
        request.flags(0x1000, 1)
    }

    fn method(&mut self, file: &mut File, request: &mut Request<'_>) -> Result {
        match (request.object, request.method) {
            (DEVICE, 0x1000) => {
                ensure(
                    request.number(0x1000, 4)? == 1 && request.len(0x1001) >= 40,
                    Errno::EINVAL,
                )?;
                request.put(0x1001, &[0; 40])
            }
            (DEVICE, 0x1001) => request.put(0x1000, b"/devices/pci0000:00/0000:00:08.0\0"),
            (UAR, 0x1000) => alloc_uar(file, request),
            (UAR, 0x1001) => file.destroy(request, 0x1000).map(drop),
            (DM, 0) => alloc_dm(file, request),
            (DM | DMAH, 1) => file.destroy(request, 0).map(drop),
            (MR, 0) => {
                let uses = vec![file.handle(request, 3, PD)?, file.handle(request, 5, DM)?];
                let region = Detail::Region {
                    iova: request.number(1, 8)?,
                    length: request.number(2, 8)?,
                };
                access(request, 4)?;
                create_region(file, request, uses, region, 6)
            }
            (MR, 2) => advise_mr(file, request),
            (MR, 5) => reg_mr(file, request),
            (DMAH, 0) => {
                request.optional(1, 4)?;
                request.optional(2, 0)?;
                request.optional(3, 1)?;
                file.create_in(request, 0, DMAH, Vec::new(), Detail::None)
            }
            (DMABUF, 0) => {
                file.page(request.number(1, 8)?)?;
                file.new_event_file(request, DMABUF)?;
                request.put_word(0, 0)
            }
            _ => devx::run(file, request, self.has_devx),
        }
    }
}

fn alloc_uar(file: &mut File, request: &mut Request<'_>) -> Result {
    ensure(request.number(0x1001, 8)? <= 1, Errno::EOPNOTSUPP)?;
    let offset = map_offset(MAP_ALLOCATED, file.next_number);
    request.put_number(0x1002, 8, offset)?;
    request.put_number(0x1003, 4, PAGE)?;
    request.put_number(0x1004, 4, file.next_number)?;
    file.offer(Entry {
        offset,
        length: PAGE,
        is_writable: true,
        owner: Some(file.next_handle()),
    });
    file.create_in(request, 0x1000, UAR, Vec::new(), Detail::None)
}

fn alloc_dm(file: &mut File, request: &mut Request<'_>) -> Result {
    request.number(2, 4)?;
    ensure(request.optional(0x1002, 8)?.unwrap_or(0) == 0, Errno::EPERM)?;
    let (offset, length) = (
        map_offset(MAP_DEVICE_MEMORY, file.next_number),
        request.number(1, 8)?.next_multiple_of(PAGE),
    );
    request.put_number(0x1000, 8, 0)?;
    request.put_optional(0x1001, 2, file.next_number)?;
    file.offer(Entry {
        offset,
        length,
        is_writable: true,
        owner: Some(file.next_handle()),
    });
    file.create_in(request, 0, DM, Vec::new(), Detail::None)
}

fn reg_mr(file: &mut File, request: &mut Request<'_>) -> Result {
    let mut uses = vec![file.handle(request, 1, PD)?];
    if request.has(2) {
        uses.push(file.handle(request, 2, DMAH)?);
    }
    let (iova, length, access) = (
        request.number(3, 8)?,
        request.number(5, 8)?,
        access(request, 6)?,
    );
    match (request.optional(4, 8)?, request.optional(7, 0)?) {
        (Some(address), None) => pin_region(file, request, address, length, access)?,
        (None, Some(number)) => attach(request.descriptor(number)?, request.number(8, 8)?, length)?,
        _ => return Err(Errno::EINVAL),
    }
    create_region(file, request, uses, Detail::Region { length, iova }, 9)
}
