//! Tests of the cards through their BARs, without QEMU.

mod commands;
mod driver;
mod traffic;
