//! Loads a policy from its TOML file: the limits, features and isolation level under which a sandbox uses its RDMA
//! devices.

use std::path::Path;

use anyhow::anyhow;
use proxycore::policy::Policy;
use worker::status::origin::PolicySource;

/// The policy file of the grants that name no other.
pub(crate) const DEFAULT_PATH: &str = "/etc/rdmaproxy/policy.toml";

/// Loads the policy in `path`. Without a path it loads `/etc/rdmaproxy/policy.toml`, or returns the default policy
/// if that file does not exist.
pub fn load(path: Option<&Path>) -> anyhow::Result<Policy> {
    let Some(path) = common::text::given_or_default(path, DEFAULT_PATH.as_ref()) else {
        return Ok(Policy::default());
    };
    from_text(&common::text::read(path)?, &path.display().to_string())
}

/// Names what [`load`] reads for `path`, in a form that holds in any process. Returns `None` for a pipe or an
/// inherited descriptor, which cannot be read again.
pub fn source(path: Option<&Path>) -> Option<PolicySource> {
    let Some(path) = path else {
        return Some(PolicySource::Default);
    };
    let path = std::path::absolute(path).ok()?;
    let is_own = ["/dev/stdin", "/dev/fd", "/proc"].map(|it| path.starts_with(it));
    // The record is JSON, which has only UTF-8.
    let is_lasting = path.is_file() && !is_own.contains(&true) && path.to_str().is_some();
    is_lasting.then_some(PolicySource::File(path))
}

/// Parses a policy in TOML. Errors start with `origin`, the file's name, and the line if it is known.
fn from_text(text: &str, origin: &str) -> anyhow::Result<Policy> {
    Policy::from_toml(text).map_err(|error| match error.line {
        Some(line) => anyhow!("{origin}:{line}: {error}"),
        None => anyhow!("{origin}: {error}"),
    })
}

#[cfg(test)]
mod tests {
    use proxycore::policy::{Feature, Resource};
    use serde_json::json;

    use super::*;

    fn load_bytes(bytes: &[u8]) -> Result<Policy, String> {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("p.toml");
        std::fs::write(&path, bytes).unwrap();
        load(Some(&path)).map_err(|error| format!("{error:#}"))
    }

    #[test]
    fn a_file_sets_limits() {
        let limits = load_bytes(b"[limits]\nqps = 7\n").unwrap().limits;
        assert_eq!(limits.explicit(Resource::Qps), Some(7));
    }

    #[test]
    fn errors_name_the_file_and_the_cause() {
        for (bytes, expected) in [
            (&b"[limits]\r\nqp = 7"[..], "p.toml:2: unknown key \"qp\""),
            (b"\n# Gr\xfc\xdfe", "p.toml: line 2 is not UTF-8"),
        ] {
            let error = load_bytes(bytes).unwrap_err();
            assert!(error.contains(expected), "{error}");
        }
        assert!(load(Some(Path::new("/nonexistent/policy.toml"))).is_err());
    }

    #[test]
    fn only_a_file_that_can_be_read_again_is_a_source() {
        let here = std::env::current_dir().unwrap().join("Cargo.toml");
        assert_eq!(
            source(Some("Cargo.toml".as_ref())),
            Some(PolicySource::File(here))
        );
        for path in ["/dev/stdin", "/dev/fd/1", "/proc/self/status", "/dev/null"] {
            assert_eq!(source(Some(path.as_ref())), None, "{path}");
        }
    }

    #[test]
    fn json_has_the_same_keys() {
        let value =
            json!({"limits": {"pinned_bytes": "2GiB", "qps": 1e3}, "features": {"devx": true}});
        let policy = Policy::from_keys(&value).unwrap();
        assert_eq!(policy.limits.explicit(Resource::PinnedBytes), Some(2 << 30));
        assert_eq!(policy.limits.explicit(Resource::Qps), Some(1000));
        assert!(policy.features.has(Feature::Devx));
        let error = Policy::from_keys(json!({"limits": {"qp": 1}})).unwrap_err();
        assert!(error.to_string().contains("did you mean qps?"));
        assert!(Policy::from_keys(json!({"limits": null})).is_err());
    }

    #[test]
    fn the_packaged_file_states_the_defaults() {
        let packaged = include_str!("../../packaging/policy.toml");
        assert_eq!(from_text(packaged, "").unwrap(), Policy::default());

        // Its settings are commented out with no space after the `#`.
        let settings = packaged.lines().map(|line| match line.strip_prefix('#') {
            Some(setting) if setting.starts_with(char::is_alphabetic) => setting,
            _ => line,
        });
        let text = settings.collect::<Vec<_>>().join("\n");
        let stated = from_text(&text, "").unwrap();
        assert_eq!(stated.features, Policy::default().features);
        assert!(Feature::ALL.iter().all(|it| text.contains(it.key())));
        for resource in Resource::ALL {
            let limit = stated
                .limits
                .explicit(*resource)
                .expect("every limit is stated");
            assert!(resource.default_limit().is_none_or(|it| it == limit));
        }
    }
}
