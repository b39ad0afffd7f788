//! Runs QEMU with two emulated RDMA cards, for `scripts/guest`.
//!
//! [`qemu`] is the transport, and knows nothing of RDMA. A kind of card, such as [`connectx`], knows nothing of
//! QEMU. They meet in [`bus::Cards`].

mod bus;
mod connectx;
mod efa;
mod errors;
mod field;
mod memory;
mod pci;
mod qemu;
mod table;

use std::env;
use std::process::{Command, ExitCode};

use anyhow::{Result, bail};

const USAGE: &str = "Usage: rdmaproxy-cards connectx|roce|efa QEMU [ARG]...

QEMU's arguments must give the guest one CPU, shared memory (memory-backend-memfd), and
the empty PCI buses card0 and card1. `scripts/guest --machine connectx` does that.";

/// The number of cards in the guest.
const CARDS: u16 = 2;

fn main() -> Result<ExitCode> {
    let mut words = env::args_os().skip(1);
    let (Some(kind), Some(program)) = (words.next(), words.next()) else {
        bail!(USAGE);
    };
    let mut command = Command::new(program);
    command.args(words);
    let status = match kind.to_str() {
        Some("connectx") => qemu::run(command, connectx::Fabric::new(CARDS))?,
        Some("roce") => qemu::run(command, connectx::Fabric::roce(CARDS))?,
        Some("efa") => qemu::run(command, efa::Network::new(CARDS))?,
        _ => bail!("there is no card named {}\n{USAGE}", kind.display()),
    };
    if !status.success() {
        bail!("QEMU ended with {status}");
    }
    Ok(ExitCode::SUCCESS)
}
