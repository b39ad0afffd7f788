//! The files below one directory descriptor: a mounted sysfs, or a capture (a copy of one) that is unpacked on
//! disk.
//!
//! Files are opened with `openat2`, which refuses symbolic links and paths that lead out of the directory.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, ResolveFlags, StatxFlags};
use rustix::io::{Errno, Result};

use super::{DirEntry, FileIdentity, FileKind, Metadata};

/// A directory, and the rules for resolving paths inside it.
pub(crate) struct DiskTree {
    root: OwnedFd,
    /// The flags of every `openat2`. With `NO_XDEV`, mount points read as empty directories.
    resolve: ResolveFlags,
    is_sysfs: bool,
    /// Whether `root` is a read-only mount that is attached nowhere, so that nothing is ever mounted in it.
    is_detached: bool,
}

/// A regular file that is open for reading.
pub(crate) struct OpenFile {
    file: OwnedFd,
    /// The file's inode number.
    pub inode: u64,
}

impl OpenFile {
    /// Reads up to `size` bytes at `offset`, with one `pread`.
    pub fn read(&self, offset: u64, size: usize) -> Result<Vec<u8>> {
        let mut value = vec![0; size];
        let length =
            rustix::io::retry_on_intr(|| rustix::io::pread(&self.file, &mut value[..], offset))?;
        value.truncate(length);
        Ok(value)
    }
}

