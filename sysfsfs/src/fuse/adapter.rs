//! Translates FUSE requests into calls on the view.
//!
//! An open file or directory holds no descriptor here and, past a few recent ones, no memory,
//! so a reader cannot exhaust the worker by opening things.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, SystemTime};

use fuser::{
    FileAttr, FileHandle, FileType, Filesystem, FopenFlags, Generation, INodeNo, InitFlags,
    KernelConfig, LockOwner, OpenAccMode, OpenFlags, ReplyAttr, ReplyData, ReplyDirectory,
    ReplyEmpty, ReplyEntry, ReplyOpen, Request,
};
use parking_lot::Mutex;
use rustix::io::{Errno, Result};

use super::inodes::Inodes;
use crate::names::parent;
use crate::recent::Recent;
use crate::tree::{ATTRIBUTE_SIZE, Kind, slice};
use crate::view::is_pci_config;
use crate::{Node, Reader, View};

/// How long the kernel may trust a name that is not volatile, and any attributes.
const CACHE_TIME: Duration = Duration::from_secs(1);
const KEPT_VALUES: usize = 64;
const KEPT_LISTINGS: usize = 16;

type Listing = Vec<(OsString, Kind, u64)>;

pub(super) struct Adapter {
    view: View,
    /// Every file's time: libibverbs takes a device with a new one for a new device.
    started: SystemTime,
    inodes: Mutex<Inodes>,
    next_handle: AtomicU64,
    /// What each handle read at offset 0, so that a value read in pieces is not torn.
    values: Mutex<Recent<Vec<u8>, KEPT_VALUES>>,
    listings: Mutex<Recent<Listing, KEPT_LISTINGS>>,
}

impl Adapter {
    pub fn new(view: View) -> Self {
        Self {
            view,
            started: SystemTime::now(),
            inodes: Mutex::default(),
            next_handle: AtomicU64::new(1),
            values: Mutex::default(),
            listings: Mutex::default(),
        }
    }

    fn path(&self, inode: INodeNo) -> Result<PathBuf> {
        self.inodes.lock().path(inode)
    }

    fn new_handle(&self) -> FileHandle {
        FileHandle(self.next_handle.fetch_add(1, Ordering::Relaxed))
    }

    /// The node that the kernel knows as `inode`, unless another has taken its name.
    fn node(&self, request: &Request, inode: INodeNo) -> Result<Node> {
        same(
            self.view.lookup(&reader(request), &self.path(inode)?)?,
            inode,
        )
    }

    fn child(&self, request: &Request, parent: INodeNo, name: &OsStr) -> Result<Node> {
        let node = self
            .view
            .lookup(&reader(request), &self.path(parent)?.join(name))?;
        self.inodes
            .lock()
            .remember(INodeNo(node.number), parent, name)?;
        Ok(node)
    }

    fn open_file(&self, request: &Request, inode: INodeNo, flags: OpenFlags) -> Result<Node> {
        if flags.acc_mode() != OpenAccMode::O_RDONLY {
            return Err(Errno::ROFS);
        }
        same(self.view.open(&reader(request), &self.path(inode)?)?, inode)
    }

    fn read_file(
        &self,
        request: &Request,
        inode: INodeNo,
        handle: u64,
        offset: u64,
        size: usize,
    ) -> Result<Vec<u8>> {
        let path = self.path(inode)?;
        let read = |size| {
            self.view
                .read(&reader(request), &path, inode.0, offset, size)
        };
        let kept = self.values.lock().take(handle);
        let value = match kept {
            _ if is_pci_config(&path) => return read(size),
            _ if offset == 0 => read(size.max(ATTRIBUTE_SIZE))?,
            Some(value) => value,
            None => return read(size),
        };
        let piece = slice(&value, offset, size).to_vec();
        let is_whole = value.len() < ATTRIBUTE_SIZE;
        if is_whole {
            self.values.lock().put(handle, value.as_slice().into());
        }
        Ok(piece)
    }

    fn listing(&self, request: &Request, inode: INodeNo) -> Result<Listing> {
        let (reader, path) = (reader(request), self.path(inode)?);
        let above = self.view.lookup(&reader, parent(&path))?.number;
        let mut listing = vec![
            (".".into(), Kind::Directory, inode.0),
            ("..".into(), Kind::Directory, above),
        ];
        listing.append(&mut self.view.list(&reader, &path)?);
        Ok(listing)
    }

