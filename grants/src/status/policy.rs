//! Tells whether the source of a grant's policy would still give the policy that is in force.

use std::fs::File;
use std::io::ErrorKind;
use std::path::Path;

use worker::status::origin::{Configured, Origin, PolicySource};
use worker::status::{PolicyState, PolicyStatus};

use crate::policy_file::{self, DEFAULT_PATH};

/// The most characters of a source's name, or of its error, that are reported.
const MAX_CHARS: usize = 512;

/// Compares the policy that a grant was made with to what its source gives now.
pub fn examine(origin: &Origin) -> PolicyStatus {
    let original = match &origin.policy_source {
        Some(PolicySource::SameAs(instance)) => Origin::read(instance).unwrap_or_default(),
        _ => None,
    };
    compare(original.as_ref().unwrap_or(origin))
}

/// Does what [`examine`] does, for a grant that has a source of its own. A copy has the policy of its original.
fn compare(origin: &Origin) -> PolicyStatus {
    let (source, configured) = match &origin.policy_source {
        None | Some(PolicySource::SameAs(_)) => return PolicyStatus::default(),
        Some(PolicySource::Default) => (DEFAULT_PATH.to_owned(), read(None)),
        Some(PolicySource::File(path)) => (path.display().to_string(), read(Some(path))),
        Some(PolicySource::Driver(words)) => {
            let unchanged = || Configured::Policy(origin.policy.clone());
            (
                words.clone(),
                Some(origin.configured.clone().unwrap_or_else(unchanged)),
            )
        }
    };
    let bounded = |text: String| Some(text.chars().take(MAX_CHARS).collect());
    let mut status = PolicyStatus {
        source: bounded(source),
        ..PolicyStatus::default()
    };
    match configured {
        None => status.error = Some("this process may not read it".to_owned()),
        Some(Configured::Policy(now)) => {
            let keys = origin.policy.differences(&now);
            status.changed_keys = keys.into_iter().map(str::to_owned).collect();
            status.state = match status.changed_keys.is_empty() {
                true => PolicyState::Unchanged,
                false => PolicyState::Changed,
            };
        }
        Some(Configured::Gone) => status.state = PolicyState::Gone,
        Some(Configured::Broken(error)) => {
            status.state = PolicyState::Broken;
            status.error = bounded(error);
        }
    }
    status
}

/// Reads a policy file again, or with no `path` the default one. Returns `None` if this process may not, which says
/// nothing about the file: the metrics service is kept out of home directories.
fn read(path: Option<&Path>) -> Option<Configured> {
    let file = path.unwrap_or(DEFAULT_PATH.as_ref());
    let is_denied = |error: std::io::Error| error.kind() == ErrorKind::PermissionDenied;
    Some(match file.metadata() {
        Err(error) if error.kind() == ErrorKind::NotFound && path.is_some() => Configured::Gone,
        // Opening a FIFO would wait for a writer.
        Ok(found) if !found.is_file() => Configured::Broken("it is not a regular file".to_owned()),
        _ if File::open(file).is_err_and(is_denied) => return None,
        _ => policy_file::load(path).map_or_else(
            |error| Configured::Broken(format!("{error:#}")),
            Configured::Policy,
        ),
    })
}

#[cfg(test)]
mod tests {
    use std::fs;

    use proxycore::policy::Policy;
    use serde_json::{Value, json};

    use super::*;

    /// Examines a grant that was made with a limit of 7 QPs.
    fn examined(source: Value, configured: Option<Configured>) -> PolicyStatus {
        let record = json!({
            "version": 1, "instance": "i", "name": "a", "worker_version": "1", "workload": {},
            "policy": Policy::from_toml("limits.qps = 7").unwrap(),
            "policy_source": source, "configured": configured,
        });
        examine(&serde_json::from_value(record).unwrap())
    }

    #[test]
    fn a_file_is_compared_by_its_meaning() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("p.toml");
        let now = || examined(json!({"file": path}), None);
        assert_eq!(now().state, PolicyState::Gone);

        fs::write(&path, "\u{feff}# Ours.\r\n[limits]\r\nqps = '7'\r\n").unwrap();
        assert_eq!(now().state, PolicyState::Unchanged);
        fs::write(&path, "features.devx = true").unwrap();
        assert_eq!(now().state, PolicyState::Changed);
        assert_eq!(now().changed_keys, ["qps", "devx"]);
        fs::write(&path, "limits.qp = 7").unwrap();
        assert_eq!(now().state, PolicyState::Broken);
        assert!(now().error.unwrap().contains("p.toml:1: unknown key"));

        fs::remove_file(&path).unwrap();
        nix::unistd::mkfifo(&path, nix::sys::stat::Mode::S_IRWXU).unwrap();
        assert_eq!(now().error.unwrap(), "it is not a regular file");
    }

    #[test]
    fn a_driver_reports_its_own_configuration() {
        let with = |configured| examined(json!({"driver": "DeviceClass rdma"}), configured);
        assert_eq!(with(None).state, PolicyState::Unchanged);
        assert_eq!(with(None).source.unwrap(), "DeviceClass rdma");
        let lifted = Configured::Policy(Policy::default());
        assert_eq!(with(Some(lifted)).changed_keys, ["qps"]);
        assert_eq!(with(Some(Configured::Gone)).state, PolicyState::Gone);
        let broken = with(Some(Configured::Broken("é".repeat(9999))));
        assert_eq!(broken.error.unwrap().chars().count(), MAX_CHARS);
    }

    #[test]
    fn nothing_is_claimed_without_a_source() {
        assert_eq!(examined(Value::Null, None).state, PolicyState::Unknown);
        let orphan = examined(json!({"same-as": "no-such-worker"}), None);
        assert_eq!(orphan.state, PolicyState::Unknown);
    }
}
