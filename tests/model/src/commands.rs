//! The legacy commands inside `INVOKE_WRITE`, after `uverbs_cmd.c`.

use proxycore::Errno;

use crate::file::kind::*;
use crate::file::{Detail, Driver, File, QPT_RC};
use crate::methods::{check_access, pin_region};
use crate::request::{Request, Result, ensure, field, record};

const CORE_IN: u16 = 0;
const CORE_OUT: u16 = 1;

const QUERY_DEVICE: u64 = 1;
const EX_QUERY_DEVICE: u64 = 1 << 31 | QUERY_DEVICE;
const ALLOC_PD: u64 = 3;
const CREATE_AH: u64 = 5;
const REG_MR: u64 = 9;
const CREATE_COMP_CHANNEL: u64 = 17;
const RESIZE_CQ: u64 = 19;
const QUERY_QP: u64 = 25;
const MODIFY_QP: u64 = 26;
const EX_MODIFY_QP: u64 = 1 << 31 | MODIFY_QP;

pub fn run(file: &mut File, driver: &dyn Driver, request: &mut Request<'_>) -> Result {
    let command = request.number(2, 8)?;
    let (request_size, response_size) = match command {
        QUERY_DEVICE => (8, 176),
        EX_QUERY_DEVICE => (8, 184),
        ALLOC_PD | CREATE_COMP_CHANNEL => (8, 4),
        CREATE_AH => (56, 4),
        REG_MR => (40, 12),
        RESIZE_CQ => (16, 8),
        QUERY_QP => (16, 128),
        MODIFY_QP => (112, 0),
        EX_MODIFY_QP => (112, 8),
        _ => return Err(Errno::EOPNOTSUPP),
    };
    ensure(
        request.len(CORE_IN) >= request_size && request.len(CORE_OUT) >= response_size,
        Errno::ENOSPC,
    )?;
    let body = request.bytes(CORE_IN, 0)?;
    let read = |offset, size| field(&body, offset, size);
    let number = file.next_number;
    let response = match command {
        QUERY_DEVICE | EX_QUERY_DEVICE => {
            driver.query_device(request)?;
            describe_device(driver, request.len(CORE_OUT))
        }
        ALLOC_PD => {
            driver.alloc_pd(request, number)?;
            file.create(request, PD, Vec::new(), Detail::None)?
                .to_le_bytes()
                .to_vec()
        }
        CREATE_AH => {
            let pd = file.lookup(read(16, 4), PD)?;
            driver.create_ah(request, number)?;
            file.create(request, AH, vec![pd], Detail::None)?
                .to_le_bytes()
                .to_vec()
        }
        REG_MR => {
            let (pd, length, iova) = (file.lookup(read(32, 4), PD)?, read(16, 8), read(24, 8));
            pin_region(
                file,
                request,
                read(8, 8),
                length,
                check_access(read(36, 4))?,
            )?;
            let handle = file.create(request, MR, vec![pd], Detail::Region { length, iova })?;
            record(12, &[(0, 4, handle.into()), (4, 4, number), (8, 4, number)])
        }
        CREATE_COMP_CHANNEL => {
            file.new_event_file(request, COMP_CHANNEL)?;
            vec![0; 4]
        }
        RESIZE_CQ => {
            file.lookup(read(8, 4), CQ)?;
            record(8, &[(0, 4, driver.resize_cq(file, request, read(12, 4))?)])
        }
        QUERY_QP => {
            let Detail::Qp(qp) = file.detail(file.lookup(read(8, 4), QP)?) else {
                return Err(Errno::EINVAL);
            };
            record(128, &[(108, 1, qp.state), (116, 1, 1)])
        }
        _ => {
            modify_qp(file, &body)?;
            driver.modify_qp(request)?;
            record(8, &[(4, 4, 8)])
        }
    };
    if response_size > 0 {
        request.put(CORE_OUT, &response)
    } else {
        Ok(())
    }
}

fn describe_device(driver: &dyn Driver, room: usize) -> Vec<u8> {
    let (vendor, part, _) = driver.identity();
    let identity = [(0, 8, 28 << 32), (8, 8, 1), (40, 4, vendor), (44, 4, part)];
    let sizes = [
        (24, 8, u64::MAX),
        (32, 8, !0xfff),
        (168, 2, 1),
        (171, 1, 1),
        (180, 4, room.min(304) as u64),
    ];
    let (on_demand_paging, device_memory) = ((184, 8, 1), (288, 8, 128 << 10));
    // The most QPs, requests, CQs, completions, regions, PDs, AHs, SRQs and their requests.
    let counts = [52, 56, 72, 76, 80, 84, 144, 156, 160].map(|offset| (offset, 4, 1 << 15));
    // The most scatter entries, and reads under way.
    let depths = [64, 68, 88, 100, 164].map(|offset| (offset, 4, 16));
    record(
        304,
        &[
            &identity[..],
            &sizes,
            &counts,
            &depths,
            &[on_demand_paging, device_memory],
        ]
        .concat(),
    )
}

/// `ib_modify_qp_is_ok`, as far as what each step must bring.
fn modify_qp(file: &mut File, body: &[u8]) -> Result {
    const RESET: u64 = 0;
    const INIT: u64 = 1;
    const RTR: u64 = 2;
    const RTS: u64 = 3;
    const ERROR: u64 = 6;
    const LAST_WQE_REACHED: u64 = 16;
    let Detail::Qp(qp) = file.detail(file.lookup(field(body, 64, 4), QP)?) else {
        return Err(Errno::EINVAL);
    };
    let changes = field(body, 68, 4);
    let state = if changes & 1 != 0 {
        field(body, 96, 1)
    } else {
        qp.state
    };
    let required = match (qp.state, state, qp.qp_type == QPT_RC) {
        (RESET, INIT, true) => 0x38,
        (INIT, RTR, true) => 0x12_9180,
        (RTR, RTS, true) => 0x1_2e00,
        (RESET, INIT, false) => 0x70,
        (RTR, RTS, false) => 0x1_0000,
        (INIT, INIT | RTR, _) | (RTS, RTS, _) | (_, RESET | ERROR, _) => 0,
        _ => return Err(Errno::EINVAL),
    };
    ensure(changes & required == required, Errno::EINVAL)?;
    qp.state = state;
    if state == ERROR && qp.has_srq {
        qp.events += 1;
        let user_handle = qp.user_handle;
        file.raise(user_handle, LAST_WQE_REACHED)?;
    }
    Ok(())
}
