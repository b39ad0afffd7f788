use std::io;
use std::path::{Path, PathBuf};

/// Every message is one line that names the cause and, where there is one, the fix.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("cannot read {path:?}: {cause}")]
    Read { path: PathBuf, cause: io::Error },
    #[error("{0:?} holds no sys/ tree: name the directory above sys/, or a .tar.gz of it")]
    NoTree(PathBuf),
    #[error("cannot load the capture {path:?}: {reason}")]
    BadCapture { path: PathBuf, reason: String },
    #[error("cannot write the snapshot: {0}")]
    WriteSnapshot(io::Error),
    #[error("no RDMA device is named {name:?}; the devices are: {}", known.join(", "))]
    UnknownDevice { name: String, known: Vec<String> },
    #[error(
        "no RDMA device is named {0:?}, and there is none at all: load the NIC's driver, \
         or add a soft device with `rdma link add rxe0 type rxe netdev NETDEV`"
    )]
    NoDevices(String),
    #[error("{0:?} serves only fabric management, and has no verbs: name its card's other device")]
    ManagementOnly(String),
    #[error("cannot mount the sysfs of a network namespace (this needs CAP_SYS_ADMIN): {0}")]
    Namespace(io::Error),
    #[error(
        "cannot mount the view on {path:?} (this needs /dev/fuse, and root or fusermount3): {cause}"
    )]
    Mount { path: PathBuf, cause: io::Error },
    #[error("the FUSE connection of the view failed: {0}")]
    Serve(io::Error),
}

impl Error {
    pub(crate) fn read(path: &Path, cause: impl Into<io::Error>) -> Self {
        Self::Read {
            path: path.to_owned(),
            cause: cause.into(),
        }
    }

    pub(crate) fn bad_capture(path: &Path, reason: impl ToString) -> Self {
        Self::BadCapture {
            path: path.to_owned(),
            reason: printable(&reason.to_string()),
        }
    }
}

/// Escapes what would break a line or drive a terminal.
pub(crate) fn printable(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() {
            escaped.extend(character.escape_default());
        } else {
            escaped.push(character);
        }
    }
    escaped
}
