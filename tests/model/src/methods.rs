//! The model of the ioctl methods that every driver shares, after the kernel's `uverbs_std_types*.c`. Method
//! and attribute ids are those of `rdma/ib_user_ioctl_cmds.h`; each handler lists its attributes by id.

use proxycore::Errno;

use crate::bytes::{build_struct, field};
use crate::commands;
use crate::driver::DriverModel;
use crate::file::kind::*;
use crate::file::{ObjectState, Qp, UverbsFile};
use crate::memory::{access_flags, attach_dma_buf, create_region};
use crate::request::{IoctlRequest, Result, ensure};

/// Handles one ioctl. A method that the core does not have goes to `driver`.
pub fn run(
    file: &mut UverbsFile,
    driver: &mut dyn DriverModel,
    request: &mut IoctlRequest<'_>,
) -> Result {
    if (request.object, request.method) == (DEVICE, 3) {
        return get_context(file, driver, request);
    }
    ensure(file.has_context, Errno::EINVAL)?;
    match (request.object, request.method) {
        // INVOKE_WRITE
        (DEVICE, 0) => commands::run(file, driver, request),
        (DEVICE, 1) => info_handles(file, request),
        (DEVICE, 2) => query_port(driver, request),
        (DEVICE, 5) => query_gid_table(request),
        (DEVICE, 6) => query_gid_entry(request),
        // QUERY_PORT_SPEED: 0 port, 1 speed (out).
        (DEVICE, 7) => {
            ensure(request.number(0, 8)? == 1, Errno::EINVAL)?;
            request.put_number(1, 8, 4000)
        }
        // ASYNC_EVENT_ALLOC: 0 new descriptor.
        (ASYNC_EVENT, 0) => {
            file.new_event_file(request, ASYNC_EVENT)?;
            request.put_handle(0, 0)
        }
        (CQ, 0) => create_cq(file, driver, request),
        (QP, 0) => create_qp(file, driver, request),
        (SRQ, 0) => create_srq(file, driver, request),
        (MR, 3) => query_mr(file, request),
        (MR, 4) => reg_dmabuf_mr(file, driver, request),
        // The DESTROY methods: 0 handle, and for a queue 1 counts of events (out).
        (PD | AH, 0) | (MR, 1) => file.destroy(request, 0).map(drop),
        (CQ, 1) => file
            .destroy(request, 0)
            .and_then(|_| request.put_number(1, 8, 0)),
        (SRQ, 1) => file
            .destroy(request, 0)
            .and_then(|_| request.put_number(1, 4, 0)),
        (QP, 1) => destroy_qp(file, driver, request),
        _ => driver.method(file, request),
    }
}

/// Handles `GET_CONTEXT`: 0 number of completion vectors (out), 1 core features (out).
fn get_context(
    file: &mut UverbsFile,
    driver: &mut dyn DriverModel,
    request: &mut IoctlRequest<'_>,
) -> Result {
    const OPTIONAL_MR_ACCESS: u64 = 1;
    request.require_callers_task()?;
    request.put_optional(0, 4, 1)?;
    request.put_optional(1, 8, OPTIONAL_MR_ACCESS)?;
    ensure(!file.has_context, Errno::EINVAL)?;
    driver.alloc_context(file, request)?;
    file.has_context = true;
    Ok(())
}

/// Handles `INFO_HANDLES`, which lists objects: 0 type, 1 count (out), 2 handles (out).
fn info_handles(file: &UverbsFile, request: &mut IoctlRequest<'_>) -> Result {
    let kind = request.number(0, 8)?;
    let of_kind = file
        .objects
        .iter()
        .filter(|(_, object)| u64::from(object.kind) == kind);
    let list: Vec<_> = of_kind
        .flat_map(|(handle, _)| handle.to_le_bytes())
        .collect();
    request.put(2, &list)?;
    request.put_number(1, 4, list.len() as u64 / 4)
}

