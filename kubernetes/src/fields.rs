//! Reads JSON as Go does, since the files that we take were written for a Go program: a key's letter case
//! does not matter, and `null` is the same as nothing. Every error names its field.

use anyhow::{anyhow, ensure};
use serde_json::{Map, Value};

/// A value, and the way to it, such as `configList[0].rdmaHcaMax`.
pub struct Field<'a> {
    pub path: String,
    pub value: &'a Value,
}

pub struct Object<'a> {
    path: String,
    members: &'a Map<String, Value>,
}

impl<'a> Field<'a> {
    pub fn root(value: &'a Value) -> Self {
        Field {
            path: String::new(),
            value,
        }
    }

    pub fn must_be(&self, wanted: &str) -> anyhow::Error {
        let path = if self.path.is_empty() {
            "the file"
        } else {
            &self.path
        };
        anyhow!(
            "{path} must be {wanted}, not {}",
            shortened(&self.value.to_string())
        )
    }

    pub fn text(&self) -> anyhow::Result<&'a str> {
        self.value
            .as_str()
            .ok_or_else(|| self.must_be("a string in quotes"))
    }

    pub fn flag(&self) -> anyhow::Result<bool> {
        self.value
            .as_bool()
            .ok_or_else(|| self.must_be("true or false, without quotes"))
    }

    pub fn count(&self, most: u32) -> anyhow::Result<u32> {
        let count = self.value.as_u64().and_then(|count| count.try_into().ok());
        count.filter(|count| *count <= most).ok_or_else(|| {
            self.must_be(&format!("a whole number from 0 to {most}, without quotes"))
        })
    }

    pub fn list(&self) -> anyhow::Result<Vec<Field<'a>>> {
        let items = self
            .value
            .as_array()
            .ok_or_else(|| self.must_be("a list in [ ]"))?;
        let field = |(index, value)| Field {
            path: format!("{}[{index}]", self.path),
            value,
        };
        Ok(items.iter().enumerate().map(field).collect())
    }

    /// A key that is not one of `keys` is ignored, with a warning. One that is nearly a `vital` key is an
    /// error, since to ignore it would give pods more than was meant.
    pub fn object(
        &self,
        keys: &[&str],
        vital: &[&str],
        warnings: &mut Vec<String>,
    ) -> anyhow::Result<Object<'a>> {
        let members = self
            .value
            .as_object()
            .ok_or_else(|| self.must_be("an object in { }"))?;
        let object = Object {
            path: self.path.clone(),
            members,
        };
        for found in members.keys() {
            if keys.iter().any(|key| key.eq_ignore_ascii_case(found)) {
                continue;
            }
            let found = shortened(found);
            let is_near =
                |key: &&&str| strsim::osa_distance(&key.to_lowercase(), &found.to_lowercase()) <= 2;
            let unknown = format!("{} is not a known key", object.path_of(&found));
            match vital.iter().chain(keys).find(is_near) {
                Some(key) => {
                    ensure!(
                        !vital.contains(key),
                        "{unknown}; did you mean {}?",
                        object.meant(key, keys)
                    );
                    warnings.push(format!("{unknown}, and is ignored; did you mean {key}?"));
                }
                None => warnings.push(format!("{unknown}, and is ignored")),
            }
        }
        Ok(object)
    }
}

impl<'a> Object<'a> {
    pub fn get(&self, key: &str) -> Option<Field<'a>> {
        let (_, value) = self
            .members
            .iter()
            .rfind(|(found, _)| found.eq_ignore_ascii_case(key))?;
        (!value.is_null()).then(|| Field {
            path: self.path_of(key),
            value,
        })
    }

    pub fn require(&self, key: &str) -> anyhow::Result<Field<'a>> {
        self.get(key)
            .ok_or_else(|| anyhow!("{} is missing", self.path_of(key)))
    }

    fn path_of(&self, key: &str) -> String {
        if self.path.is_empty() {
            key.to_owned()
        } else {
            format!("{}.{key}", self.path)
        }
    }

    fn meant(&self, key: &str, keys: &[&str]) -> String {
        if keys.contains(&key) {
            key.to_owned()
        } else {
            format!("{key}, directly in an entry of configList")
        }
    }
}

fn shortened(text: &str) -> String {
    const LONGEST: usize = 70;
    match text.char_indices().nth(LONGEST) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.to_owned(),
    }
}