impl DiskTree {
    /// Opens the directory at `path`, including whatever is mounted in it.
    pub fn open(path: &Path) -> Result<Self> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let root = fs::open(path, flags, Mode::empty())?;
        Self::new(root, ResolveFlags::empty(), false)
    }

    /// Opens the tree of `mount`, which must be detached and read-only.
    pub fn of_mount(mount: OwnedFd) -> io::Result<Self> {
        Ok(Self::new(mount, ResolveFlags::NO_XDEV, true)?)
    }

    /// Returns the same tree as a detached, read-only mount. This needs `CAP_SYS_ADMIN`.
    pub fn detached(&self) -> io::Result<Self> {
        Self::of_mount(common::mount::clone_read_only(self.root.as_fd())?)
    }

    /// Whether the tree is a detached, read-only mount.
    pub fn is_detached(&self) -> bool {
        self.is_detached
    }

    /// The descriptor of the tree's root, which is the only one that it holds.
    pub fn root(&self) -> BorrowedFd<'_> {
        self.root.as_fd()
    }

    /// Returns the same tree without what is mounted in it, now or later: cgroups, debugfs, and above all our
    /// own FUSE view of it, whose server would deadlock if it read from there.
    pub fn without_mounts(&self) -> Result<Self> {
        // Without the privilege to detach the tree, mount points read as empty directories.
        self.detached().or_else(|_| {
            let root = rustix::io::fcntl_dupfd_cloexec(&self.root, 0)?;
            Self::new(root, ResolveFlags::NO_XDEV, self.is_detached)
        })
    }

    fn new(root: OwnedFd, resolve: ResolveFlags, is_detached: bool) -> Result<Self> {
        let is_sysfs = fs::fstatfs(&root)?.f_type == libc::SYSFS_MAGIC;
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

    /// Whether the directory is on a kernel's sysfs, rather than a capture.
    pub fn is_sysfs(&self) -> bool {
        self.is_sysfs
    }

    /// Opens `path` without leaving the tree or following a link. The empty path is the root.
    fn open_inside(&self, path: &Path, flags: OFlags) -> Result<OwnedFd> {
        let path = if path.as_os_str().is_empty() {
            Path::new(".")
        } else {
            path
        };
        let flags = flags | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        fs::openat2(&self.root, path, flags, Mode::empty(), self.resolve)
    }

    /// Opens `path` like [`Self::open_inside`], but reports a path into another mount as absent.
    fn open_content(&self, path: &Path, flags: OFlags) -> Result<OwnedFd> {
        self.open_inside(path, flags).map_err(|errno| match errno {
            Errno::XDEV => Errno::NOENT,
            other => other,
        })
    }

    /// Whether `path` is where another mount begins, in a tree that does not cross mounts.
    fn is_mount_point(&self, path: &Path) -> bool {
        let open = |path| self.open_inside(path, OFlags::PATH);
        matches!(open(path), Err(Errno::XDEV)) && path.parent().is_some_and(|up| open(up).is_ok())
    }

    /// Whether one `statx` or `readlinkat` on `path` is as safe as opening it first, which takes three system
    /// calls. That holds in a detached sysfs, where no link leads out and none replaces a directory.
    fn is_safe_to_use_by_path(&self, path: &Path) -> bool {
        let path = path.as_os_str().as_bytes();
        let may_leave = path.starts_with(b"/") || path.windows(2).any(|pair| pair == b"..");
        self.is_sysfs && self.is_detached && !may_leave
    }

    /// Returns a file's metadata, as `lstat` does.
    pub fn metadata(&self, path: &Path) -> Result<Metadata> {
        if self.is_safe_to_use_by_path(path) {
            return metadata_at(&self.root, path);
        }
        match self.open_inside(path, OFlags::PATH) {
            Ok(file) => metadata_of(file),
            Err(Errno::XDEV) if self.is_mount_point(path) => {
                Ok(Metadata::world_readable(FileKind::Directory, 0))
            }
            Err(Errno::XDEV) => Err(Errno::NOENT),
            Err(errno) => Err(errno),
        }
    }

    /// Returns a symbolic link's text.
    pub fn read_link(&self, path: &Path) -> Result<PathBuf> {
        let text = match self.is_safe_to_use_by_path(path) {
            true => fs::readlinkat(&self.root, path, Vec::new())?,
            false => fs::readlinkat(self.open_content(path, OFlags::PATH)?, "", Vec::new())?,
        };
        Ok(OsString::from_vec(text.into_bytes()).into())
    }

    /// Opens a regular file for reading.
    pub fn open_file(&self, path: &Path) -> Result<OpenFile> {
        // A capture may hold a device node or a pipe, which even opening can disturb.
        if !self.is_sysfs && self.metadata(path)?.kind != FileKind::File {
            return Err(Errno::ISDIR);
        }
        let file = self.open_content(path, OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY)?;
        let inode = metadata_of(&file)?.identity.inode;
        Ok(OpenFile { file, inode })
    }

    /// Opens a file and reads it once. Returns the bytes and the file's inode number.
    pub fn read(&self, path: &Path, offset: u64, size: usize) -> Result<(Vec<u8>, u64)> {
        let file = self.open_file(path)?;
        Ok((file.read(offset, size)?, file.inode))
    }

    /// Lists the directories, regular files and links in a directory.
    pub fn list(&self, path: &Path) -> Result<Vec<DirEntry>> {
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
            entries.extend(kind.map(|kind| DirEntry {
                name: name.to_owned(),
                kind,
                inode: entry.ino(),
            }));
        }
        Ok(entries)
    }
}

fn kind_of(file_type: FileType) -> Option<FileKind> {
    match file_type {
        FileType::Directory => Some(FileKind::Directory),
        FileType::RegularFile => Some(FileKind::File),
        FileType::Symlink => Some(FileKind::Link),
        _ => None,
    }
}

fn metadata_of(file: impl AsFd) -> Result<Metadata> {
    metadata_at(file, Path::new(""))
}

/// Calls `statx` without following a final link. A file of a kind that sysfs lacks gives ENOENT.
fn metadata_at(directory: impl AsFd, path: &Path) -> Result<Metadata> {
    let status = fs::statx(
        directory,
        path,
        AtFlags::EMPTY_PATH | AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT,
        StatxFlags::BASIC_STATS | StatxFlags::BTIME,
    )?;
    Ok(Metadata {
        kind: kind_of(FileType::from_raw_mode(status.stx_mode.into())).ok_or(Errno::NOENT)?,
        identity: FileIdentity {
            inode: status.stx_ino,
            birth_time: (status.stx_btime.tv_sec, status.stx_btime.tv_nsec),
        },
        permissions: status.stx_mode & 0o777,
        owner: (status.stx_uid, status.stx_gid),
        size: status.stx_size,
        links: status.stx_nlink,
    })
}
