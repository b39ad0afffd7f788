//! The transport: starts QEMU with an `x-pci-proxy-dev` for each card, and serves them until it ends.
//!
//! That device has no MSI-X. So the table is kept here, and an interrupt is a store that QEMU's qtest server makes
//! for us. The guest must have one CPU: while one access waits for its reply, QEMU drops another CPU's.

mod link;

use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::process::{Command, ExitStatus};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, FdFlags, fcntl_setfd};

use crate::bus::{Bus, Cards};
use crate::memory::GuestMemory;
use crate::pci::{Function, Interrupt};
use link::{Access, Request};

/// The time between two tries of work that waits.
const RETRY_PERIOD: Duration = Duration::from_millis(1);

/// Runs QEMU's `command` with the cards on its buses `card0`, `card1` and so on.
pub fn run<C: Cards>(mut command: Command, cards: C) -> Result<ExitStatus> {
    let mut inherited = Vec::new();
    let mut connect = || -> Result<_> {
        let (ours, theirs) = UnixStream::pair()?;
        fcntl_setfd(&theirs, FdFlags::empty())?;
        let number = theirs.as_raw_fd();
        inherited.push(theirs);
        Ok((ours, number))
    };
    let (qtest, fd) = connect()?;
    command.args(["-chardev", &format!("socket,id=interrupts,fd={fd}")]);
    command.args(["-object", "qtest,id=qtest,chardev=interrupts,log=none"]);
    let mut links = Vec::new();
    for card in 0..cards.count() {
        let (link, fd) = connect()?;
        let device = format!("x-pci-proxy-dev,id=function{card},bus=card{card},fd={fd}");
        command.args(["-device", &device]);
        links.push(link);
    }
    let mut qemu = command.spawn().context("cannot start QEMU")?;
    drop(inherited);

    let mut machine = Machine {
        functions: links.iter().map(|_| Function::new(C::IDENTITY)).collect(),
        cards,
        memory: GuestMemory::default(),
        started: Instant::now(),
    };
    match machine.serve(&links, &qtest) {
        Err(error) if !is_hangup(&error) => {
            qemu.kill()?;
            qemu.wait()?;
            Err(error.context("cannot serve QEMU"))
        }
        _ => Ok(qemu.wait()?),
    }
}

/// Whether an error says only that QEMU has ended.
fn is_hangup(error: &anyhow::Error) -> bool {
    let kind = error.downcast_ref().map(io::Error::kind);
    matches!(
        kind,
        Some(ErrorKind::BrokenPipe | ErrorKind::ConnectionReset)
    )
}

struct Machine<C> {
    cards: C,
    functions: Vec<Function>,
    memory: GuestMemory,
    started: Instant,
}

impl<C: Cards> Machine<C> {
    fn serve(&mut self, links: &[UnixStream], mut qtest: &UnixStream) -> Result<()> {
        let period = Timespec::try_from(RETRY_PERIOD)?;
        let sockets = links.iter().chain([qtest]);
        let mut polled: Vec<_> = sockets
            .map(|socket| PollFd::new(socket, PollFlags::IN))
            .collect();
        let mut next_retry = Duration::ZERO;
        loop {
            match poll(&mut polled, self.cards.is_waiting().then_some(&period)) {
                Err(Errno::INTR) => continue,
                result => result?,
            };
            let ready = |index: usize| !polled[index].revents().is_empty();
            // The qtest server acknowledges each store, and that is of no interest.
            if ready(links.len()) && qtest.read(&mut [0; 4096])? == 0 {
                return Ok(());
            }
            for (card, socket) in links.iter().enumerate().filter(|&(card, _)| ready(card)) {
                let Some(request) = link::receive(socket)? else {
                    return Ok(());
                };
                if let Some(loaded) = self.handle(card, request) {
                    // Interrupts go first: after the reply, the guest may take their vectors away.
                    self.interrupt(qtest)?;
                    link::reply(socket, loaded)?;
                }
            }
            let now = self.started.elapsed();
            if self.cards.is_waiting() && now >= next_retry {
                self.cards.retry(Bus {
                    memory: &self.memory,
                    now,
                });
                self.interrupt(qtest)?;
                next_retry = self.started.elapsed() + RETRY_PERIOD;
            }
        }
    }

    /// Gives the reply, if QEMU waits for one.
    fn handle(&mut self, card: usize, request: Request) -> Option<[u8; 8]> {
        let mut loaded = [0; 8];
        let function = &mut self.functions[card];
        match request {
            Request::Memory(memory) => {
                self.memory = memory;
                return None;
            }
            Request::InterruptLine => return None,
            Request::Reset => {
                *function = Function::new(C::IDENTITY);
                self.cards.reset(card);
            }
            Request::Config(Access {
                address,
                length,
                stored,
            }) => {
                let offset = usize::try_from(address).unwrap_or(usize::MAX);
                match stored {
                    Some(data) => function.write_config(offset, &data[..length]),
                    None => function.read_config(offset, &mut loaded[..length]),
                }
            }
            Request::Bar(Access {
                address,
                length,
                stored,
            }) => {
                let Some(register) = function.decode(address) else {
                    return Some(loaded);
                };
                let bus = Bus {
                    memory: &self.memory,
                    now: self.started.elapsed(),
                };
                match (function.msix_bytes(register, length), stored) {
                    (Some(table), Some(data)) => table.copy_from_slice(&data[..length]),
                    (Some(table), None) => loaded[..length].copy_from_slice(table),
                    (None, Some(data)) => self.cards.write(bus, card, register, &data[..length]),
                    (None, None) => self.cards.read(bus, card, register, &mut loaded[..length]),
                }
            }
        }
        Some(loaded)
    }

    fn interrupt(&mut self, mut qtest: &UnixStream) -> io::Result<()> {
        for (card, function) in self.functions.iter_mut().enumerate() {
            for Interrupt { address, data } in
                function.deliverable(self.cards.take_interrupts(card))
            {
                qtest.write_all(format!("writel {address:#x} {data:#x}\n").as_bytes())?;
            }
        }
        Ok(())
    }
}
