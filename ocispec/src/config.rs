//! A container's OCI runtime spec: the `config.json` of its bundle.
//!
//! The spec stays a JSON tree, so that an edit keeps every field that rdmaproxy does not know. Only the parts that
//! it acts on are parsed into the types of `oci-spec`, whose closed enums would refuse a newer spec's capability or
//! seccomp action. A part is named by a JSON pointer, such as `/linux/devices`.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, bail, ensure};
use oci_spec::runtime::{LinuxDevice, LinuxDeviceCgroup, Mount};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

/// The spec's file name in a bundle.
pub const FILE_NAME: &str = "config.json";

/// The pointer to the list of device nodes that the runtime creates in the container.
pub const DEVICES: &str = "/linux/devices";
/// The pointer to the list of device cgroup rules.
pub const DEVICE_RULES: &str = "/linux/resources/devices";
/// The pointer to the list of mounts.
pub const MOUNTS: &str = "/mounts";
/// The pointer to the seccomp profile.
pub const SECCOMP: &str = "/linux/seccomp";

/// The size of the largest spec that is read, in bytes. It is as much as containerd takes in one request.
pub const MAX_LEN: u64 = 16 << 20;
/// The most JSON values that a spec may have. This bounds memory: a value can take two bytes in the file, and takes a
/// hundred or more in each copy of the tree.
const MAX_VALUES: usize = 250_000;

/// An OCI spec, as a JSON object. It also serves for other JSON files of a runtime, such as a seccomp profile.
#[derive(Clone, Debug, PartialEq)]
pub struct Config(pub Value);

/// An entry of `linux.namespaces`.
#[derive(Deserialize)]
pub struct NamespaceEntry {
    /// The kind of namespace, such as `pid` or `network`.
    #[serde(rename = "type")]
    kind: String,
    /// The path of an existing namespace to join. `None` makes a new one.
    pub path: Option<PathBuf>,
}

impl Config {
    /// Reads a JSON object from a file, within bounds on its size.
    pub fn read(path: &Path) -> anyhow::Result<Config> {
        let name = path.display();
        let file = std::fs::File::open(path).with_context(|| format!("cannot read {name}"))?;
        Config::read_from(file, &name.to_string())
    }

    /// Reads a JSON object from `source`, within bounds on its size. Errors call the source `name`.
    pub fn read_from(source: impl Read, name: &str) -> anyhow::Result<Config> {
        let mut bytes = Vec::new();
        let read = source.take(MAX_LEN + 1).read_to_end(&mut bytes);
        read.with_context(|| format!("cannot read {name}"))?;
        ensure!(
            bytes.len() as u64 <= MAX_LEN,
            "{name} is larger than {} MiB; move large data into a file, and mount that",
            MAX_LEN >> 20
        );
        let malformed = || format!("{name} is malformed");
        // An editor may have saved the file with a byte order mark, or as UTF-16.
        let text = common::text::decode(&bytes).with_context(malformed)?;
        ensure!(
            count_values(&text) <= MAX_VALUES,
            "{name} has more than {MAX_VALUES} JSON values; shorten its longest lists"
        );
        let tree: Value =
            serde_json::from_str(text.trim_start_matches('\u{feff}')).with_context(malformed)?;
        ensure!(tree.is_object(), "{}: it is not a JSON object", malformed());
        Ok(Config(tree))
    }

    /// Returns the part at `pointer`, or `None` if that is absent or `null`.
    ///
    /// A runtime written in Go matches keys in any case, so it takes `"Linux"` for `"linux"`. Such a key is an error
    /// here, since a check would otherwise miss what the runtime then acts on.
    pub fn part(&self, pointer: &str) -> anyhow::Result<Option<&Value>> {
        let mut part = &self.0;
        for key in pointer.split('/').skip(1) {
            let Some(object) = part.as_object() else {
                bail!("the spec is malformed: what holds {key:?} is not an object");
            };
            let is_miscased = |other: &&String| *other != key && other.eq_ignore_ascii_case(key);
            if let Some(other) = object.keys().find(is_miscased) {
                bail!("the spec is malformed: write the key {other:?} as {key:?}");
            }
            match object.get(key) {
                None | Some(Value::Null) => return Ok(None),
                Some(inner) => part = inner,
            }
        }
        Ok(Some(part))
    }

    /// Parses the part at `pointer`, or returns `T`'s default if it is absent.
    pub fn get<T: DeserializeOwned + Default>(&self, pointer: &str) -> anyhow::Result<T> {
        let parsed = self.part(pointer)?.map(T::deserialize).transpose();
        Ok(parsed
            .with_context(|| malformed(pointer))?
            .unwrap_or_default())
    }

    /// Parses the list of objects at `pointer`. An absent list is empty.
    pub fn list<T: DeserializeOwned>(&self, pointer: &str) -> anyhow::Result<Vec<T>> {
        let entries = self.get::<Vec<Map<String, Value>>>(pointer)?;
        let parse = |(index, mut entry): (usize, Map<String, Value>)| {
            let place = || format!("{}[{index}]", malformed(pointer));
            // A runtime written in Go would act on a capitalised key, and the parser here would ignore it.
            if let Some(key) = entry.keys().find(|key| key.starts_with(char::is_uppercase)) {
                bail!("{}: write the key {key:?} in lower case", place());
            }
            // Engines written in Go write `null` or "" for a field that is not set.
            entry.retain(|_, value| !value.is_null() && *value != "");
            T::deserialize(Value::Object(entry)).with_context(place)
        };
        entries.into_iter().enumerate().map(parse).collect()
    }

