//! Reads a policy as users write it. Each error says what is wrong, on which line, and how to fix
//! it.

use std::collections::BTreeSet;

use itertools::Itertools;
use toml::de::{DeTable, DeValue};
use toml::{Table, Value};

use super::size::parse_size;
use super::{Condition, Feature, Isolation, Policy, Resource};

/// The only version of the format.
const VERSION: i64 = 1;
const TOP_KEYS: [&str; 6] = [
    "version",
    "isolation",
    "waive",
    "stable_names",
    "limits",
    "features",
];

/// The most characters of a user's key or value that a message repeats.
const QUOTED_CHARS: usize = 60;
/// How alike, from 0 to 1, a known key must be to an unknown one to be suggested for it.
const MIN_SIMILARITY: f64 = 0.8;

/// What is wrong with a policy, and the fix.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct PolicyError {
    /// The line of the mistake, counted from 1. It is `None` if the policy did not come as TOML.
    pub line: Option<usize>,
    /// The mistake and its fix, in one line.
    pub message: String,
}

/// An error, and the path of keys to the value that caused it.
struct KeyError<'a> {
    path: Vec<&'a str>,
    message: String,
}

impl Policy {
    /// Reads the text of a policy file.
    pub fn from_toml(text: &str) -> Result<Policy, PolicyError> {
        let line_at = |offset| text.bytes().take(offset).filter(|b| *b == b'\n').count() + 1;
        let table: Table = toml::from_str(text).map_err(|error| {
            let line = error.span().map(|span| line_at(span.start));
            let source = line.and_then(|line| text.lines().nth(line - 1));
            PolicyError {
                line,
                message: explain_syntax(error.message(), source.unwrap_or_default()),
            }
        })?;
        interpret(&table).map_err(|fault| PolicyError {
            line: offset_of(text, &fault.path).map(line_at),
            message: fault.message,
        })
    }

    /// Reads a policy that has the keys of the TOML file in another format, such as JSON.
    pub fn from_keys<'de>(keys: impl serde::Deserializer<'de>) -> Result<Policy, PolicyError> {
        let without_line = |message| PolicyError {
            line: None,
            message,
        };
        let table: Table = serde::Deserialize::deserialize(keys).map_err(|error| {
            without_line(format!(
                "{error}; a policy is a table of {}, without nulls",
                TOP_KEYS.join(", ")
            ))
        })?;
        interpret(&table).map_err(|fault| without_line(fault.message))
    }
}

/// Builds a policy from a parsed document, starting from the defaults.
fn interpret(table: &Table) -> Result<Policy, KeyError<'_>> {
    let mut policy = Policy::default();
    // Check the version first: errors about a later version's keys would only mislead.
    for (key, value) in table.iter().sorted_by_key(|(key, _)| *key != "version") {
        let fault = |message| KeyError {
            path: vec![key],
            message,
        };
        match key.as_str() {
            "version" => check_version(value).map_err(fault)?,
            "isolation" => policy.isolation = isolation(value).map_err(fault)?,
            "waive" => policy.waive = conditions(value).map_err(fault)?,
            "stable_names" => policy.stable_names = switch(key, value).map_err(fault)?,
            "limits" | "features" => {
                let section = value.as_table().ok_or_else(|| {
                    fault(format!(
                        "{key} must be a table: write [{key}] above its keys"
                    ))
                })?;
                for (inner, value) in section {
                    set(&mut policy, key, inner, value).map_err(|message| KeyError {
                        path: vec![key, inner],
                        message,
                    })?;
                }
            }
            _ => return Err(fault(unknown_key(key, None))),
        }
    }
    Ok(policy)
}

/// Applies one key of `[limits]` or `[features]`.
fn set(policy: &mut Policy, section: &str, key: &str, value: &Value) -> Result<(), String> {
    match (section, Resource::by_key(key), Feature::by_key(key)) {
        ("limits", Some(resource), _) => {
            policy.limits.0.insert(resource, limit(resource, value)?);
        }
        ("features", _, Some(feature)) => {
            let on = switch(key, value)?;
            policy.features = std::mem::take(&mut policy.features).switched(feature, on);
        }
        _ => return Err(unknown_key(key, Some(section))),
    }
    Ok(())
}

fn switch(key: &str, value: &Value) -> Result<bool, String> {
    let on = value.as_bool();
    on.ok_or_else(|| format!("{key} must be true or false, not {}", describe(value)))
}

fn check_version(value: &Value) -> Result<(), String> {
    if value.as_integer().or_else(|| value.as_str()?.parse().ok()) == Some(VERSION) {
        return Ok(());
    }
    Err(format!(
        "version is {}, and this rdmaproxy reads version {VERSION}; write `version = {VERSION}`, or upgrade",
        describe(value)
    ))
}

fn isolation(value: &Value) -> Result<Isolation, String> {
    let word = value.as_str().map(normalize).unwrap_or_default();
    [Isolation::Strict, Isolation::BestEffort]
        .into_iter()
        .find(|level| normalize(level.key()) == word)
        .ok_or_else(|| {
            format!(
                "isolation must be \"strict\" or \"best-effort\", not {}",
                describe(value)
            )
        })
}

