//! Parses the DRA driver's configuration file. `docs/dra.md` describes each key.

use anyhow::{anyhow, ensure};

use crate::json::{self, JsonField};
use crate::selectors::Selectors;

/// The number of claims that can share a device, unless the file sets it.
const DEFAULT_SLOTS: u32 = 32;
/// The most claims that can share a device. The scheduler looks at every slot.
const MAX_SLOTS: u32 = 1_000;

/// A valid configuration.
#[derive(Debug, PartialEq)]
pub struct DriverConfig {
    /// How many claims can share each device.
    pub slots: u32,
    /// Which devices are published. With no selector, all are.
    pub selectors: Selectors,
}

impl Default for DriverConfig {
    fn default() -> DriverConfig {
        DriverConfig {
            slots: DEFAULT_SLOTS,
            selectors: Selectors::default(),
        }
    }
}

impl DriverConfig {
    /// Parses the text of a configuration file. An error names the field at fault.
    pub fn parse(text: &str) -> anyhow::Result<DriverConfig> {
        let value = json::parse(text)?;
        let mut mistakes = Vec::new();
        let top = JsonField::root(&value).object(&["slots", "selectors"], &[], &mut mistakes)?;
        ensure!(
            top.get("configList").is_none(),
            "configList is the device plugin's; this file has only slots and selectors"
        );
        ensure!(
            top.get("policy").is_none(),
            "policy is not a key of this file; put it in a DeviceClass"
        );
        let selectors = Selectors::parse(top.get("selectors"), &[], &mut mistakes)?;
        // Ignoring a misspelt selector would publish more devices than was meant.
        if let Some(mistake) = mistakes.first() {
            return Err(anyhow!("{}", mistake.replace(json::IGNORED, "")));
        }
        let slots = top.get("slots").map(|slots| slots.count(MAX_SLOTS));
        Ok(DriverConfig {
            slots: slots.transpose()?.unwrap_or(DEFAULT_SLOTS),
            selectors,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_key_is_optional() {
        assert_eq!(DriverConfig::parse("{}").unwrap(), DriverConfig::default());
        assert_eq!(DriverConfig::parse(r#"{"Slots": 4}"#).unwrap().slots, 4);
    }

    #[test]
    fn every_mistake_is_an_error() {
        for (text, expected) in [
            (r#"{"slots": 1001}"#, "from 0 to 1000"),
            (
                r#"{"slot": 1}"#,
                "slot is not a known key; did you mean slots?",
            ),
            (
                r#"{"selectors": {"vendor": ["15b3"]}}"#,
                "did you mean vendors?",
            ),
            (r#"{"selectors": {"vendors": ["mlx"]}}"#, "hexadecimal"),
            (r#"{"configList": []}"#, "the device plugin's"),
            (r#"{"policy": {}}"#, "put it in a DeviceClass"),
            ("slots: 4", "not valid JSON"),
        ] {
            let error = format!("{:#}", DriverConfig::parse(text).unwrap_err());
            assert!(error.contains(expected), "{error}");
        }
    }
}
