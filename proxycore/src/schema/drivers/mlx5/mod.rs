//! The allow-list of calls for NVIDIA's ConnectX, from `mlx5-abi.h` and `mlx5_user_ioctl_cmds.h`.
//!
//! `verbs` and `data` hold what ordinary programs use, `devx` and `firmware` the direct commands to
//! the firmware, and `flow` the steering of packets.

mod buffers;
mod data;
mod devx;
mod firmware;
mod flow;
mod verbs;

use nix::unistd::{SysconfVar, sysconf};

use crate::policy::{Feature, Features};
use crate::schema::{Driver, methods};
use crate::{Errno, Failure, MmapArgs};

pub use devx::UMEM;

/// `RDMA_DRIVER_MLX5` in the kernel's `enum rdma_driver_id`.
const DRIVER_ID: u32 = 1;

pub const DRIVER: Driver = Driver {
    methods: &[
        methods::REG_MR,
        methods::DMAH_ALLOC,
        methods::DMAH_FREE,
        methods::DMABUF_ALLOC,
        verbs::QUERY_PORT,
        verbs::DATA_DIRECT_PATH,
        verbs::PD_QUERY,
        verbs::DM_MAP_OP_ADDR,
        verbs::DM_QUERY,
        verbs::UAR_ALLOC,
        verbs::UAR_DESTROY,
        devx::OTHER,
        devx::QUERY_UAR,
        devx::QUERY_EQN,
        devx::SUBSCRIBE_EVENT,
        devx::OBJ_CREATE,
        devx::OBJ_DESTROY,
        devx::OBJ_MODIFY,
        devx::OBJ_QUERY,
        devx::OBJ_ASYNC_QUERY,
        devx::UMEM_REG,
        devx::UMEM_DEREG,
        devx::CMD_FD_ALLOC,
        devx::EVENT_FD_ALLOC,
        devx::VAR_ALLOC,
        devx::VAR_DESTROY,
        devx::PP_ALLOC,
        devx::PP_DESTROY,
        flow::CREATE,
        flow::DESTROY,
        flow::MATCHER_CREATE,
        flow::MATCHER_DESTROY,
        flow::MODIFY_HEADER,
        flow::PACKET_REFORMAT,
        flow::ANCHOR_CREATE,
        flow::ANCHOR_DESTROY,
    ],
    extensions: verbs::EXTENSIONS,
    firmware: firmware::RULES,
    map_check: Some(check_mapping),
    ..Driver::new("mlx5", DRIVER_ID, data::ALL)
};

/// Checks an `mmap` by its command, which is the second byte of the page offset. The commands that
/// are not named here give the context only its own pages and the read-only clock, and are allowed.
fn check_mapping(mapping: &MmapArgs, features: &Features) -> Result<(), Failure> {
    const CONTIGUOUS_PAGES: u64 = 1;
    const DEVICE_MEM: u64 = 8;
    let Ok(Some(page_size @ 1..)) = sysconf(SysconfVar::PAGE_SIZE) else {
        return Err(Failure::refused(Errno::EIO, "the page size is unknown"));
    };
    match ((mapping.offset / page_size.cast_unsigned()) >> 8) & 0xff {
        // The kernel refuses this too, with ENOSYS. Our reply goes through FUSE, which does not
        // carry that error, so it is EINVAL.
        CONTIGUOUS_PAGES => Err(Failure::invalid("the kernel hands out no contiguous pages")),
        DEVICE_MEM => features.require(Feature::DeviceMemory, Errno::EOPNOTSUPP),
        _ => Ok(()),
    }
}
