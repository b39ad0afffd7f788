//! Reads the runtimes that Docker, containerd and CRI-O are configured with.
//!
//! These programs are written in Go, whose decoders match a key in any case. So does [`field`].

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow};
use serde_json::Value;

const DOCKER: &str = "/etc/docker/daemon.json";
/// containerd's own file, and those of k3s and RKE2.
const CONTAINERD: [&str; 3] = [
    "/etc/containerd/config.toml",
    "/var/lib/rancher/k3s/agent/etc/containerd/config.toml",
    "/var/lib/rancher/rke2/agent/etc/containerd/config.toml",
];
/// CRI-O's files, in the order in which it reads them.
const CRIO: [&str; 2] = ["/etc/crio/crio.conf", "/etc/crio/crio.conf.d/*"];
/// The plugin that has containerd's runtimes, in each version of its file from 1 on.
pub const CRI_PLUGINS: [&str; 3] = [
    "cri",
    "io.containerd.grpc.v1.cri",
    "io.containerd.cri.v1.runtime",
];

/// A program that runs containers through an OCI runtime.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Engine {
    /// Docker's daemon.
    #[default]
    Docker,
    /// containerd's plugin for Kubernetes.
    Containerd,
    /// CRI-O.
    Crio,
}

/// One named runtime of an engine.
#[derive(Debug, Default)]
pub struct Handler {
    /// The engine that has it.
    pub engine: Engine,
    /// The name by which a container asks for it.
    pub name: String,
    /// The last file that mentions it.
    pub file: PathBuf,
    /// The runtime's name or path. It is empty if the engine's default applies.
    pub program: PathBuf,
    /// Docker's `runtimeArgs`.
    pub arguments: Vec<String>,
    /// containerd's `SystemdCgroup`.
    pub uses_systemd: bool,
    /// Whether it is in a table that containerd ignores in a file of this version.
    pub is_ignored: bool,
}

impl Handler {
    /// Names the handler in a message.
    pub fn title(&self) -> String {
        let engine = match self.engine {
            Engine::Docker => "Docker",
            Engine::Containerd => "containerd",
            Engine::Crio => "CRI-O",
        };
        format!("{engine}'s runtime {:?}", self.name)
    }
}

/// What the engines' files say.
#[derive(Default)]
pub struct EngineFiles {
    /// The directory that stands for `/`.
    root: PathBuf,
    /// The files that have been read. containerd's may import each other.
    seen: BTreeSet<PathBuf>,
    /// Every handler, with the settings of later files on top of those of earlier ones.
    pub handlers: Vec<Handler>,
    /// An error for each file that could not be used.
    pub errors: Vec<anyhow::Error>,
}

impl EngineFiles {
    /// Reads those of the engines' usual files that exist below `root`.
    pub fn read(root: &Path) -> EngineFiles {
        let mut this = EngineFiles {
            root: root.to_owned(),
            ..EngineFiles::default()
        };
        for (file, tree) in this.load(Path::new(DOCKER), parse_json) {
            this.add(Engine::Docker, &file, field(&tree, &["runtimes"]), false);
        }
        for path in CONTAINERD {
            this.read_containerd(Path::new(path));
        }
        for pattern in CRIO {
            for (file, tree) in this.load(Path::new(pattern), parse_toml) {
                let runtimes = field(&tree, &["crio", "runtime", "runtimes"]);
                this.add(Engine::Crio, &file, runtimes, false);
            }
        }
        this
    }

    /// Reads containerd's files that match `pattern`, each followed by those that it imports.
    fn read_containerd(&mut self, pattern: &Path) {
        for (file, tree) in self.load(pattern, parse_toml) {
            let is_new = field(&tree, &["version"]).as_u64() >= Some(3);
            for plugin in CRI_PLUGINS {
                let runtimes = field(&tree, &["plugins", plugin, "containerd", "runtimes"]);
                let is_ignored = is_new && plugin != CRI_PLUGINS[2];
                self.add(Engine::Containerd, &file, runtimes, is_ignored);
            }
            for import in strings(field(&tree, &["imports"])) {
                self.read_containerd(&file.with_file_name("").join(import));
            }
        }
    }

