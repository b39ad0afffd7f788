//! The wrapper's own file, for engines that pass it no options.

use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, ensure};
use serde::Deserialize;

pub const DEFAULT_PATH: &str = "/etc/rdmaproxy/runtime.toml";
const VERSION: u32 = 1;

#[derive(Debug, Default, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    version: Option<u32>,
    pub runtime: Option<PathBuf>,
    pub policy: Option<PathBuf>,
    pub privileged: Privileged,
    pub runsc_proxy: RunscProxy,
    pub allow: Allow,
}

/// Whose proxy carries a gVisor sandbox's verbs.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq)]
#[serde(rename_all = "kebab-case")]
pub enum RunscProxy {
    /// Ours, unless the sandbox has NVIDIA GPUs or is not on systrap.
    #[default]
    Auto,
    Rdmaproxy,
    Runsc,
}

/// What becomes of a container that has every device and `CAP_SYS_ADMIN`.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq)]
#[serde(rename_all = "kebab-case")]
pub enum Privileged {
    /// It is judged like any other, which strict isolation refuses.
    #[default]
    Check,
    PassThrough,
}

/// What annotations may ask for. Tenants write those.
#[derive(Debug, Default, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub struct Allow {
    pub devices: Patterns,
    pub netdevs: Patterns,
}

/// Names, each of which may end in `*`.
#[derive(Debug, Default, Deserialize, PartialEq)]
pub struct Patterns(pub Vec<String>);

impl Patterns {
    pub fn matches(&self, name: &str) -> bool {
        self.0
            .iter()
            .any(|pattern| match pattern.strip_suffix('*') {
                Some(prefix) => name.starts_with(prefix),
                None => name == pattern,
            })
    }
}

impl Settings {
    /// Those in `path`, or else in the default file if that exists.
    pub fn load(path: Option<&Path>) -> anyhow::Result<Settings> {
        let default = Some(Path::new(DEFAULT_PATH)).filter(|path| path.exists());
        let Some(path) = path.or(default) else {
            return Ok(Settings::default());
        };
        let mut settings = common::text::read(path)
            .and_then(|text| Settings::parse(&text))
            .with_context(|| format!("cannot use {}", path.display()))?;
        // An engine runs us in each container's own directory.
        let beside = |relative: PathBuf| path.with_file_name("").join(relative);
        settings.policy = settings.policy.map(beside);
        Ok(settings)
    }

    fn parse(text: &str) -> anyhow::Result<Settings> {
        let settings: Settings = toml::from_str(text).map_err(|error| {
            let before = text.bytes().take(error.span().map_or(0, |span| span.start));
            let line = before.filter(|byte| *byte == b'\n').count() + 1;
            anyhow!("line {line}: {}", error.message())
        })?;
        ensure!(
            settings.version.is_none_or(|version| version == VERSION),
            "this rdmaproxy reads only `version = {VERSION}`"
        );
        let Allow { devices, netdevs } = &settings.allow;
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
        let settings = Settings::parse("[allow]\ndevices = ['mlx5_1', 'rxe*']").unwrap();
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
            let error = Settings::parse(text).unwrap_err().to_string();
            assert!(error.contains(message), "{error}");
        }
    }
}