/// Handles `QUERY_PORT` for the one port, which is active: 0 port, 1 `ib_uverbs_query_port_resp` (out).
fn query_port(driver: &dyn DriverModel, request: &mut IoctlRequest<'_>) -> Result {
    ensure(
        request.number(0, 8)? == 1 && request.len(1) >= 48,
        Errno::EINVAL,
    )?;
    let (_, _, link_layer) = driver.identity();
    let (gids, pkeys, active, mtu_4096, link_up) =
        ((16, 4, 2), (20, 2, 1), (26, 1, 4), 5, (36, 1, 5));
    // The fields without a name here: 4 max_msg_sz, 22 lid, 27 max_mtu, 28 active_mtu, 34 active_width and 35
    // active_speed.
    let port = [
        (4, 4, 1 << 30),
        gids,
        pkeys,
        (22, 2, 1),
        active,
        (27, 1, mtu_4096),
        (28, 1, mtu_4096),
        (34, 1, 2),
        (35, 1, 128),
        link_up,
        (37, 1, link_layer),
    ];
    request.put(1, &build_struct(48, &port))
}

/// Builds the `ib_uverbs_gid_entry` of the only GID, at index 0: `fe80::1`, which belongs to no netdev.
fn gid_entry() -> Vec<u8> {
    build_struct(32, &[(0, 2, 0x80fe), (15, 1, 1), (20, 4, 1)])
}

/// Handles `QUERY_GID_TABLE`: 0 entry size, 1 flags, 2 entries (out), 3 count (out).
fn query_gid_table(request: &mut IoctlRequest<'_>) -> Result {
    request.flags(1, 0)?;
    ensure(
        request.number(0, 8)? == 32 && request.len(2) >= 32,
        Errno::EINVAL,
    )?;
    request.put(2, &gid_entry())?;
    request.put_number(3, 8, 1)
}

/// Handles `QUERY_GID_ENTRY`: 0 port, 1 index, 2 flags, 3 entry (out). Slot 1 is empty.
fn query_gid_entry(request: &mut IoctlRequest<'_>) -> Result {
    request.flags(2, 0)?;
    let (port, index) = (request.number(0, 8)?, request.number(1, 8)?);
    ensure(port == 1 && index < 2, Errno::EINVAL)?;
    ensure(index == 0, Errno::ENODATA)?;
    request.put(3, &gid_entry())
}

/// Handles `CQ_CREATE`: 0 new handle, 1 entries, 2 user handle, 3 completion channel, 4 vector, 5 flags, 6
/// real entries (out), 7 event file.
fn create_cq(
    file: &mut UverbsFile,
    driver: &dyn DriverModel,
    request: &mut IoctlRequest<'_>,
) -> Result {
    request.number(2, 8)?;
    request.flags(5, 3)?;
    ensure(request.number(4, 4)? == 0, Errno::EINVAL)?;
    file.event_file(request, 3, COMP_CHANNEL)?;
    file.event_file(request, 7, ASYNC_EVENT)?;
    let wanted = request.number(1, 4)?;
    let entries = driver.create_cq(file, request, wanted)?;
    file.create_in(request, 0, CQ, Vec::new(), ObjectState::None)?;
    request.put_number(6, 4, entries)
}

/// Handles `QP_CREATE`: 0 new handle, 2 PD, 3 SRQ, 4 send CQ, 5 receive CQ, 7 user handle, 8 capacities, 9
/// type, 10 flags, 12 event file, 13 real capacities (out), 14 QP number (out).
fn create_qp(
    file: &mut UverbsFile,
    driver: &dyn DriverModel,
    request: &mut IoctlRequest<'_>,
) -> Result {
    let mut uses = vec![
        file.handle(request, 2, PD)?,
        file.handle(request, 4, CQ)?,
        file.handle(request, 5, CQ)?,
    ];
    let has_srq = request.has(3);
    if has_srq {
        uses.push(file.handle(request, 3, SRQ)?);
    }
    request.flags(10, 0x1b02)?;
    file.event_file(request, 12, ASYNC_EVENT)?;
    let capacity = request.bytes(8, 20)?;
    let mut qp = Qp {
        qp_type: request.number(9, 8)?,
        user_handle: request.number(7, 8)?,
        has_srq,
        ..Qp::default()
    };
    driver.create_qp(file, request, &mut qp)?;
    request.put(13, &capacity)?;
    request.put_number(14, 4, file.next_number)?;
    file.create_in(request, 0, QP, uses, ObjectState::Qp(qp))
}

