//! The model of the legacy `write` commands, after the kernel's `uverbs_cmd.c`. The proxy sends each inside
//! the ioctl method `INVOKE_WRITE`. Offsets are those of the structs in `rdma/ib_user_verbs.h`.

use proxycore::Errno;

use crate::bytes::{build_struct, field};
use crate::driver::DriverModel;
use crate::file::kind::*;
use crate::file::{ObjectState, QPT_RC, UverbsFile};
use crate::memory::{check_access, pin_region};
use crate::request::{IoctlRequest, Result, ensure};

/// The attribute with the command's request.
const CORE_IN: u16 = 0;
/// The attribute for the command's response.
const CORE_OUT: u16 = 1;

// The commands' numbers. Bit 31 marks an extended command.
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

/// Runs the command whose number is in attribute 2.
pub fn run(
    file: &mut UverbsFile,
    driver: &dyn DriverModel,
    request: &mut IoctlRequest<'_>,
) -> Result {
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
            file.create(request, PD, Vec::new(), ObjectState::None)?
                .to_le_bytes()
                .to_vec()
        }
        CREATE_AH => {
            // Request: 16 pd_handle.
            let pd = file.lookup(read(16, 4), PD)?;
            driver.create_ah(request, number)?;
            file.create(request, AH, vec![pd], ObjectState::None)?
                .to_le_bytes()
                .to_vec()
        }
        REG_MR => {
            // Request: 8 start, 16 length, 24 hca_va, 32 pd_handle, 36 access_flags. Response: handle, lkey,
            // rkey.
            let (pd, length, iova) = (file.lookup(read(32, 4), PD)?, read(16, 8), read(24, 8));
            pin_region(
                file,
                request,
                read(8, 8),
                length,
                check_access(read(36, 4))?,
            )?;
            let handle =
                file.create(request, MR, vec![pd], ObjectState::Region { length, iova })?;
            build_struct(12, &[(0, 4, handle.into()), (4, 4, number), (8, 4, number)])
        }
        CREATE_COMP_CHANNEL => {
            file.new_event_file(request, COMP_CHANNEL)?;
            vec![0; 4]
        }
        RESIZE_CQ => {
            // Request: 8 cq_handle, 12 cqe. Response: cqe.
            file.lookup(read(8, 4), CQ)?;
            build_struct(8, &[(0, 4, driver.resize_cq(file, request, read(12, 4))?)])
        }
        QUERY_QP => {
            let ObjectState::Qp(qp) = file.state(file.lookup(read(8, 4), QP)?) else {
                return Err(Errno::EINVAL);
            };
            // Response: 108 qp_state, 116 port_num.
            build_struct(128, &[(108, 1, qp.state), (116, 1, 1)])
        }
        _ => {
            // MODIFY_QP, or EX_MODIFY_QP, whose response holds its own length.
            modify_qp(file, &body)?;
            driver.modify_qp(request)?;
            build_struct(8, &[(4, 4, 8)])
        }
    };
    if response_size > 0 {
        request.put(CORE_OUT, &response)
    } else {
        Ok(())
    }
}

/// Builds an `ib_uverbs_ex_query_device_resp` for a buffer of `room` bytes.
fn describe_device(driver: &dyn DriverModel, room: usize) -> Vec<u8> {
    let (vendor, part, _) = driver.identity();
    // fw_ver, node_guid, vendor_id and vendor_part_id.
    let identity = [(0, 8, 28 << 32), (8, 8, 1), (40, 4, vendor), (44, 4, part)];
    // max_mr_size, page_size_cap, max_pkeys, phys_port_cnt and response_length.
    let sizes = [
        (24, 8, u64::MAX),
        (32, 8, !0xfff),
        (168, 2, 1),
        (171, 1, 1),
        (180, 4, room.min(304) as u64),
    ];
    let (on_demand_paging, device_memory) = ((184, 8, 1), (288, 8, 128 << 10));
    // max_qp, max_qp_wr, max_cq, max_cqe, max_mr, max_pd, max_ah, max_srq and max_srq_wr.
    let counts = [52, 56, 72, 76, 80, 84, 144, 156, 160].map(|offset| (offset, 4, 1 << 15));
    // max_sge, max_sge_rd, max_qp_rd_atom, max_qp_init_rd_atom and max_srq_sge.
    let depths = [64, 68, 88, 100, 164].map(|offset| (offset, 4, 16));
    build_struct(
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

/// Applies an `ib_uverbs_modify_qp`. Like `ib_modify_qp_is_ok`, it checks that the transition exists and that
/// its required attributes are given.
fn modify_qp(file: &mut UverbsFile, body: &[u8]) -> Result {
    const RESET: u64 = 0;
    const INIT: u64 = 1;
    const RTR: u64 = 2;
    const RTS: u64 = 3;
    const ERROR: u64 = 6;
    const LAST_WQE_REACHED: u64 = 16;
    // Request: 64 qp_handle, 68 attr_mask (bit 0 selects the state), 96 qp_state.
    let ObjectState::Qp(qp) = file.state(file.lookup(field(body, 64, 4), QP)?) else {
        return Err(Errno::EINVAL);
    };
    let changes = field(body, 68, 4);
    let state = if changes & 1 != 0 {
        field(body, 96, 1)
    } else {
        qp.state
    };
    // The bits of `ib_qp_attr_mask` that each transition needs, for RC and for datagram QPs.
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
        file.send_async_event(user_handle, LAST_WQE_REACHED)?;
    }
    Ok(())
}
