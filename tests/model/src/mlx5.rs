//! The model of the mlx5 driver, for a ConnectX-7 on InfiniBand, after the kernel's `hw/mlx5`. Offsets are
//! those of the structs in `rdma/mlx5-abi.h`, and ids from 0x1000 those of `rdma/mlx5_user_ioctl_cmds.h`.

use proxycore::{Caller, Errno};

use crate::bytes::{build_struct, field};
use crate::devx;
use crate::driver::DriverModel;
use crate::file::kind::*;
use crate::file::{MmapEntry, ObjectState, PAGE, QPT_RC, QPT_UD, Qp, UverbsFile};
use crate::memory::{access_flags, attach_dma_buf, create_region, pin, pin_buffer, pin_region};
use crate::methods::advise_mr;
use crate::request::{IoctlRequest, Result, UHW_IN, UHW_OUT, ensure, violation};

/// The object type of a user access region, which is a doorbell page.
const UAR: u16 = 0x1008;

/// The mmap command for the page with the device's clock.
const MAP_CLOCK: u64 = 5;
/// The mmap command for the page that converts that clock to time.
const MAP_CLOCK_INFO: u64 = 7;
/// The mmap command for a piece of the device's memory.
const MAP_DEVICE_MEMORY: u64 = 8;
/// The mmap command for a UAR object's page.
const MAP_ALLOCATED: u64 = 9;

/// The options of enhanced connection establishment that the device supports.
const ECE: u64 = 0x1000_0003;

/// The driver's state for one open file.
#[derive(Default)]
pub struct Mlx5 {
    /// Whether the context was opened with DEVX, the interface for raw firmware commands.
    has_devx: bool,
}

/// Encodes a `MAP_*` command and an index as an mmap offset.
fn map_offset(command: u64, index: u64) -> u64 {
    ((index >> 8) << 16 | command << 8 | index & 0xff) * PAGE
}

/// Returns the mmap offset of the UAR with the page id `id`, which must be this file's own.
fn doorbell_page(file: &UverbsFile, id: u64) -> Result<u64> {
    let is_own = file
        .objects
        .values()
        .any(|object| (object.kind, object.number) == (UAR, id));
    ensure(is_own, Errno::EINVAL).map(|()| map_offset(MAP_ALLOCATED, id))
}

impl DriverModel for Mlx5 {
    fn identity(&self) -> (u64, u64, u64) {
        (0x2c9, 4129, 1)
    }

    fn alloc_context(&mut self, file: &mut UverbsFile, request: &mut IoctlRequest<'_>) -> Result {
        const DYNAMIC_UARS: u64 = 2;
        // `mlx5_ib_alloc_ucontext_req_v2`: 8 flags (1 asks for DEVX), 12 comp_mask, 24 lib_caps.
        let udata = request.bytes(UHW_IN, 16)?;
        ensure(
            field(&udata, 8, 4) <= 1 && field(&udata, 12, 4) == 0,
            Errno::EOPNOTSUPP,
        )?;
        if field(&udata, 24, 8) & DYNAMIC_UARS == 0 {
            return Err(violation(
                "the library was driven to a short request, and has lost dynamic UARs",
            ));
        }
        self.has_devx = field(&udata, 8, 4) == 1;
        note!(
            "context {} DEVX",
            if self.has_devx { "with" } else { "without" }
        );
        for command in [MAP_CLOCK, MAP_CLOCK_INFO] {
            file.add_mmap_entry(MmapEntry {
                offset: map_offset(command, 0),
                length: PAGE,
                is_writable: false,
                owner: None,
            });
        }
        // `mlx5_ib_alloc_ucontext_resp`, from qp_tab_size to max_srq_recv_wr.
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
        // cqe_version, cmds_supp_uhw, eth_min_inline, clock_info_versions, log_uar_size and num_uars_per_page.
        let versions = [
            (44, 1, 1),
            (45, 1, 3),
            (46, 1, 1),
            (47, 1, 1),
            (56, 4, 12),
            (60, 4, 1),
        ];
        request.put_udata(&build_struct(
            72,
            &[&sizes[..], &[ports, clock_and_ece, length], &versions].concat(),
        ))
    }

