//! Network interfaces (netdevs), through rtnetlink: moving them into a container and back, saving and restoring
//! their addresses and routes, and filtering what the host's stack receives from them.

pub mod config;
pub mod filter;
pub mod lender;
pub mod namespace;