/// Handles `QP_DESTROY`, after logging the QP's doorbell: 0 handle, 1 count of events (out).
fn destroy_qp(
    file: &mut UverbsFile,
    driver: &dyn DriverModel,
    request: &mut IoctlRequest<'_>,
) -> Result {
    let object = &file.objects[&file.handle(request, 0, QP)?];
    let ObjectState::Qp(qp) = &object.state else {
        return Err(Errno::EINVAL);
    };
    driver.report_doorbell(file, request.caller, object.number, qp)?;
    request.put_number(1, 4, qp.events)?;
    file.destroy(request, 0).map(drop)
}

/// Handles `SRQ_CREATE`: 0 new handle, 1 PD, 4 user handle, 5 entries, 6 SGEs, 7 limit, 9 type, 10 event file,
/// 11 real entries (out), 12 real SGEs (out).
fn create_srq(
    file: &mut UverbsFile,
    driver: &dyn DriverModel,
    request: &mut IoctlRequest<'_>,
) -> Result {
    const BASIC: u64 = 0;
    let pd = file.handle(request, 1, PD)?;
    request.number(4, 8)?;
    request.number(7, 4)?;
    ensure(request.number(9, 8)? == BASIC, Errno::EOPNOTSUPP)?;
    file.event_file(request, 10, ASYNC_EVENT)?;
    let (entries, sges) = (request.number(5, 4)?, request.number(6, 4)?);
    driver.create_srq(file, request, entries)?;
    file.create_in(request, 0, SRQ, vec![pd], ObjectState::None)?;
    request.put_number(11, 4, entries)?;
    request.put_number(12, 4, sges)
}

/// Handles `REG_DMABUF_MR`: 0 new handle, 1 PD, 2 offset, 3 length, 4 iova, 5 descriptor, 6 access, 7 and 8
/// keys (out).
fn reg_dmabuf_mr(
    file: &mut UverbsFile,
    driver: &dyn DriverModel,
    request: &mut IoctlRequest<'_>,
) -> Result {
    let pd = file.handle(request, 1, PD)?;
    let (offset, length, iova) = (
        request.number(2, 8)?,
        request.number(3, 8)?,
        request.number(4, 8)?,
    );
    ensure((offset ^ iova) & 0xfff == 0, Errno::EINVAL)?;
    access_flags(request, 6)?;
    let flags = driver.dma_buf_flags(request)?;
    attach_dma_buf(request.descriptor(request.number(5, 4)?)?, offset, length)?;
    note!("dma-buf region of {length} bytes, flags {flags:#x}");
    create_region(
        file,
        request,
        vec![pd],
        ObjectState::Region { length, iova },
        7,
    )
}

/// Handles `QUERY_MR`: 0 handle, and the outputs 1 lkey, 2 rkey, 3 length and 4 iova.
fn query_mr(file: &UverbsFile, request: &mut IoctlRequest<'_>) -> Result {
    let object = &file.objects[&file.handle(request, 0, MR)?];
    let ObjectState::Region { length, iova } = object.state else {
        return Err(Errno::EINVAL);
    };
    request.put_number(1, 4, object.number)?;
    request.put_number(2, 4, object.number)?;
    request.put_number(3, 8, length)?;
    request.put_optional(4, 8, iova)
}

/// Handles `ADVISE_MR`, for the drivers that have it: 0 PD, 1 advice, 2 flags, 3 SGEs. Each SGE's key must be
/// that of a region.
pub fn advise_mr(file: &UverbsFile, request: &IoctlRequest<'_>) -> Result {
    file.handle(request, 0, PD)?;
    request.number(1, 8)?;
    request.flags(2, 1)?;
    let is_region = |sge: &[u8]| {
        file.objects
            .values()
            .any(|object| (object.kind, object.number) == (MR, field(sge, 12, 4)))
    };
    ensure(
        request.bytes(3, 16)?.chunks(16).all(is_region),
        Errno::ENOENT,
    )
}