    fn query_device(&self, request: &mut IoctlRequest<'_>) -> Result {
        request.put_udata(&build_struct(
            112,
            &[(4, 4, request.len(UHW_OUT).min(112) as u64)],
        ))
    }

    fn alloc_pd(&self, request: &mut IoctlRequest<'_>, number: u64) -> Result {
        request.require_unchecked_room(UHW_OUT, 4)?;
        request.put_udata(&build_struct(4, &[(0, 4, number)]))
    }

    fn create_ah(&self, _: &mut IoctlRequest<'_>, _: u64) -> Result {
        Ok(())
    }

    fn create_cq(
        &self,
        file: &mut UverbsFile,
        request: &mut IoctlRequest<'_>,
        entries: u64,
    ) -> Result<u64> {
        const HAS_UAR_INDEX: u64 = 2;
        // `mlx5_ib_create_cq`: 0 buf_addr, 8 db_addr, 16 cqe_size, 22 flags, 24 uar_page_index. The attributes
        // 12 and 0x1003 can replace the two addresses.
        let udata = request.bytes(UHW_IN, 22)?;
        let (entries, entry_size) = ((entries + 1).next_power_of_two(), field(&udata, 16, 4));
        ensure(
            [64, 128].contains(&entry_size) && field(&udata, 22, 2) & HAS_UAR_INDEX != 0,
            Errno::EINVAL,
        )?;
        doorbell_page(file, field(&udata, 24, 2))?;
        pin_buffer(file, request, 12, field(&udata, 0, 8), entries * entry_size)?;
        pin_buffer(file, request, 0x1003, field(&udata, 8, 8), 8)?;
        request.require_unchecked_room(UHW_OUT, 4)?;
        request.put_udata(&build_struct(4, &[(0, 4, file.next_number)]))?;
        Ok(entries - 1)
    }

    fn resize_cq(
        &self,
        file: &UverbsFile,
        request: &IoctlRequest<'_>,
        entries: u64,
    ) -> Result<u64> {
        // `mlx5_ib_resize_cq`: 0 buf_addr, 8 cqe_size.
        request.require_unchecked_room(UHW_IN, 16)?;
        let (udata, entries) = (
            request.bytes(UHW_IN, 16)?,
            (entries + 1).next_power_of_two(),
        );
        pin(
            file,
            request,
            field(&udata, 0, 8),
            entries * field(&udata, 8, 2),
        )?;
        Ok(entries - 1)
    }

    fn create_qp(
        &self,
        file: &mut UverbsFile,
        request: &mut IoctlRequest<'_>,
        qp: &mut Qp,
    ) -> Result {
        const HAS_UAR_INDEX: u64 = 1 << 10;
        ensure([QPT_RC, QPT_UD].contains(&qp.qp_type), Errno::EOPNOTSUPP)?;
        // `mlx5_ib_create_qp`: 0 buf_addr, 8 db_addr, 16 sq_wqe_count, 20 rq_wqe_count, 24 rq_wqe_shift, 28
        // flags, 36 bfreg_index. The attributes 15 and 0x1002 can replace the two addresses.
        let udata = request.bytes(UHW_IN, 40)?;
        let (buffer, record_address, send_entries) = (
            field(&udata, 0, 8),
            field(&udata, 8, 8),
            field(&udata, 16, 4),
        );
        ensure(
            send_entries.is_power_of_two() && field(&udata, 28, 4) & HAS_UAR_INDEX != 0,
            Errno::EINVAL,
        )?;
        let receive_bytes = field(&udata, 20, 4) << field(&udata, 24, 4);
        pin_buffer(file, request, 15, buffer, receive_bytes + send_entries * 64)?;
        pin_buffer(file, request, 0x1002, record_address, 8)?;
        qp.doorbell = doorbell_page(file, field(&udata, 36, 4))?;
        qp.rings = Some((buffer + receive_bytes, send_entries, record_address));
        request.put_udata(&build_struct(40, &[(4, 4, ECE)]))
    }

