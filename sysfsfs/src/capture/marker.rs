//! The marker: a text file beside `sys/` that gives the format version of a snapshot. A capture is any copy of a
//! machine's sysfs, and a snapshot is one that `rdmaproxy snapshot` wrote. Other tools' captures have no marker.

use std::io::{self, Read};

/// The marker's file name.
pub(crate) const MARKER: &str = "rdmaproxy-snapshot";
/// The only format that this release writes and reads.
const FORMAT_VERSION: u32 = 1;
const MAX_MARKER_BYTES: u64 = 4096;

/// Returns the marker for a new snapshot, which also records the release and whether its GUIDs, GIDs and MAC
/// addresses are real or made up.
pub(crate) fn marker_text(keeps_addresses: bool) -> String {
    let addresses = if keeps_addresses { "kept" } else { "replaced" };
    let release = env!("CARGO_PKG_VERSION");
    format!("format {FORMAT_VERSION}\nrdmaproxy {release}\naddresses {addresses}\n")
}

/// Fails unless the marker names this release's format. It accepts a byte order mark and any line ending.
pub(super) fn check_marker(marker: impl Read) -> io::Result<()> {
    let text = io::read_to_string(marker.take(MAX_MARKER_BYTES))?;
    let mut lines = text.trim_start_matches('\u{feff}').split(['\r', '\n']);
    match lines.find_map(|line| line.strip_prefix("format ")?.trim().parse::<u32>().ok()) {
        Some(FORMAT_VERSION) => Ok(()),
        Some(other) => Err(io::Error::other(format!(
            "it has format {other} and this rdmaproxy reads format {FORMAT_VERSION}; \
             use the release that its {MARKER} file names"
        ))),
        None => Err(io::Error::other(format!(
            "its {MARKER} file lacks the line \"format {FORMAT_VERSION}\""
        ))),
    }
}