    /// Removes the entries of the list at `pointer` for which `is_unwanted` is true, and returns them.
    pub fn remove_from<T: DeserializeOwned>(
        &mut self,
        pointer: &str,
        is_unwanted: impl Fn(&T) -> bool,
    ) -> anyhow::Result<Vec<T>> {
        let mut parsed = self.list(pointer)?.into_iter();
        let mut removed = Vec::new();
        if let Some(Value::Array(entries)) = self.0.pointer_mut(pointer) {
            entries.retain(|_| {
                let unwanted = parsed.next().filter(&is_unwanted);
                unwanted.map(|entry| removed.push(entry)).is_none()
            });
        }
        Ok(removed)
    }

    /// Returns the part at `pointer` for editing. If it is absent, it is created as `null`, with the objects above
    /// it.
    pub fn part_mut(&mut self, pointer: &str) -> anyhow::Result<&mut Value> {
        // This fails for a miscased key, and for a parent that is no object, on which the indexing below would panic.
        self.part(pointer)?;
        let keys = pointer.split('/').skip(1);
        Ok(keys.fold(&mut self.0, |part, key| &mut part[key]))
    }

    /// Returns the list at `pointer` for editing. If it is absent, it is created empty.
    pub fn list_mut(&mut self, pointer: &str) -> anyhow::Result<&mut Vec<Value>> {
        let part = self.part_mut(pointer)?;
        if part.is_null() {
            *part = Value::Array(Vec::new());
        }
        part.as_array_mut()
            .with_context(|| format!("{}: it is not a list", malformed(pointer)))
    }

    /// The device nodes that the runtime is to create in the container.
    pub fn devices(&self) -> anyhow::Result<Vec<LinuxDevice>> {
        self.list(DEVICES)
    }

    /// The device cgroup's rules, in order.
    pub fn device_rules(&self) -> anyhow::Result<Vec<LinuxDeviceCgroup>> {
        self.list(DEVICE_RULES)
    }

    /// The mounts, in the order in which the runtime makes them.
    pub fn mounts(&self) -> anyhow::Result<Vec<Mount>> {
        self.list(MOUNTS)
    }

    /// The entry for a kind of namespace, such as `pid`. `None` if the container stays in the runtime's namespace.
    pub fn namespace(&self, kind: &str) -> anyhow::Result<Option<NamespaceEntry>> {
        let all = self.list::<NamespaceEntry>("/linux/namespaces")?;
        Ok(all.into_iter().find(|namespace| namespace.kind == kind))
    }

    /// The value of an annotation, if the spec has it and it is a string.
    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.0.get("annotations")?.get(key)?.as_str()
    }

    /// Whether a process of the container could come to hold a capability: whether any of its sets names it.
    pub(crate) fn has_capability(&self, name: &str) -> anyhow::Result<bool> {
        let sets: BTreeMap<String, Option<Vec<String>>> = self.get("/process/capabilities")?;
        let mut held = sets.into_values().flatten().flatten();
        Ok(held.any(|held| held.eq_ignore_ascii_case(name)))
    }

    /// The path of the container's root file system. A relative `root.path` counts from `bundle`.
    pub fn root(&self, bundle: &Path) -> anyhow::Result<PathBuf> {
        let root: Option<PathBuf> = self.get("/root/path")?;
        Ok(bundle.join(root.context("the spec is malformed: it has no root.path")?))
    }
}

/// The source of a bind mount, or `None` for any other mount.
pub fn bind_source(mount: &Mount) -> Option<&Path> {
    let mut words = mount.options().iter().flatten().chain(mount.typ());
    let is_bind = words.any(|word| word == "bind" || word == "rbind");
    mount.source().as_deref().filter(|_| is_bind)
}

/// The absolute path of a mount in the container, with `..` resolved. A relative destination counts from the root.
pub fn destination(mount: &Mount) -> PathBuf {
    let mut path = PathBuf::from("/");
    for component in mount.destination().components() {
        match component {
            Component::ParentDir => drop(path.pop()),
            other => path.push(other),
        }
    }
    path
}

/// Estimates how many values a JSON text has, without parsing it: one for each comma or opening bracket that is not
/// in a string.
fn count_values(text: &str) -> usize {
    let (mut count, mut is_in_string) = (0, false);
    let mut bytes = text.bytes();
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => is_in_string = !is_in_string,
            b'\\' => drop(bytes.next()),
            b',' | b'[' | b'{' if !is_in_string => count += 1,
            _ => {}
        }
    }
    count
}

/// The start of an error message about the part at `pointer`.
fn malformed(pointer: &str) -> String {
    let place = pointer[1..].replace('/', ".");
    format!("the spec is malformed at {place}")
}
