//! Helpers for the names and paths of sysfs. Every path in this crate is relative to `/sys`.

use std::ffi::OsStr;
use std::path::{Component, Path, PathBuf};

/// Returns the last component of `path`, or "" if there is none or it is not UTF-8.
pub(crate) fn file_name(path: &Path) -> &str {
    path.file_name().and_then(OsStr::to_str).unwrap_or("")
}

/// Returns the directory that holds `path`. The root, which is the empty path, is its own parent.
pub(crate) fn parent(path: &Path) -> &Path {
    path.parent().unwrap_or(Path::new(""))
}

/// Whether `name` is an RDMA device class: `infiniband`, `infiniband_verbs`, `infiniband_mad` and the like.
pub(crate) fn is_rdma_class(name: &str) -> bool {
    name == "infiniband" || name.starts_with("infiniband_")
}

/// Returns where a symbolic link at `link` with the content `text` leads, or `None` if that may be outside the
/// tree.
///
/// sysfs puts `..` only at the start of a link. Anywhere else it could climb out through another link, so it
/// counts as leaving.
pub(crate) fn link_target(link: &Path, text: &Path) -> Option<PathBuf> {
    let mut target = parent(link).to_owned();
    let mut descended = false;
    for component in text.components() {
        match component {
            Component::CurDir => {}
            Component::ParentDir if !descended && target.pop() => {}
            Component::Normal(name) => {
                descended = true;
                target.push(name);
            }
            _ => return None,
        }
    }
    Some(target)
}

/// Returns a sort key that compares runs of digits as numbers, so that `mlx5_2` precedes `mlx5_10`.
pub(crate) fn natural_key(name: &str) -> Vec<(usize, Vec<u8>)> {
    name.as_bytes()
        .chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit())
        .map(|run| match run[0] {
            // A longer number is a larger one, and any other text sorts after all numbers.
            b'0'..=b'9' => (run.len(), run.to_vec()),
            _ => (usize::MAX, run.to_vec()),
        })
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn links_that_may_leave_the_tree_have_no_target() {
        let target = |text| link_target(Path::new("class/net/lo"), Path::new(text));
        assert_eq!(target("../../devices/lo"), Some("devices/lo".into()));
        assert_eq!(target("./eth0/"), Some("class/net/eth0".into()));
        for text in ["/etc/passwd", "../../../etc", "eth0/../.."] {
            assert_eq!(target(text), None, "{text}");
        }
    }

    #[test]
    fn numbers_sort_by_value() {
        let mut names = ["rxe0", "mlx5_10", "mlx5_bond_0", "mlx5_2"];
        names.sort_by_key(|name| natural_key(name));
        assert_eq!(names, ["mlx5_2", "mlx5_10", "mlx5_bond_0", "rxe0"]);
    }
}
