//! Translates FUSE requests into calls on the [`View`], the filtered sysfs.
//!
//! An open file or directory holds no descriptor here, and only the most recently read ones hold memory. So a
//! reader cannot exhaust the serving process by opening files.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, SystemTime};

use abi::cast::{low_u32, to_usize};
use fuser::{
    FileAttr, FileHandle, FileType, Filesystem, FopenFlags, Generation, INodeNo, InitFlags,
    KernelConfig, LockOwner, OpenAccMode, OpenFlags, ReplyAttr, ReplyData, ReplyDirectory,
    ReplyEmpty, ReplyEntry, ReplyOpen, Request,
};
use parking_lot::Mutex;
use rustix::io::{Errno, Result};

use super::inodes::Inodes;
use super::state::State;
use crate::lru::LruCache;
use crate::names::parent;
use crate::pci::is_pci_config;
use crate::tree::{ATTRIBUTE_SIZE, FileKind, slice};
use crate::{FileStat, Reader, View};

/// How long the kernel may cache attributes, and names that depend neither on hot-plug nor on the reader.
const CACHE_TTL: Duration = Duration::from_secs(1);
/// How many open files have their value cached.
const CACHED_VALUES: usize = 64;
/// How many open directories have their listing cached.
const CACHED_LISTINGS: usize = 16;

/// The name, kind and inode number of each entry of a directory.
type DirListing = Vec<(OsString, FileKind, u64)>;

/// The FUSE file system of one view.
pub(super) struct Adapter {
    view: View,
    /// The timestamp of every file. It is constant because libibverbs takes a device with a new timestamp for
    /// a new device.
    started: SystemTime,
    inodes: Mutex<Inodes>,
    next_handle: AtomicU64,
    /// What each file handle read at offset 0, so that a value that is read in pieces is not torn.
    values: Mutex<LruCache<Vec<u8>, CACHED_VALUES>>,
    /// What each directory handle listed at offset 0, so that later offsets refer to the same list.
    listings: Mutex<LruCache<DirListing, CACHED_LISTINGS>>,
}

impl Adapter {
    /// Makes the file system, with the inodes in `state` and empty caches. Handles count up from `first_handle`.
    pub fn new(view: View, state: State, started: SystemTime, first_handle: u64) -> Self {
        Self {
            view,
            started,
            inodes: Mutex::new(Inodes::load(state)),
            next_handle: AtomicU64::new(first_handle),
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

    /// Looks up the file that the kernel knows as `inode`. Fails with ESTALE if another has taken its name.
    fn stat(&self, request: &Request, inode: INodeNo) -> Result<FileStat> {
        let stat = self.view.lookup(&reader(request), &self.path(inode)?)?;
        require_inode(stat, inode)
    }

    /// Looks up `name` in `parent`, and counts the reference that the reply gives the kernel.
    fn lookup_child(&self, request: &Request, parent: INodeNo, name: &OsStr) -> Result<FileStat> {
        let path = self.path(parent)?.join(name);
        let stat = self.view.lookup(&reader(request), &path)?;
        let inode = INodeNo(stat.inode);
        self.inodes.lock().remember(inode, parent, name)?;
        Ok(stat)
    }

    /// Checks that the file may be opened, which is only ever for reading.
    fn open_file(&self, request: &Request, inode: INodeNo, flags: OpenFlags) -> Result<FileStat> {
        if flags.acc_mode() != OpenAccMode::O_RDONLY {
            return Err(Errno::ROFS);
        }
        require_inode(self.view.open(&reader(request), &self.path(inode)?)?, inode)
    }

    /// Reads part of a file. A read at offset 0 fetches the whole value anew, and later offsets come from that
    /// copy. PCI `config`, and files of a page or more, are read directly at each offset.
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
        let cached = self.values.lock().take(handle);
        let value = match cached {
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

    /// Lists a directory for the requesting thread, with `.` and `..` first.
    fn listing(&self, request: &Request, inode: INodeNo) -> Result<DirListing> {
        let (reader, path) = (reader(request), self.path(inode)?);
        let above = self.view.lookup(&reader, parent(&path))?.inode;
        let mut listing = vec![
            (".".into(), FileKind::Directory, inode.0),
            ("..".into(), FileKind::Directory, above),
        ];
        listing.append(&mut self.view.list(&reader, &path)?);
        Ok(listing)
    }

    fn attributes(&self, stat: &FileStat) -> FileAttr {
        FileAttr {
            ino: INodeNo(stat.inode),
            size: stat.size,
            blocks: 0,
            atime: self.started,
            mtime: self.started,
            ctime: self.started,
            crtime: self.started,
            kind: file_type(stat.kind),
            perm: stat.permissions,
            nlink: stat.links,
            uid: stat.owner.0,
            gid: stat.owner.1,
            rdev: 0,
            blksize: low_u32(ATTRIBUTE_SIZE as u64),
            flags: 0,
        }
    }
}

impl Filesystem for Adapter {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        self.inodes.get_mut().state().init_was_read.set(1);
        // A live sysfs never changes a link without giving it a new inode, so the kernel may cache link texts.
        // Old kernels lack that cache, which is harmless.
        if self.view.is_live() {
            config.add_capabilities(InitFlags::FUSE_CACHE_SYMLINKS).ok();
        }
        // The kubelet id-maps the mounts of a pod that has a user namespace. The kernel then leaves the reader's user
        // out of requests, which the view never looks at. Before Linux 6.12 no FUSE mount can be id-mapped.
        config.add_capabilities(InitFlags::FUSE_ALLOW_IDMAP).ok();
        Ok(())
    }

    fn lookup(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        match self.lookup_child(request, parent, name) {
            Ok(stat) => {
                let name_ttl = if stat.is_volatile {
                    Duration::ZERO
                } else {
                    CACHE_TTL
                };
                reply.entry_with_ttls(
                    &CACHE_TTL,
                    &name_ttl,
                    &self.attributes(&stat),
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
        match self.stat(request, inode) {
            Ok(stat) => reply.attr(&CACHE_TTL, &self.attributes(&stat)),
            Err(errno) => reply.error(fuse_errno(errno)),
        }
    }

    fn readlink(&self, request: &Request, inode: INodeNo, reply: ReplyData) {
        match self
            .stat(request, inode)
            .and_then(|stat| stat.link_text.ok_or(Errno::INVAL))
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
        let cached = self.listings.lock().take(handle.0).filter(|_| offset != 0);
        let listing = match cached.map_or_else(|| self.listing(request, inode), Ok) {
            Ok(listing) => listing,
            Err(errno) => return reply.error(fuse_errno(errno)),
        };
        for ((name, kind, number), next) in listing.iter().zip(1..).skip(to_usize(offset)) {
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

/// Identifies the thread that made `request`.
fn reader(request: &Request) -> Reader {
    Reader::new(request.pid())
}

/// Returns `stat` if it describes `inode`. Otherwise fails with ESTALE, which makes the kernel look the path
/// up again and find the new file.
fn require_inode(stat: FileStat, inode: INodeNo) -> Result<FileStat> {
    if stat.inode == inode.0 {
        Ok(stat)
    } else {
        Err(Errno::STALE)
    }
}

fn fuse_errno(errno: Errno) -> fuser::Errno {
    fuser::Errno::from_i32(errno.raw_os_error())
}

fn file_type(kind: FileKind) -> FileType {
    match kind {
        FileKind::Directory => FileType::Directory,
        FileKind::File => FileType::RegularFile,
        FileKind::Link => FileType::Symlink,
    }
}