    /// Parses the files that match `pattern` and have not been read yet, in the order of their names.
    fn load(&mut self, pattern: &Path, parse: Parser) -> Vec<(PathBuf, Value)> {
        let pattern = below(&self.root, pattern);
        let paths = glob::glob(&pattern.to_string_lossy()).into_iter().flatten();
        let mut trees = Vec::new();
        for path in paths.flatten().filter(|path| path.is_file()) {
            if self.seen.insert(path.canonicalize().unwrap_or_default()) {
                let name = Path::new("/").join(path.strip_prefix(&self.root).unwrap_or(&path));
                match read(&path, parse) {
                    Ok(tree) => trees.push((name, tree)),
                    Err(error) => self.errors.push(error),
                }
            }
        }
        trees
    }

    /// Adds the handlers in the table `runtimes`, or updates those that an earlier file has named.
    fn add(&mut self, engine: Engine, file: &Path, runtimes: &Value, is_ignored: bool) {
        for (name, table) in runtimes.as_object().into_iter().flatten() {
            let is_it =
                |it: &Handler| (it.engine, &it.name, it.is_ignored) == (engine, name, is_ignored);
            let earlier = self.handlers.iter().position(is_it);
            let mut handler = Handler {
                engine,
                name: name.clone(),
                file: file.to_owned(),
                arguments: strings(field(table, &["runtimeArgs"])),
                is_ignored,
                ..(earlier.map(|index| self.handlers.remove(index))).unwrap_or_default()
            };
            let program = match engine {
                Engine::Docker => field(table, &["path"]),
                Engine::Containerd => field(table, &["options", "BinaryName"]),
                Engine::Crio => field(table, &["runtime_path"]),
            };
            if let Some(program) = program.as_str() {
                handler.program = program.into();
            }
            if let Some(is_on) = field(table, &["options", "SystemdCgroup"]).as_bool() {
                handler.uses_systemd = is_on;
            }
            self.handlers.push(handler);
        }
    }
}

type Parser = fn(&str) -> anyhow::Result<Value>;

/// Reads a configuration file with `parse`.
pub fn read(path: &Path, parse: Parser) -> anyhow::Result<Value> {
    parse(&common::text::read(path)?).with_context(|| format!("cannot use {}", path.display()))
}

/// Parses JSON. Docker takes an empty file for one with no settings.
fn parse_json(text: &str) -> anyhow::Result<Value> {
    match text.trim() {
        "" => Ok(Value::Null),
        _ => Ok(serde_json::from_str(text)?),
    }
}

/// Parses TOML into the same kind of tree as JSON.
pub fn parse_toml(text: &str) -> anyhow::Result<Value> {
    toml::from_str(text).map_err(|error| {
        let before = text.bytes().take(error.span().map_or(0, |span| span.start));
        let line = before.filter(|byte| *byte == b'\n').count() + 1;
        anyhow!("line {line}: {}", error.message())
    })
}

/// Returns the value under the nested `keys`, in any case, or `null`.
pub fn field<'a>(tree: &'a Value, keys: &[&str]) -> &'a Value {
    keys.iter().fold(tree, |tree, key| {
        let mut entries = tree.as_object().into_iter().flatten();
        let found = entries.rfind(|(name, _)| name.eq_ignore_ascii_case(key));
        found.map_or(&Value::Null, |(_, value)| value)
    })
}

/// Returns the strings of a list.
pub fn strings(list: &Value) -> Vec<String> {
    let entries = list.as_array().into_iter().flatten();
    entries.filter_map(|it| Some(it.as_str()?.into())).collect()
}

/// Returns where the absolute `path` is if `root` stands for `/`.
pub fn below(root: &Path, path: &Path) -> PathBuf {
    root.join(path.strip_prefix("/").unwrap_or(path))
}
