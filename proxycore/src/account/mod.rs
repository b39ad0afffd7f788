//! Who holds what. Charges are made before a call, and settled by what the kernel says.

mod budget;
mod inventory;
mod ledger;
mod regions;
mod revoked;
mod watches;

pub use budget::{Budget, Charge};
pub(crate) use inventory::Inventory;
pub(crate) use ledger::Ledger;
pub(crate) use watches::{Owner, Watcher};
