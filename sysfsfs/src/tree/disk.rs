//! A tree below one directory descriptor.

use std::ffi::{OsStr, OsString};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::{io, thread};

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, ResolveFlags, StatxFlags};
use rustix::io::{Errno, Result};
use rustix::mount::{self, FsMountFlags, FsOpenFlags, MountAttrFlags, OpenTreeFlags};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use super::{Entry, Identity, Kind, Metadata};

const SYSFS_MAGIC: fs::FsWord = 0x6265_6572;

pub(crate) struct Disk {
    root: OwnedFd,
    resolve: ResolveFlags,
    is_sysfs: bool,
    /// Nothing is mounted in it, or ever will be.
    is_detached: bool,
}

pub(crate) struct OpenFile {
    file: OwnedFd,
    pub inode: u64,
}

impl OpenFile {
    pub fn read(&self, offset: u64, size: usize) -> Result<Vec<u8>> {
        let mut value = vec![0; size];
        let length =
            rustix::io::retry_on_intr(|| rustix::io::pread(&self.file, &mut value[..], offset))?;
        value.truncate(length);
        Ok(value)
    }
}

impl Disk {
    pub fn open(path: &Path) -> Result<Self> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let root = fs::open(path, flags, Mode::empty())?;
        Self::new(root, ResolveFlags::empty(), false)
    }

    /// A new, unattached sysfs of a network namespace. It does not keep the namespace alive.
    pub fn of_network(namespace: BorrowedFd<'_>) -> io::Result<Self> {
        let mount_inside = || {
            move_into_link_name_space(namespace, Some(LinkNameSpaceType::Network))?;
            let context = mount::fsopen("sysfs", FsOpenFlags::FSOPEN_CLOEXEC)?;
            mount::fsconfig_create(&context)?;
            let read_only = MountAttrFlags::MOUNT_ATTR_RDONLY;
            mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, read_only)
        };
        // A thread of its own, so that no other code ever runs in the tenant's namespace.
        let root = thread::scope(|scope| {
            let mounter = thread::Builder::new().spawn_scoped(scope, mount_inside)?;
            io::Result::Ok(mounter.join().unwrap_or(Err(Errno::IO))?)
        })?;
        Ok(Self::new(root, ResolveFlags::NO_XDEV, true)?)
    }

    /// The same tree without what is mounted in it, now or later: cgroups, debugfs, and above
    /// all the view itself, which would wait for its own answer.
    pub fn without_mounts(&self) -> Result<Self> {
        let flags = OpenTreeFlags::OPEN_TREE_CLONE
            | OpenTreeFlags::OPEN_TREE_CLOEXEC
            | OpenTreeFlags::AT_EMPTY_PATH;
        // Without the privilege to look under them, mount points read as empty directories.
        let (root, is_detached) = match mount::open_tree(&self.root, "", flags) {
            Ok(clone) => (clone, true),
            Err(_) => (
                rustix::io::fcntl_dupfd_cloexec(&self.root, 0)?,
                self.is_detached,
            ),
        };
        Self::new(root, ResolveFlags::NO_XDEV, is_detached)
    }

    fn new(root: OwnedFd, resolve: ResolveFlags, is_detached: bool) -> Result<Self> {
        let is_sysfs = fs::fstatfs(&root)?.f_type == SYSFS_MAGIC;
        let resolve = resolve | ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
        let disk = Self {
            root,
            resolve,
            is_sysfs,
            is_detached,
        };
        // Fail here, not with an empty tree, where openat2 is missing or filtered out.
        disk.open_inside(Path::new(""), OFlags::PATH)?;
        Ok(disk)
    }

    pub fn is_sysfs(&self) -> bool {
        self.is_sysfs
    }

    fn open_inside(&self, path: &Path, flags: OFlags) -> Result<OwnedFd> {
        let path = if path.as_os_str().is_empty() {
            Path::new(".")
        } else {
            path
        };
        let flags = flags | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        fs::openat2(&self.root, path, flags, Mode::empty(), self.resolve)
    }

    fn open_content(&self, path: &Path, flags: OFlags) -> Result<OwnedFd> {
        self.open_inside(path, flags).map_err(|errno| match errno {
            Errno::XDEV => Errno::NOENT,
            other => other,
        })
    }

    fn is_mount_point(&self, path: &Path) -> bool {
        let open = |path| self.open_inside(path, OFlags::PATH);
        matches!(open(path), Err(Errno::XDEV)) && path.parent().is_some_and(|up| open(up).is_ok())
    }

    /// Whether one call on the path is as safe as opening it first, which takes three. No link of a
    /// detached sysfs leads out of it, and none takes a directory's place.
    fn needs_no_opening(&self, path: &Path) -> bool {
        let path = path.as_os_str().as_bytes();
        let may_leave = path.starts_with(b"/") || path.windows(2).any(|pair| pair == b"..");
        self.is_sysfs && self.is_detached && !may_leave
    }

    pub fn metadata(&self, path: &Path) -> Result<Metadata> {
        if self.needs_no_opening(path) {
            return metadata_at(&self.root, path);
        }
        match self.open_inside(path, OFlags::PATH) {
            Ok(file) => metadata_of(file),
            Err(Errno::XDEV) if self.is_mount_point(path) => {
                Ok(Metadata::public(Kind::Directory, 0, 0))
            }
            Err(Errno::XDEV) => Err(Errno::NOENT),
            Err(errno) => Err(errno),
        }
    }

    pub fn read_link(&self, path: &Path) -> Result<PathBuf> {
        let text = match self.needs_no_opening(path) {
            true => fs::readlinkat(&self.root, path, Vec::new())?,
            false => fs::readlinkat(self.open_content(path, OFlags::PATH)?, "", Vec::new())?,
        };
        Ok(OsString::from_vec(text.into_bytes()).into())
    }

    pub fn open_file(&self, path: &Path) -> Result<OpenFile> {
        // A capture may hold a device node or a pipe, which even opening can disturb.
        if !self.is_sysfs && self.metadata(path)?.kind != Kind::File {
            return Err(Errno::ISDIR);
        }
        let file = self.open_content(path, OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY)?;
        let inode = metadata_of(&file)?.identity.inode;
        Ok(OpenFile { file, inode })
    }

    pub fn read(&self, path: &Path, offset: u64, size: usize) -> Result<(Vec<u8>, u64)> {
        let file = self.open_file(path)?;
        Ok((file.read(offset, size)?, file.inode))
    }

    pub fn list(&self, path: &Path) -> Result<Vec<Entry>> {
        let directory = match self.open_content(path, OFlags::RDONLY | OFlags::DIRECTORY) {
            Err(Errno::NOENT) if self.is_mount_point(path) => return Ok(Vec::new()),
            result => result?,
        };
        let mut entries = Vec::new();
        for entry in fs::Dir::new(directory)? {
            let entry = entry?;
            let name = OsStr::from_bytes(entry.file_name().to_bytes());
            if name == "." || name == ".." {
                continue;
            }
            let kind = match entry.file_type() {
                FileType::Unknown => self.metadata(&path.join(name)).ok().map(|found| found.kind),
                known => kind_of(known),
            };
            entries.extend(kind.map(|kind| Entry {
                name: name.to_owned(),
                kind,
                inode: entry.ino(),
            }));
        }
        Ok(entries)
    }
}

fn kind_of(file_type: FileType) -> Option<Kind> {
    match file_type {
        FileType::Directory => Some(Kind::Directory),
        FileType::RegularFile => Some(Kind::File),
        FileType::Symlink => Some(Kind::Link),
        _ => None,
    }
}

fn metadata_of(file: impl AsFd) -> Result<Metadata> {
    metadata_at(file, Path::new(""))
}

fn metadata_at(directory: impl AsFd, path: &Path) -> Result<Metadata> {
    let status = fs::statx(
        directory,
        path,
        AtFlags::EMPTY_PATH | AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT,
        StatxFlags::BASIC_STATS | StatxFlags::BTIME,
    )?;
    Ok(Metadata {
        kind: kind_of(FileType::from_raw_mode(status.stx_mode.into())).ok_or(Errno::NOENT)?,
        identity: Identity {
            inode: status.stx_ino,
            born: (status.stx_btime.tv_sec, status.stx_btime.tv_nsec),
        },
        permissions: status.stx_mode & 0o777,
        owner: (status.stx_uid, status.stx_gid),
        size: status.stx_size,
        links: status.stx_nlink,
    })
}
