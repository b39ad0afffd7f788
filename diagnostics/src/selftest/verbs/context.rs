//! An open RDMA device (`ibv_context`), and its queries.

use std::io;
use std::net::Ipv6Addr;

use super::ffi;
use super::library::{Library, status};
use super::owned::OwnedObject;

/// An open device.
pub struct DeviceContext<'a> {
    /// The library that opened the device.
    pub(super) library: &'a Library,
    /// The `ibv_context`.
    pub(super) object: OwnedObject<'a>,
}

impl<'a> DeviceContext<'a> {
    /// Opens the device called `name`.
    pub fn open(library: &'a Library, name: &str) -> io::Result<Self> {
        let listed = library.devices().find(|(listed, _)| listed == name);
        let (_, device) = listed.ok_or_else(|| io::Error::other("libibverbs does not list it"))?;
        // SAFETY: the device is from the library's list, which is never freed.
        let object = unsafe {
            OwnedObject::new((library.ibv_open_device)(device), library.ibv_close_device)
        }?;
        Ok(Self { library, object })
    }

    /// The driver's functions for posting and polling.
    pub(super) fn ops(&self) -> &ffi::ContextPrefix {
        // SAFETY: an `ibv_context` starts with these fields, which do not change once it is open.
        unsafe { &*self.object.pointer.cast() }
    }

    /// Queries the device's attributes.
    pub fn device(&self) -> io::Result<ffi::DeviceAttr> {
        let mut attr = ffi::DeviceAttr::default();
        // SAFETY: the context is open, and `attr` has the size of the C struct.
        status(unsafe { (self.library.ibv_query_device)(self.object.pointer, &mut attr) })?;
        Ok(attr)
    }

    /// Queries a port's attributes.
    pub fn port(&self, port: u8) -> io::Result<ffi::PortAttr> {
        let mut attr = ffi::PortAttr::default();
        // SAFETY: the context is open, and `attr` is at least as large as the C struct.
        status(unsafe { (self.library.ibv_query_port)(self.object.pointer, port, &mut attr) })?;
        Ok(attr)
    }

    /// Reads a slot of a port's GID table, which lists the port's addresses.
    pub fn gid(&self, port: u8, index: u8) -> io::Result<Ipv6Addr> {
        let mut halves = [0; 2];
        // SAFETY: the context is open, and `halves` has the size and alignment of an `ibv_gid`.
        status(unsafe {
            (self.library.ibv_query_gid)(self.object.pointer, port, index.into(), &mut halves)
        })?;
        let [high, low] = halves.map(u64::from_be).map(u128::from);
        Ok(Ipv6Addr::from_bits(high << 64 | low))
    }
}