    fn attributes(&self, node: &Node) -> FileAttr {
        FileAttr {
            ino: INodeNo(node.number),
            size: node.size,
            blocks: 0,
            atime: self.started,
            mtime: self.started,
            ctime: self.started,
            crtime: self.started,
            kind: file_type(node.kind),
            perm: node.permissions,
            nlink: node.links,
            uid: node.owner.0,
            gid: node.owner.1,
            rdev: 0,
            blksize: ATTRIBUTE_SIZE as u32,
            flags: 0,
        }
    }
}

impl Filesystem for Adapter {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        // In sysfs, a link that leads elsewhere is a new inode. Old kernels lack the cache.
        if self.view.is_live() {
            config.add_capabilities(InitFlags::FUSE_CACHE_SYMLINKS).ok();
        }
        Ok(())
    }

    fn lookup(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        match self.child(request, parent, name) {
            Ok(node) => {
                let name_time = if node.is_volatile {
                    Duration::ZERO
                } else {
                    CACHE_TIME
                };
                reply.entry_with_ttls(
                    &CACHE_TIME,
                    &name_time,
                    &self.attributes(&node),
                    Generation(0),
                );
            }
            Err(errno) => reply.error(fuse_errno(errno)),
        }
    }

    fn forget(&self, _: &Request, inode: INodeNo, lookups: u64) {
        self.inodes.lock().forget(inode, lookups);
    }

    fn getattr(&self, request: &Request, inode: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        match self.node(request, inode) {
            Ok(node) => reply.attr(&CACHE_TIME, &self.attributes(&node)),
            Err(errno) => reply.error(fuse_errno(errno)),
        }
    }

    fn readlink(&self, request: &Request, inode: INodeNo, reply: ReplyData) {
        match self
            .node(request, inode)
            .and_then(|node| node.link_text.ok_or(Errno::INVAL))
        {
            Ok(text) => reply.data(text.as_os_str().as_bytes()),
            Err(errno) => reply.error(fuse_errno(errno)),
        }
    }

    fn open(&self, request: &Request, inode: INodeNo, flags: OpenFlags, _: bool, reply: ReplyOpen) {
        match self.open_file(request, inode, flags) {
            Ok(_) => reply.opened(
                self.new_handle(),
                FopenFlags::FOPEN_DIRECT_IO | FopenFlags::FOPEN_NOFLUSH,
            ),
            Err(errno) => reply.error(fuse_errno(errno)),
        }
    }

    fn read(
        &self,
        request: &Request,
        inode: INodeNo,
        handle: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        match self.read_file(request, inode, handle.0, offset, size as usize) {
            Ok(piece) => reply.data(&piece),
            Err(errno) => reply.error(fuse_errno(errno)),
        }
    }

    fn release(
        &self,
        _: &Request,
        _: INodeNo,
        handle: FileHandle,
        _: OpenFlags,
        _: Option<LockOwner>,
        _: bool,
        reply: ReplyEmpty,
    ) {
        self.values.lock().take(handle.0);
        reply.ok();
    }

    fn opendir(&self, _: &Request, _: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        reply.opened(self.new_handle(), FopenFlags::empty());
    }

    fn readdir(
        &self,
        request: &Request,
        inode: INodeNo,
        handle: FileHandle,
        offset: u64,
        mut reply: ReplyDirectory,
    ) {
        let kept = self.listings.lock().take(handle.0).filter(|_| offset != 0);
        let listing = match kept.map_or_else(|| self.listing(request, inode), Ok) {
            Ok(listing) => listing,
            Err(errno) => return reply.error(fuse_errno(errno)),
        };
        for ((name, kind, number), next) in listing.iter().zip(1..).skip(offset as usize) {
            let is_full = reply.add(INodeNo(*number), next, file_type(*kind), name);
            if is_full {
                break;
            }
        }
        self.listings.lock().put(handle.0, listing);
        reply.ok();
    }

    fn releasedir(
        &self,
        _: &Request,
        _: INodeNo,
        handle: FileHandle,
        _: OpenFlags,
        reply: ReplyEmpty,
    ) {
        self.listings.lock().take(handle.0);
        reply.ok();
    }
}

fn reader(request: &Request) -> Reader {
    Reader::new(request.pid(), request.uid().unwrap_or(u32::MAX))
}

/// ESTALE makes the kernel walk the path again, and so find the successor.
fn same(node: Node, inode: INodeNo) -> Result<Node> {
    if node.number == inode.0 {
        Ok(node)
    } else {
        Err(Errno::STALE)
    }
}

fn fuse_errno(errno: Errno) -> fuser::Errno {
    fuser::Errno::from_i32(errno.raw_os_error())
}

fn file_type(kind: Kind) -> FileType {
    match kind {
        Kind::Directory => FileType::Directory,
        Kind::File => FileType::RegularFile,
        Kind::Link => FileType::Symlink,
    }
}
