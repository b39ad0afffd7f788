//! The protocol of QEMU's `x-pci-proxy-dev`: `MPQemuMsg` in its `include/hw/remote/mpqemu-link.h`.

use std::fs::File;
use std::io::{IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, bail, ensure};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};

use crate::memory::{GuestMemory, Region, Span};

const SYNC_SYSMEM: u32 = 0;
const RET: u64 = 1;
const PCI_CFGWRITE: u32 = 2;
const PCI_CFGREAD: u32 = 3;
const BAR_WRITE: u32 = 4;
const BAR_READ: u32 = 5;
const SET_IRQFD: u32 = 6;
const DEVICE_RESET: u32 = 7;

const MAX_REGIONS: usize = 8;
/// The size of the largest body, which has an address, a size and an offset for each region.
const MAX_BODY: usize = 3 * 8 * MAX_REGIONS;

/// A load or a store of up to 8 bytes.
pub struct Access {
    /// An offset in configuration space, or a physical address.
    pub address: u64,
    /// The number of bytes.
    pub length: usize,
    /// What is stored, or `None` for a load.
    pub stored: Option<[u8; 8]>,
}

/// A message from QEMU.
pub enum Request {
    /// The guest's RAM has a new layout. QEMU expects no reply.
    Memory(GuestMemory),
    /// Descriptors for the INTx line, which works only under KVM. QEMU expects no reply.
    InterruptLine,
    /// An access to configuration space.
    Config(Access),
    /// An access to a BAR.
    Bar(Access),
    /// The machine is being reset.
    Reset,
}

/// The `N` bytes at `offset`, which is a constant that lies within `bytes`.
fn array<const N: usize>(bytes: &[u8], offset: usize) -> [u8; N] {
    std::array::from_fn(|index| bytes[offset + index])
}

/// Waits for the next message. `None` means that QEMU has ended.
pub fn receive(mut socket: &UnixStream) -> Result<Option<Request>> {
    let mut header = [0; 16];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_REGIONS))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let buffers = &mut [IoSliceMut::new(&mut header)];
    let received = match recvmsg(socket, buffers, &mut control, RecvFlags::CMSG_CLOEXEC) {
        Ok(message) if message.bytes > 0 => message.bytes,
        Ok(_) | Err(rustix::io::Errno::CONNRESET) => return Ok(None),
        Err(error) => return Err(error.into()),
    };
    socket.read_exact(&mut header[received..])?;
    let command = u32::from_ne_bytes(array(&header, 0));
    let size = usize::try_from(u64::from_ne_bytes(array(&header, 8)))?;
    let mut body = [0; MAX_BODY];
    socket.read_exact(body.get_mut(..size).context("a message is too long")?)?;

    let word = |offset| u32::from_ne_bytes(array(&body, offset));
    let long = |offset| u64::from_ne_bytes(array(&body, offset));
    let access = |address, length: u32, stored: Option<u64>| {
        ensure!(length <= 8, "an access has {length} bytes");
        let (length, stored) = (usize::try_from(length)?, stored.map(u64::to_le_bytes));
        Ok(Access {
            address,
            length,
            stored,
        })
    };
    Ok(Some(match command {
        SYNC_SYSMEM => {
            let files = control.drain().flat_map(|message| match message {
                RecvAncillaryMessage::ScmRights(files) => files.map(File::from).collect(),
                _ => Vec::new(),
            });
            let regions = files.zip(0..MAX_REGIONS).map(|(file, index)| {
                let [address, length, offset] =
                    [0, 1, 2].map(|row| long(8 * (row * MAX_REGIONS + index)));
                Region {
                    span: Span { address, length },
                    file,
                    offset,
                }
            });
            Request::Memory(GuestMemory(regions.collect()))
        }
        PCI_CFGWRITE => Request::Config(access(word(0).into(), word(8), Some(word(4).into()))?),
        PCI_CFGREAD => Request::Config(access(word(0).into(), word(8), None)?),
        BAR_WRITE => Request::Bar(access(long(0), word(16), Some(long(8)))?),
        BAR_READ => Request::Bar(access(long(0), word(16), None)?),
        SET_IRQFD => Request::InterruptLine,
        DEVICE_RESET => Request::Reset,
        _ => bail!("message {command} is unknown: the cards follow the protocol of QEMU 7.2"),
    }))
}

/// Ends an access or a reset. `loaded` is the result of a load.
pub fn reply(mut socket: &UnixStream, loaded: [u8; 8]) -> std::io::Result<()> {
    let message = [RET, 8, u64::from_le_bytes(loaded)].map(u64::to_ne_bytes);
    socket.write_all(message.as_flattened())
}