    fn modify_qp(&self, request: &mut IoctlRequest<'_>) -> Result {
        // ece_options is at 12 in the request, and at 8 in the response.
        let wanted = field(&request.bytes(UHW_IN, 0)?, 12, 4);
        let agreed = if wanted == 0 { ECE } else { wanted & ECE };
        request.put_udata(&build_struct(16, &[(0, 4, 16), (8, 4, agreed)]))
    }

    /// Finds the QP's doorbell among the page's registers, and checks it against the send queue. A doorbell is
    /// the first eight bytes of a work request: its index, its opcode, the QP's number and a size.
    fn report_doorbell(&self, file: &UverbsFile, caller: Caller, number: u64, qp: &Qp) -> Result {
        let page = file.page(qp.doorbell)?;
        let mut registers = page[0x800..].chunks(256).map(|register| &register[..8]);
        let rung = registers.find(|doorbell| doorbell[4..7] == number.to_be_bytes()[5..]);
        if let (Some(doorbell), Some((queue, entries, record_address))) = (rung, qp.rings) {
            let posted = u32::from_be_bytes(file.read_caller(caller, record_address + 4)?);
            let index = u16::from_be_bytes([doorbell[1], doorbell[2]]);
            if file.read_caller::<8>(caller, queue + 64 * (u64::from(index) % entries))? != doorbell
            {
                return Err(violation(
                    "the doorbell is for a request that is not in the queue",
                ));
            }
            note!("doorbell: {posted} posted, opcode {:#x}", doorbell[3]);
        }
        Ok(())
    }

    fn create_srq(
        &self,
        file: &UverbsFile,
        request: &mut IoctlRequest<'_>,
        entries: u64,
    ) -> Result {
        // `mlx5_ib_create_srq`: 0 buf_addr, 8 db_addr.
        let udata = request.bytes(UHW_IN, 20)?;
        pin(
            file,
            request,
            field(&udata, 0, 8),
            (entries + 1).next_power_of_two() * 32,
        )?;
        pin(file, request, field(&udata, 8, 8), 8)?;
        request.put_udata(&build_struct(8, &[(0, 4, file.next_number)]))
    }

    fn dma_buf_flags(&self, request: &IoctlRequest<'_>) -> Result<u64> {
        request.flags(0x1000, 1)
    }

    fn method(&mut self, file: &mut UverbsFile, request: &mut IoctlRequest<'_>) -> Result {
        match (request.object, request.method) {
            // mlx5's QUERY_PORT: 0x1000 port, 0x1001 attributes (out).
            (DEVICE, 0x1000) => {
                ensure(
                    request.number(0x1000, 4)? == 1 && request.len(0x1001) >= 40,
                    Errno::EINVAL,
                )?;
                request.put(0x1001, &[0; 40])
            }
            // GET_DATA_DIRECT_SYSFS_PATH
            (DEVICE, 0x1001) => request.put(0x1000, b"/devices/pci0000:00/0000:00:08.0\0"),
            (UAR, 0x1000) => alloc_uar(file, request),
            (UAR, 0x1001) => file.destroy(request, 0x1000).map(drop),
            (DM, 0) => alloc_dm(file, request),
            (DM | DMAH, 1) => file.destroy(request, 0).map(drop),
            // DM_MR_REG: 1 offset, 2 length, 3 PD, 4 access, 5 device memory, 6 and 7 keys (out).
            (MR, 0) => {
                let uses = vec![file.handle(request, 3, PD)?, file.handle(request, 5, DM)?];
                let region = ObjectState::Region {
                    iova: request.number(1, 8)?,
                    length: request.number(2, 8)?,
                };
                access_flags(request, 4)?;
                create_region(file, request, uses, region, 6)
            }
            (MR, 2) => advise_mr(file, request),
            (MR, 5) => reg_mr(file, request),
            // DMAH_ALLOC: 0 new handle, 1 CPU, 2 memory type, 3 processing hint.
            (DMAH, 0) => {
                request.optional(1, 4)?;
                request.optional(2, 0)?;
                request.optional(3, 1)?;
                file.create_in(request, 0, DMAH, Vec::new(), ObjectState::None)
            }
            // DMABUF_ALLOC: 0 new descriptor, 1 mmap offset. A socket stands for the dma-buf.
            (DMABUF, 0) => {
                file.page(request.number(1, 8)?)?;
                file.new_event_file(request, DMABUF)?;
                request.put_handle(0, 0)
            }
            _ => devx::run(file, request, self.has_devx),
        }
    }
}

