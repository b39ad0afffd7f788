//! The crate's error type.

use std::io;
use std::path::{Path, PathBuf};

use common::log::OneLine;

/// Why a tree could not be opened, searched, saved or served. Each message is one line that names the cause
/// and, where there is one, the fix.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file or directory could not be read.
    #[error("cannot read {path:?}: {cause}")]
    Read {
        /// The file or directory.
        path: PathBuf,
        /// The system's error.
        cause: io::Error,
    },
    /// The directory or archive that was named as a capture, a saved copy of sysfs, has no `sys/` at its top.
    #[error("{0:?} holds no sys/ tree: name the directory above sys/, or a .tar.gz of it")]
    NoTree(PathBuf),
    /// A capture is damaged, too large, or in an unknown format.
    #[error("cannot load the capture {path:?}: {reason}")]
    BadCapture {
        /// The capture.
        path: PathBuf,
        /// What is wrong with it, with control characters escaped.
        reason: String,
    },
    /// Writing a snapshot's archive failed.
    #[error("cannot write the snapshot: {0}")]
    WriteSnapshot(io::Error),
    /// No device has the requested name, though there are others.
    #[error("no RDMA device is named {name:?}; the devices are: {}", known.join(", "))]
    UnknownDevice {
        /// The requested name.
        name: String,
        /// The names that exist.
        known: Vec<String>,
    },
    /// A device was requested by this name, and the tree has no devices.
    #[error(
        "no RDMA device is named {0:?}, and there is none at all: load the NIC's driver, \
         or add a soft device with `rdma link add rxe0 type rxe netdev NETDEV`"
    )]
    NoDevices(String),
    /// The requested device has no verbs interface; see [`crate::Device::is_management_only`].
    #[error("{0:?} serves only fabric management, and has no verbs: name its card's other device")]
    ManagementOnly(String),
    /// Joining a network namespace, or mounting its sysfs, failed.
    #[error("cannot mount the sysfs of a network namespace (this needs CAP_SYS_ADMIN): {0}")]
    Namespace(io::Error),
    /// Making a detached, read-only mount of sysfs failed.
    #[error("cannot make a read-only mount of /sys (this needs CAP_SYS_ADMIN and Linux 5.12): {0}")]
    Detach(io::Error),
    /// Mounting the view, the filtered sysfs, failed.
    #[error(
        "cannot mount the view on {path:?} (this needs /dev/fuse, and root or fusermount3): {cause}"
    )]
    Mount {
        /// The mount point.
        path: PathBuf,
        /// The error of `mount` or `fusermount3`.
        cause: io::Error,
    },
    /// The FUSE connection failed for a reason other than an unmount.
    #[error("the FUSE connection of the view failed: {0}")]
    Serve(io::Error),
}

impl Error {
    /// Makes an [`Error::Read`].
    pub(crate) fn read(path: &Path, cause: impl Into<io::Error>) -> Self {
        Self::Read {
            path: path.to_owned(),
            cause: cause.into(),
        }
    }

    /// Makes an [`Error::BadCapture`]. `reason` is escaped, since it may quote an untrusted archive.
    pub(crate) fn bad_capture(path: &Path, reason: impl ToString) -> Self {
        Self::BadCapture {
            path: path.to_owned(),
            reason: OneLine(&reason.to_string()).to_string(),
        }
    }
}
