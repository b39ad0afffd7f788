//! The card's tests. They reach it only as a guest does: through its BAR and through memory.

mod commands;
mod driver;
mod traffic;