/// Handles `UAR_OBJ_ALLOC`: 0x1000 new handle, 0x1001 type, and the outputs 0x1002 mmap offset, 0x1003 mmap
/// length and 0x1004 page id.
fn alloc_uar(file: &mut UverbsFile, request: &mut IoctlRequest<'_>) -> Result {
    ensure(request.number(0x1001, 8)? <= 1, Errno::EOPNOTSUPP)?;
    let offset = map_offset(MAP_ALLOCATED, file.next_number);
    request.put_number(0x1002, 8, offset)?;
    request.put_number(0x1003, 4, PAGE)?;
    request.put_number(0x1004, 4, file.next_number)?;
    file.add_mmap_entry(MmapEntry {
        offset,
        length: PAGE,
        is_writable: true,
        owner: Some(file.next_handle()),
    });
    file.create_in(request, 0x1000, UAR, Vec::new(), ObjectState::None)
}

/// Handles `DM_ALLOC`: 0 new handle, 1 length, 2 alignment, 0x1000 start offset (out), 0x1001 page index
/// (out), 0x1002 type. Only type 0, plain device memory, is allowed.
fn alloc_dm(file: &mut UverbsFile, request: &mut IoctlRequest<'_>) -> Result {
    request.number(2, 4)?;
    ensure(request.optional(0x1002, 8)?.unwrap_or(0) == 0, Errno::EPERM)?;
    let (offset, length) = (
        map_offset(MAP_DEVICE_MEMORY, file.next_number),
        request.number(1, 8)?.next_multiple_of(PAGE),
    );
    request.put_number(0x1000, 8, 0)?;
    request.put_optional(0x1001, 2, file.next_number)?;
    file.add_mmap_entry(MmapEntry {
        offset,
        length,
        is_writable: true,
        owner: Some(file.next_handle()),
    });
    file.create_in(request, 0, DM, Vec::new(), ObjectState::None)
}

/// Handles `REG_MR`: 0 new handle, 1 PD, 2 DMA handle, 3 iova, 5 length, 6 access, 9 and 10 keys (out). The
/// memory is either at the address 4, or in the dma-buf 7 at the offset 8.
fn reg_mr(file: &mut UverbsFile, request: &mut IoctlRequest<'_>) -> Result {
    let mut uses = vec![file.handle(request, 1, PD)?];
    if request.has(2) {
        uses.push(file.handle(request, 2, DMAH)?);
    }
    let (iova, length, access) = (
        request.number(3, 8)?,
        request.number(5, 8)?,
        access_flags(request, 6)?,
    );
    match (request.optional(4, 8)?, request.optional(7, 0)?) {
        (Some(address), None) => pin_region(file, request, address, length, access)?,
        (None, Some(number)) => {
            attach_dma_buf(request.descriptor(number)?, request.number(8, 8)?, length)?
        }
        _ => return Err(Errno::EINVAL),
    }
    create_region(file, request, uses, ObjectState::Region { length, iova }, 9)
}
