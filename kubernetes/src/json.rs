//! Reads a JSON configuration as Go would, with errors that name the field.
//!
//! The device plugin's files were written for k8s-rdma-shared-dev-plugin, a Go program. So a key's letter case does not matter, the
//! last of two such keys wins, and `null` is the same as a missing key.

use anyhow::{Context, anyhow, ensure};
use itertools::Itertools;
use serde_json::{Map, Value};

/// The words with which a warning says that an unknown key is ignored.
pub const IGNORED: &str = ", and is ignored";

/// Parses a file's text. An error gives the likely reason why it is not JSON.
pub fn parse(text: &str) -> anyhow::Result<Value> {
    serde_json::from_str(text).with_context(|| {
        if text.lines().map(str::trim_end).contains("kind: ConfigMap") {
            "this is a whole ConfigMap; give the JSON under its config.json key"
        } else {
            "it is not valid JSON (which has no comments, and no comma after a last item)"
        }
    })
}

/// A JSON value, and its place in the file.
pub struct JsonField<'a> {
    /// The path for messages, such as `configList[0].rdmaHcaMax`. It is empty for the whole file.
    pub path: String,
    /// The value, whose type has not been checked yet.
    pub value: &'a Value,
}

/// A JSON object whose keys have been checked, and its path in the file.
pub struct JsonObject<'a> {
    path: String,
    members: &'a Map<String, Value>,
}

impl<'a> JsonField<'a> {
    /// Makes the field that is the whole file.
    pub fn root(value: &'a Value) -> Self {
        JsonField {
            path: String::new(),
            value,
        }
    }

    /// Returns the error `PATH must be WANTED, not VALUE`.
    pub fn must_be(&self, wanted: &str) -> anyhow::Error {
        let path = match self.path.as_str() {
            "" => "the file",
            path => path,
        };
        let value = truncated(&self.value.to_string());
        anyhow!("{path} must be {wanted}, not {value}")
    }

    /// Returns `converted`, the value as some type. If that is `None`, fails and says that it must be `wanted`.
    fn expect<T>(&self, converted: Option<T>, wanted: &str) -> anyhow::Result<T> {
        converted.ok_or_else(|| self.must_be(wanted))
    }

    /// Returns the value, which must be a string.
    pub fn string(&self) -> anyhow::Result<&'a str> {
        self.expect(self.value.as_str(), "a string in quotes")
    }

    /// Returns the value, which must be `true` or `false`.
    pub fn boolean(&self) -> anyhow::Result<bool> {
        self.expect(self.value.as_bool(), "true or false, without quotes")
    }

    /// Returns the value, which must be an integer from 0 to `max`.
    pub fn count(&self, max: u32) -> anyhow::Result<u32> {
        let count = self.value.as_u64().and_then(|count| count.try_into().ok());
        let wanted = format!("a whole number from 0 to {max}, without quotes");
        self.expect(count.filter(|count| *count <= max), &wanted)
    }

    /// Returns the items of the value, which must be an array.
    pub fn list(&self) -> anyhow::Result<Vec<JsonField<'a>>> {
        let items = self.expect(self.value.as_array(), "a list in [ ]")?;
        let field = |(index, value)| JsonField {
            path: format!("{}[{index}]", self.path),
            value,
        };
        Ok(items.iter().enumerate().map(field).collect())
    }

    /// Returns the value, which must be an object, and adds a warning for each of its keys that is not in `keys`.
    ///
    /// An unknown key within two edits of a `restricting` key is an error instead. Those keys narrow what a pod gets,
    /// so ignoring a misspelt or misplaced one would give pods more than was meant.
    pub fn object(
        &self,
        keys: &[&str],
        restricting: &[&str],
        warnings: &mut Vec<String>,
    ) -> anyhow::Result<JsonObject<'a>> {
        let members = self.expect(self.value.as_object(), "an object in { }")?;
        let object = JsonObject {
            path: self.path.clone(),
            members,
        };
        for found in members.keys() {
            if keys.iter().any(|key| key.eq_ignore_ascii_case(found)) {
                continue;
            }
            let found = truncated(found);
            let is_near =
                |key: &&&str| strsim::osa_distance(&key.to_lowercase(), &found.to_lowercase()) <= 2;
            let unknown = format!("{} is not a known key", object.path_of(&found));
            match restricting.iter().chain(keys).find(is_near) {
                Some(key) => {
                    ensure!(
                        keys.contains(key),
                        "{unknown}; did you mean {key}, directly in an entry of configList?"
                    );
                    ensure!(!restricting.contains(key), "{unknown}; did you mean {key}?");
                    warnings.push(format!("{unknown}{IGNORED}; did you mean {key}?"));
                }
                None => warnings.push(format!("{unknown}{IGNORED}")),
            }
        }
        Ok(object)
    }
}

impl<'a> JsonObject<'a> {
    /// Returns the member `key`, unless it is missing or `null`.
    pub fn get(&self, key: &str) -> Option<JsonField<'a>> {
        let mut members = self.members.iter();
        let (_, value) = members.rfind(|(found, _)| found.eq_ignore_ascii_case(key))?;
        (!value.is_null()).then(|| JsonField {
            path: self.path_of(key),
            value,
        })
    }

    /// Returns the member `key`, and fails if it is missing or `null`.
    pub fn require(&self, key: &str) -> anyhow::Result<JsonField<'a>> {
        self.get(key)
            .ok_or_else(|| anyhow!("{} is missing", self.path_of(key)))
    }

    /// Returns the path of the member `key`.
    fn path_of(&self, key: &str) -> String {
        if self.path.is_empty() {
            key.to_owned()
        } else {
            format!("{}.{key}", self.path)
        }
    }
}

/// Cuts `long` to a length that suits a message.
fn truncated(long: &str) -> String {
    const MAX_CHARS: usize = 70;
    match long.char_indices().nth(MAX_CHARS) {
        Some((end, _)) => format!("{}…", &long[..end]),
        None => long.to_owned(),
    }
}
