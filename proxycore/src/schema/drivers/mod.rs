//! The schemas, or allow-lists of calls, of the supported kernel drivers. A device of any other
//! driver cannot be given to a sandbox.

mod bnxt_re;
mod efa;
mod irdma;
mod mlx5;
mod rxe;
mod siw;

pub(super) use mlx5::UMEM as DEVX_UMEM;

use itertools::Itertools;

use super::Driver;

/// Every driver that has a schema.
pub const ALL: &[&Driver] = &[
    &mlx5::DRIVER,
    &efa::DRIVER,
    &irdma::DRIVER,
    &bnxt_re::DRIVER,
    &rxe::DRIVER,
    &siw::DRIVER,
];

/// The names in `enum rdma_driver_id`, by value, for naming a driver that has no schema.
pub const KERNEL_NAMES: &[&str] = &[
    "unknown",
    "mlx5",
    "mlx4",
    "cxgb3",
    "cxgb4",
    "mthca",
    "bnxt_re",
    "ocrdma",
    "nes",
    "irdma",
    "vmw_pvrdma",
    "qedr",
    "hns",
    "usnic",
    "rxe",
    "hfi1",
    "qib",
    "efa",
    "siw",
    "erdma",
    "mana",
    "ionic",
];

/// The error for a device whose driver has no schema.
#[derive(Debug, thiserror::Error)]
#[error(
    "its driver, {driver}, has no schema, so its calls cannot be checked; grant a device of {}, or add a schema",
    ALL.iter().map(|driver| driver.name).join(", ")
)]
pub struct NoSchema {
    driver: String,
}

/// Looks up a driver's schema by its value in `enum rdma_driver_id`.
pub fn by_id(id: u32) -> Result<&'static Driver, NoSchema> {
    ALL.iter()
        .copied()
        .find(|driver| driver.id == id)
        .ok_or_else(|| NoSchema {
            driver: KERNEL_NAMES
                .get(id as usize)
                .map_or_else(|| format!("number {id}"), |name| (*name).to_owned()),
        })
}
