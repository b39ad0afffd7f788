//! The core's methods, after `uverbs_std_types*.c`.

use proxycore::Errno;

use crate::commands;
use crate::file::kind::*;
use crate::file::{Detail, Driver, File, Qp, attach};
use crate::request::{Request, Result, ensure, field, record};

const ACCESS: u64 = 0x3ff | (0x3ff << 20);
const ACCESS_ON_DEMAND: u64 = 1 << 6;

pub fn run(file: &mut File, driver: &mut dyn Driver, request: &mut Request<'_>) -> Result {
    if (request.object, request.method) == (DEVICE, 3) {
        return get_context(file, driver, request);
    }
    ensure(file.has_context, Errno::EINVAL)?;
    match (request.object, request.method) {
        (DEVICE, 0) => commands::run(file, driver, request),
        (DEVICE, 1) => info_handles(file, request),
        (DEVICE, 2) => query_port(driver, request),
        (DEVICE, 5) => query_gid_table(request),
        (DEVICE, 6) => query_gid_entry(request),
        (DEVICE, 7) => {
            ensure(request.number(0, 8)? == 1, Errno::EINVAL)?;
            request.put_number(1, 8, 4000)
        }
        (ASYNC_EVENT, 0) => {
            file.new_event_file(request, ASYNC_EVENT)?;
            request.put_word(0, 0)
        }
        (CQ, 0) => create_cq(file, driver, request),
        (QP, 0) => create_qp(file, driver, request),
        (SRQ, 0) => create_srq(file, driver, request),
        (MR, 3) => query_mr(file, request),
        (MR, 4) => reg_dmabuf_mr(file, driver, request),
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

fn get_context(file: &mut File, driver: &mut dyn Driver, request: &mut Request<'_>) -> Result {
    const OPTIONAL_MR_ACCESS: u64 = 1;
    request.in_callers_task()?;
    request.put_optional(0, 4, 1)?;
    request.put_optional(1, 8, OPTIONAL_MR_ACCESS)?;
    ensure(!file.has_context, Errno::EINVAL)?;
    driver.context(file, request)?;
    file.has_context = true;
    Ok(())
}

fn info_handles(file: &File, request: &mut Request<'_>) -> Result {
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

fn query_port(driver: &dyn Driver, request: &mut Request<'_>) -> Result {
    ensure(
        request.number(0, 8)? == 1 && request.len(1) >= 48,
        Errno::EINVAL,
    )?;
    let (_, _, link_layer) = driver.identity();
    let (gids, pkeys, active, mtu_4096, link_up) =
        ((16, 4, 2), (20, 2, 1), (26, 1, 4), 5, (36, 1, 5));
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
    request.put(1, &record(48, &port))
}

/// The table's one entry, at index 0: a link-local GID, which belongs to no network interface.
fn gid_entry() -> Vec<u8> {
    record(32, &[(0, 2, 0x80fe), (15, 1, 1), (20, 4, 1)])
}

fn query_gid_table(request: &mut Request<'_>) -> Result {
    request.flags(1, 0)?;
    ensure(
        request.number(0, 8)? == 32 && request.len(2) >= 32,
        Errno::EINVAL,
    )?;
    request.put(2, &gid_entry())?;
    request.put_number(3, 8, 1)
}

fn query_gid_entry(request: &mut Request<'_>) -> Result {
    request.flags(2, 0)?;
    let (port, index) = (request.number(0, 8)?, request.number(1, 8)?);
    ensure(port == 1 && index < 2, Errno::EINVAL)?;
    ensure(index == 0, Errno::ENODATA)?;
    request.put(3, &gid_entry())
}

fn create_cq(file: &mut File, driver: &dyn Driver, request: &mut Request<'_>) -> Result {
    request.number(2, 8)?;
    request.flags(5, 3)?;
    ensure(request.number(4, 4)? == 0, Errno::EINVAL)?;
    file.event_file(request, 3, COMP_CHANNEL)?;
    file.event_file(request, 7, ASYNC_EVENT)?;
    let wanted = request.number(1, 4)?;
    let entries = driver.create_cq(file, request, wanted)?;
    file.create_in(request, 0, CQ, Vec::new(), Detail::None)?;
    request.put_number(6, 4, entries)
}

fn create_qp(file: &mut File, driver: &dyn Driver, request: &mut Request<'_>) -> Result {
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
    file.create_in(request, 0, QP, uses, Detail::Qp(qp))
}

fn destroy_qp(file: &mut File, driver: &dyn Driver, request: &mut Request<'_>) -> Result {
    let object = &file.objects[&file.handle(request, 0, QP)?];
    let Detail::Qp(qp) = &object.detail else {
        return Err(Errno::EINVAL);
    };
    driver.report_doorbell(file, request.caller, object.number, qp)?;
    request.put_number(1, 4, qp.events)?;
    file.destroy(request, 0).map(drop)
}

fn create_srq(file: &mut File, driver: &dyn Driver, request: &mut Request<'_>) -> Result {
    const BASIC: u64 = 0;
    let pd = file.handle(request, 1, PD)?;
    request.number(4, 8)?;
    request.number(7, 4)?;
    ensure(request.number(9, 8)? == BASIC, Errno::EOPNOTSUPP)?;
    file.event_file(request, 10, ASYNC_EVENT)?;
    let (entries, sges) = (request.number(5, 4)?, request.number(6, 4)?);
    driver.create_srq(file, request, entries)?;
    file.create_in(request, 0, SRQ, vec![pd], Detail::None)?;
    request.put_number(11, 4, entries)?;
    request.put_number(12, 4, sges)
}

/// `ib_check_mr_access`
pub fn check_access(access: u64) -> Result<u64> {
    const LOCAL_WRITE: u64 = 1;
    const REMOTE_WRITE_OR_ATOMIC: u64 = 2 | 8;
    let is_consistent = access & REMOTE_WRITE_OR_ATOMIC == 0 || access & LOCAL_WRITE != 0;
    ensure(access & !ACCESS == 0 && is_consistent, Errno::EINVAL).map(|()| access)
}

pub fn access(request: &Request<'_>, id: u16) -> Result<u64> {
    check_access(request.flags(id, ACCESS)?)
}

/// A region of the caller's memory.
pub fn pin_region(
    file: &File,
    request: &Request<'_>,
    address: u64,
    length: u64,
    access: u64,
) -> Result {
    note!("region of {length} bytes, access {access:#x}");
    match access & ACCESS_ON_DEMAND {
        0 => file.pin(request, address, length),
        _ => request.in_callers_task(),
    }
}

/// Makes a region for a method whose handle is attribute 0, and whose keys are `lkey` and the next.
pub fn create_region(
    file: &mut File,
    request: &mut Request<'_>,
    uses: Vec<u32>,
    region: Detail,
    lkey: u16,
) -> Result {
    request.put_number(lkey, 4, file.next_number)?;
    request.put_number(lkey + 1, 4, file.next_number)?;
    file.create_in(request, 0, MR, uses, region)
}

fn reg_dmabuf_mr(file: &mut File, driver: &dyn Driver, request: &mut Request<'_>) -> Result {
    let pd = file.handle(request, 1, PD)?;
    let (offset, length, iova) = (
        request.number(2, 8)?,
        request.number(3, 8)?,
        request.number(4, 8)?,
    );
    ensure((offset ^ iova) & 0xfff == 0, Errno::EINVAL)?;
    access(request, 6)?;
    let flags = driver.dma_buf_flags(request)?;
    attach(request.descriptor(request.number(5, 4)?)?, offset, length)?;
    note!("dma-buf region of {length} bytes, flags {flags:#x}");
    create_region(file, request, vec![pd], Detail::Region { length, iova }, 7)
}

fn query_mr(file: &File, request: &mut Request<'_>) -> Result {
    let object = &file.objects[&file.handle(request, 0, MR)?];
    let Detail::Region { length, iova } = object.detail else {
        return Err(Errno::EINVAL);
    };
    request.put_number(1, 4, object.number)?;
    request.put_number(2, 4, object.number)?;
    request.put_number(3, 8, length)?;
    request.put_optional(4, 8, iova)
}

/// Every key in the list must be that of a region.
pub fn advise_mr(file: &File, request: &Request<'_>) -> Result {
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