/// Reads the value of `waive`: a list of names, or a single one.
fn conditions(value: &Value) -> Result<BTreeSet<Condition>, String> {
    let names = value
        .as_array()
        .map_or(std::slice::from_ref(value), |all| all);
    let find = |name: &Value| {
        let word = name.as_str().map(normalize).unwrap_or_default();
        let mut known = Condition::ALL.iter().copied();
        known.find(|it| normalize(it.key()) == word).ok_or_else(|| {
            format!(
                "waive has {}, which is no condition; write a list such as [\"pid_namespace\"], of these: {}",
                describe(name),
                Condition::ALL.iter().map(|it| it.key()).join(", ")
            )
        })
    };
    names.iter().map(find).collect()
}

/// Reads the value of a limit, which may be an integer, a whole float or a string.
fn limit(resource: Resource, value: &Value) -> Result<u64, String> {
    /// 2^53, up to which a float holds every whole number.
    const EXACT: f64 = 9_007_199_254_740_992.0;
    let key = resource.key();
    let number = match value {
        Value::Integer(number) => u64::try_from(*number).ok(),
        // Templating tools write large numbers as 2.147483648e+09.
        Value::Float(number) if number.fract() == 0.0 && (0.0..=EXACT).contains(number) => {
            number.abs().to_string().parse().ok()
        }
        Value::String(text) if resource == Resource::PinnedBytes => {
            return parse_size(text).map_err(|fix| format!("{key} is {}: {fix}", describe(value)));
        }
        Value::String(text) => text.trim().parse().ok(),
        _ => None,
    };
    let highest = resource.highest_limit();
    number.filter(|number| *number <= highest).ok_or_else(|| {
        let wanted = match resource {
            Resource::PinnedBytes => "a number of bytes, a size such as \"2GiB\", or \"unlimited\"",
            _ => &format!("a whole number from 0 to {highest}"),
        };
        format!("{key} must be {wanted}, not {}", describe(value))
    })
}

/// Words the error for an unknown key. It suggests the closest known key of any table, or else
/// lists the keys of this one.
fn unknown_key(key: &str, section: Option<&str>) -> String {
    let top = TOP_KEYS.map(|key| (None, key));
    let limits = Resource::ALL.iter().map(|it| (Some("limits"), it.key()));
    let features = Feature::ALL.iter().map(|it| (Some("features"), it.key()));
    let known: Vec<_> = top.into_iter().chain(limits).chain(features).collect();

    let wanted = normalize(&truncate(key));
    // libibverbs calls the counts `max_qp` and so on, so ignore that prefix.
    let wanted = wanted.strip_prefix("max").unwrap_or(&wanted);
    let closest = known
        .iter()
        .map(|(home, key)| (strsim::jaro_winkler(wanted, &normalize(key)), *home, *key))
        .filter(|(similarity, ..)| *similarity > MIN_SIMILARITY)
        .max_by(|a, b| a.0.total_cmp(&b.0));
    let fix = match closest {
        Some((_, home, near)) if home == section => format!("did you mean {near}?"),
        Some((_, Some(home), near)) => format!("did you mean {near}, under [{home}]?"),
        Some((_, None, near)) => format!("did you mean {near}, above the first [table]?"),
        None => {
            let here = known.iter().filter(|(home, _)| *home == section);
            format!("the keys are {}", here.map(|(_, key)| key).join(", "))
        }
    };
    let place = section.map_or(String::new(), |section| format!(" in [{section}]"));
    format!("unknown key {:?}{place}; {fix}", truncate(key))
}

/// Words a TOML syntax error, with a fix if `line` shows one of the usual mistakes.
fn explain_syntax(message: &str, line: &str) -> String {
    let value = line.split_once('=').map(|(_, value)| value);
    let value = value
        .and_then(|value| value.split('#').next())
        .map(str::trim);
    let fix = match value {
        _ if line.contains(['“', '”', '‘', '’']) => "; use straight quotes",
        _ if line.contains('\u{a0}') => "; the line has a no-break space",
        None if line.contains(':') => "; a policy is TOML, so write `key = value`",
        Some(word) if ["true", "false", "yes", "no", "on", "off"].contains(&&*normalize(word)) => {
            "; a switch is true or false, in lower case, and is set once"
        }
        Some(word) if word.contains(char::is_alphabetic) && !word.contains(['"', '\'']) => {
            "; words and sizes go in quotes, as in \"2GiB\""
        }
        _ => "",
    };
    format!("{} in {:?}{fix}", message.trim_end(), truncate(line.trim()))
}

/// The byte offset in `text` of the last key of `path`.
fn offset_of(text: &str, path: &[&str]) -> Option<usize> {
    let document = DeTable::parse(text).ok()?;
    let mut table = Some(document.get_ref());
    let mut offset = None;
    for name in path {
        let (key, value) = table?.iter().find(|(key, _)| key.get_ref() == name)?;
        offset = Some(key.span().start);
        table = DeValue::as_table(value.get_ref());
    }
    offset
}

/// Lower-cases a word and removes its separators, so that different spellings compare equal.
fn normalize(word: &str) -> String {
    word.to_lowercase().replace(['-', '_', ' '], "")
}

fn truncate(text: &str) -> String {
    text.chars().take(QUOTED_CHARS).collect()
}

/// Formats a value for an error message.
fn describe(value: &Value) -> String {
    match value {
        Value::String(text) => format!("{:?}", truncate(text)),
        Value::Integer(number) => number.to_string(),
        Value::Float(number) => format!("{number:?}"),
        Value::Boolean(on) => on.to_string(),
        Value::Datetime(_) => "a date".to_owned(),
        Value::Array(_) => "a list".to_owned(),
        Value::Table(_) => "a table".to_owned(),
    }
}
