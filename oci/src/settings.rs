//! The runtime wrapper's settings file, `runtime.toml`. It exists because most container engines cannot pass the
//! wrapper options of its own.

use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, ensure};
use serde::Deserialize;

/// The file that is read if `--settings` names no other.
pub const DEFAULT_PATH: &str = "/etc/rdmaproxy/runtime.toml";
/// The only value that `version` may have.
const VERSION: u32 = 1;

/// The contents of `runtime.toml`. Every key is optional.
#[derive(Debug, Default, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub struct WrapperSettings {
    version: Option<u32>,
    /// The real runtime, by name or path, unless `--runtime` gives one.
    pub runtime: Option<PathBuf>,
    /// The file with the policy (the limits and features that containers get), unless `--policy` gives one.
    pub policy: Option<PathBuf>,
    /// What to do with a privileged container.
    pub(crate) privileged: Privileged,
    /// Which proxy a gVisor sandbox uses, unless runsc's `--rdmaproxy` flag says.
    pub runsc_proxy: RunscProxy,
    /// The devices and netdevs that annotations may ask for.
    pub(crate) allow: AllowLists,
}

/// Whose proxy carries a gVisor sandbox's verbs.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq)]
#[serde(rename_all = "kebab-case")]
pub enum RunscProxy {
    /// Our proxy, unless runsc has its own and the sandbox has NVIDIA GPUs or is not on gVisor's systrap platform. Ours
    /// cannot register GPU memory there, and moves data only on systrap.
    #[default]
    Auto,
    /// Always our proxy.
    Rdmaproxy,
    /// Always runsc's own proxy.
    Runsc,
}

/// What the wrapper does with a privileged container: one that has every device and `CAP_SYS_ADMIN`.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Privileged {
    /// Check it like any other container. Strict isolation then refuses it.
    #[default]
    Check,
    /// Leave its spec untouched, so that it gets the host's own nodes.
    PassThrough,
}

/// The `[allow]` table: what a spec's annotations may ask for. Whoever submits a container writes its annotations and
/// is not trusted, so the default is nothing.
#[derive(Debug, Default, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct AllowLists {
    /// The RDMA devices that a pod may get through its root container, with runsc's own proxy.
    pub devices: Patterns,
    /// The network interfaces that may be moved into a container.
    pub netdevs: Patterns,
}

/// A list of names. One that ends in `*` stands for every name with that prefix.
#[derive(Debug, Default, Deserialize, PartialEq)]
pub(crate) struct Patterns(pub Vec<String>);

impl Patterns {
    /// Whether any of the patterns matches `name`.
    pub fn matches(&self, name: &str) -> bool {
        let matches = |pattern: &String| match pattern.strip_suffix('*') {
            Some(prefix) => name.starts_with(prefix),
            None => name == pattern,
        };
        self.0.iter().any(matches)
    }
}

impl WrapperSettings {
    /// Reads the settings from `path`, or else from the default file. With neither, returns the defaults.
    pub fn load(path: Option<&Path>) -> anyhow::Result<WrapperSettings> {
        let Some(path) = common::text::given_or_default(path, DEFAULT_PATH.as_ref()) else {
            return Ok(WrapperSettings::default());
        };
        let mut settings = common::text::read(path)
            .and_then(|text| WrapperSettings::parse(&text))
            .with_context(|| format!("cannot use {}", path.display()))?;
        // A relative path is relative to this file, since an engine runs the wrapper in each container's own
        // directory.
        let beside = |relative: PathBuf| path.with_file_name("").join(relative);
        settings.policy = settings.policy.map(beside);
        Ok(settings)
    }

    /// Parses and checks the text of a settings file.
    fn parse(text: &str) -> anyhow::Result<WrapperSettings> {
        let settings: WrapperSettings = toml::from_str(text).map_err(|error| {
            let before = text.bytes().take(error.span().map_or(0, |span| span.start));
            let line = before.filter(|byte| *byte == b'\n').count() + 1;
            anyhow!("line {line}: {}", error.message())
        })?;
        ensure!(
            settings.version.is_none_or(|version| version == VERSION),
            "this rdmaproxy reads only `version = {VERSION}`"
        );
        let AllowLists { devices, netdevs } = &settings.allow;
        for pattern in devices.0.iter().chain(&netdevs.0) {
            let name = pattern.strip_suffix('*').unwrap_or(pattern);
            ensure!(
                !name.contains(|c: char| c.is_whitespace() || "*?[,".contains(c)),
                "{pattern:?} under [allow] matches nothing; give one name to a string, with `*` only at its end"
            );
        }
        Ok(settings)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_match_whole_names_or_prefixes() {
        let settings = WrapperSettings::parse("[allow]\ndevices = ['mlx5_1', 'rxe*']").unwrap();
        let allowed =
            ["mlx5_1", "mlx5_10", "rxe0"].map(|name| settings.allow.devices.matches(name));
        assert_eq!(allowed, [true, false, true]);
        assert!(!settings.allow.netdevs.matches("eth0"));
    }

    #[test]
    fn mistakes_are_named() {
        for (text, message) in [
            (
                "\nruntme = 'runc'",
                "line 2: unknown field `runtme`, expected one of",
            ),
            ("privileged = 'yes'", "expected `check` or `pass-through`"),
            ("runsc_proxy = 'own'", "`auto`, `rdmaproxy`, `runsc`"),
            ("version = 2", "reads only `version = 1`"),
            ("allow.netdevs = ['eth0, eth1']", "one name to a string"),
        ] {
            let error = WrapperSettings::parse(text).unwrap_err().to_string();
            assert!(error.contains(message), "{error}");
        }
    }
}
