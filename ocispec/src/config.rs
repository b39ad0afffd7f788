//! A bundle's `config.json`.
//!
//! It stays a JSON tree, so every field that we do not know survives. Only the parts that we act on are
//! parsed into `oci-spec`'s types, whose closed enums would refuse a newer spec's capability or action.

use std::io::Read;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, bail, ensure};
use oci_spec::runtime::{LinuxDevice, LinuxDeviceCgroup, Mount};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

pub const FILE_NAME: &str = "config.json";

pub const DEVICES: &str = "/linux/devices";
pub const DEVICE_RULES: &str = "/linux/resources/devices";
pub const MOUNTS: &str = "/mounts";
pub const SECCOMP: &str = "/linux/seccomp";

/// As much as containerd takes in one request.
pub const MAX_LEN: u64 = 16 << 20;
/// A value takes two bytes in a file, and a hundred or more in each copy of the tree.
const MAX_VALUES: usize = 250_000;

#[derive(Clone, Debug, PartialEq)]
pub struct Config(pub Value);

#[derive(Deserialize)]
pub struct Namespace {
    #[serde(rename = "type")]
    kind: String,
    /// If it is joined, and not made anew.
    pub path: Option<PathBuf>,
}

impl Config {
    /// Reads a JSON object from a file.
    pub fn read(path: &Path) -> anyhow::Result<Config> {
        let name = path.display();
        let file = std::fs::File::open(path).with_context(|| format!("cannot read {name}"))?;
        Config::read_from(file, &name.to_string())
    }

    /// The same from any source, which errors call `name`.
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
        // An editor may have saved it with a byte order mark, or as UTF-16.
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

    /// The part at a JSON pointer. To a runtime written in Go, `null` is an absent field and `"Linux"` is
    /// `"linux"`; the second is an error here, since we would miss what the runtime then acts on.
    pub fn part(&self, pointer: &str) -> anyhow::Result<Option<&Value>> {
        let mut part = &self.0;
        for key in pointer.split('/').skip(1) {
            let Some(object) = part.as_object() else {
                bail!("the spec is malformed: what holds {key:?} is not an object");
            };
            if let Some(other) = object
                .keys()
                .find(|other| *other != key && other.eq_ignore_ascii_case(key))
            {
                bail!("the spec is malformed: write the key {other:?} as {key:?}");
            }
            match object.get(key) {
                None | Some(Value::Null) => return Ok(None),
                Some(inner) => part = inner,
            }
        }
        Ok(Some(part))
    }

    pub fn get<T: DeserializeOwned + Default>(&self, pointer: &str) -> anyhow::Result<T> {
        let parsed = self.part(pointer)?.map(T::deserialize).transpose();
        Ok(parsed
            .with_context(|| malformed(pointer))?
            .unwrap_or_default())
    }

    pub fn list<T: DeserializeOwned>(&self, pointer: &str) -> anyhow::Result<Vec<T>> {
        let entries = self.get::<Vec<Map<String, Value>>>(pointer)?;
        let parse = |(index, mut entry): (usize, Map<String, Value>)| {
            let place = || format!("{}[{index}]", malformed(pointer));
            if let Some(key) = entry.keys().find(|key| key.starts_with(char::is_uppercase)) {
                bail!("{}: write the key {key:?} in lower case", place());
            }
            // Go writes these for a field that is not set.
            entry.retain(|_, value| !value.is_null() && *value != "");
            T::deserialize(Value::Object(entry)).with_context(place)
        };
        entries.into_iter().enumerate().map(parse).collect()
    }

    /// Removes the entries of a list that are not wanted, and returns them.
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

    /// The part at a pointer, which is `null` if it is new.
    pub fn part_mut(&mut self, pointer: &str) -> anyhow::Result<&mut Value> {
        self.part(pointer)?;
        let keys = pointer.split('/').skip(1);
        Ok(keys.fold(&mut self.0, |part, key| &mut part[key]))
    }

    pub fn list_mut(&mut self, pointer: &str) -> anyhow::Result<&mut Vec<Value>> {
        let part = self.part_mut(pointer)?;
        if part.is_null() {
            *part = Value::Array(Vec::new());
        }
        part.as_array_mut()
            .with_context(|| format!("{}: it is not a list", malformed(pointer)))
    }

    pub fn devices(&self) -> anyhow::Result<Vec<LinuxDevice>> {
        self.list(DEVICES)
    }

    pub fn device_rules(&self) -> anyhow::Result<Vec<LinuxDeviceCgroup>> {
        self.list(DEVICE_RULES)
    }

    pub fn mounts(&self) -> anyhow::Result<Vec<Mount>> {
        self.list(MOUNTS)
    }

    /// None if the container stays in the runtime's.
    pub fn namespace(&self, kind: &str) -> anyhow::Result<Option<Namespace>> {
        let all = self.list::<Namespace>("/linux/namespaces")?;
        Ok(all.into_iter().find(|namespace| namespace.kind == kind))
    }

    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.0.get("annotations")?.get(key)?.as_str()
    }

    /// Whether a process of the container could come to hold the capability.
    pub fn has_capability(&self, name: &str) -> anyhow::Result<bool> {
        let sets: std::collections::BTreeMap<String, Option<Vec<String>>> =
            self.get("/process/capabilities")?;
        let mut held = sets.into_values().flatten().flatten();
        Ok(held.any(|held| held.eq_ignore_ascii_case(name)))
    }

    pub fn root(&self, bundle: &Path) -> anyhow::Result<PathBuf> {
        let root: Option<PathBuf> = self.get("/root/path")?;
        Ok(bundle.join(root.context("the spec is malformed: it has no root.path")?))
    }
}

/// The source of a bind mount.
pub fn bind_source(mount: &Mount) -> Option<&Path> {
    let mut words = mount.options().iter().flatten().chain(mount.typ());
    let is_bind = words.any(|word| word == "bind" || word == "rbind");
    mount.source().as_deref().filter(|_| is_bind)
}

/// Where a mount goes, with no `..` in it. A relative destination counts from the root.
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

/// About how many values a JSON text has: one for each comma or opening bracket that is not in a string.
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

fn malformed(pointer: &str) -> String {
    format!(
        "the spec is malformed at {}",
        pointer[1..].replace('/', ".")
    )
}
