//! Works out a claim's policy: its DeviceClass sets one, and the claim's own parameters may lower it.
//!
//! The cluster's administrator writes the class. The tenant writes the claim, and is not trusted.

use anyhow::{Context, bail, ensure};
use grants::policy_file;
use itertools::Itertools;
use proxycore::policy::{Feature, Limits, Policy, Resource, show_size};
use serde_json::Value;

use crate::json::{self, JsonField};

/// Returns the policy of a claim, given the opaque parameters for this driver `of_class` and `of_claim`.
pub fn resolve(of_class: &[Value], of_claim: &[Value]) -> anyhow::Result<Policy> {
    let ceiling = class_policy(of_class).context("in the DeviceClass")?;
    let mut policy = ceiling.clone();
    for parameters in of_claim {
        if let Some(keys) = policy_keys(parameters).context("in the claim")? {
            policy = overlay(policy, keys).context("in the claim")?;
        }
    }
    check_within(&policy, &ceiling).context("a claim may only lower its DeviceClass's policy")?;
    Ok(policy)
}

/// Returns the policy that a class's parameters set, or else the node's policy file.
fn class_policy(parameters: &[Value]) -> anyhow::Result<Policy> {
    let keys: Vec<_> = parameters.iter().map(policy_keys).try_collect()?;
    let policies = keys.into_iter().flatten().map(Policy::from_keys);
    let mut policies: Vec<_> = policies.try_collect()?;
    policies.dedup();
    ensure!(
        policies.len() <= 1,
        "its entries of config have different policies; keep one"
    );
    policies.pop().map_or_else(|| policy_file::load(None), Ok)
}

/// Returns the value of `policy` in opaque parameters. Any unknown key is an error, since it may be a limit.
fn policy_keys(parameters: &Value) -> anyhow::Result<Option<&Value>> {
    let field = JsonField {
        path: "parameters".to_owned(),
        value: parameters,
    };
    let mut mistakes = Vec::new();
    // Other drivers' parameters have `apiVersion` and `kind`, so people write them here too.
    let object = field.object(&["policy", "apiVersion", "kind"], &[], &mut mistakes)?;
    if let Some(mistake) = mistakes.first() {
        let mistake = mistake.replace(json::IGNORED, "");
        bail!("{mistake} (a policy's keys go under parameters.policy)");
    }
    Ok(object.get("policy").map(|policy| policy.value))
}

/// Returns `base`, with the settings that `keys` names. The others keep their values, and do not take their defaults.
fn overlay(mut base: Policy, keys: &Value) -> anyhow::Result<Policy> {
    // With no `..`, a new field does not compile until it is handled here and in `check_within`.
    let Policy {
        isolation,
        waive,
        stable_names,
        limits,
        features,
    } = Policy::from_keys(keys)?;
    if keys.get("isolation").is_some() {
        base.isolation = isolation;
    }
    if keys.get("waive").is_some() {
        base.waive = waive;
    }
    if keys.get("stable_names").is_some() {
        base.stable_names = stable_names;
    }
    base.limits.0.extend(limits.0);
    for feature in Feature::ALL {
        if keys["features"].get(feature.key()).is_some() {
            base.features = base.features.switched(*feature, features.has(*feature));
        }
    }
    Ok(base)
}

/// Fails if `policy` allows anything that `ceiling` does not. `stable_names` gives no right, so it may differ.
fn check_within(policy: &Policy, ceiling: &Policy) -> anyhow::Result<()> {
    ensure!(
        policy.waived().is_subset(&ceiling.waived()),
        "the class does not waive {}; remove waive and isolation from the claim",
        (policy.waived().difference(&ceiling.waived()))
            .map(|condition| condition.key())
            .join(", ")
    );
    if let Some(feature) = policy.features.0.difference(&ceiling.features.0).next() {
        bail!("{} is off in the class; remove it", feature.key());
    }
    let mut limits = policy.limits.0.iter();
    limits.try_for_each(|(resource, asked)| check_limit(*resource, *asked, &ceiling.limits))
}

/// Fails if the limit `asked` is above that of `ceiling`.
fn check_limit(resource: Resource, asked: u64, ceiling: &Limits) -> anyhow::Result<()> {
    let key = resource.key();
    // Only `pinned_bytes` has no default. Any value of it replaces each program's RLIMIT_MEMLOCK, which may be lower.
    let highest = ceiling.in_force(resource).with_context(|| {
        format!(
            "{key} would lift RLIMIT_MEMLOCK, since the class does not set it; set it there first"
        )
    })?;
    let show = |limit| match resource {
        Resource::PinnedBytes => show_size(limit),
        _ => limit.to_string(),
    };
    ensure!(
        asked <= highest,
        "{key} is {}, and the class allows {}; ask for no more than that",
        show(asked),
        show(highest)
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn resolved(class: &Value, claim: &Value) -> Result<Policy, String> {
        resolve(&[json!({"policy": class})], &[json!({"policy": claim})])
            .map_err(|error| format!("{error:#}"))
    }

    #[test]
    fn a_claim_changes_only_the_keys_that_it_names() {
        let class = json!({
            "waive": ["pid_namespace", "capabilities"],
            "stable_names": true,
            "limits": {"qps": 100, "pinned_bytes": "2GiB"},
            "features": {"devx": true, "counters": false},
        });
        assert_eq!(
            resolved(&class, &json!({})),
            Ok(Policy::from_keys(&class).unwrap())
        );
        let claim = json!({
            "waive": ["capabilities"],
            "limits": {"pinned_bytes": "1 gib", "cqs": 5},
            "features": {"rdma_cm": false, "devx": true},
        });
        let expected = json!({
            "waive": ["capabilities"],
            "stable_names": true,
            "limits": {"qps": 100, "pinned_bytes": "1GiB", "cqs": 5},
            "features": {"devx": true, "counters": false, "rdma_cm": false},
        });
        assert_eq!(
            resolved(&class, &claim),
            Ok(Policy::from_keys(&expected).unwrap())
        );
    }

    #[test]
    fn no_limit_and_no_feature_can_be_raised() {
        for key in Resource::ALL.iter().map(|resource| resource.key()) {
            let limit = |value| json!({"limits": {key: value}});
            assert!(resolved(&limit(7), &limit(7)).is_ok());
            assert!(resolved(&limit(7), &limit(8)).unwrap_err().contains(key));
        }
        for key in Feature::ALL.iter().map(|feature| feature.key()) {
            let switch = |on| json!({"features": {key: on}});
            assert!(resolved(&switch(true), &switch(false)).is_ok());
            assert!(
                resolved(&switch(false), &switch(true))
                    .unwrap_err()
                    .contains(key)
            );
        }
    }

    #[test]
    fn what_the_class_leaves_out_is_a_ceiling_too() {
        for (claim, expected) in [
            (
                json!({"limits": {"delegates": 2049}}),
                "the class allows 2048",
            ),
            (
                json!({"limits": {"pinned_bytes": 1}}),
                "would lift RLIMIT_MEMLOCK",
            ),
            (json!({"features": {"devx": true}}), "devx is off"),
            (json!({"waive": "host_nodes"}), "does not waive host_nodes"),
            (
                json!({"isolation": "best-effort"}),
                "does not waive window_guard",
            ),
        ] {
            let error = resolved(&json!({}), &claim).unwrap_err();
            assert!(error.contains(expected), "{error}");
        }
    }

    #[test]
    fn a_claim_can_ask_for_stricter_isolation_and_other_names() {
        let claim = json!({"isolation": "strict", "waive": ["udmabuf"], "stable_names": true});
        let policy = resolved(&json!({"isolation": "best-effort"}), &claim);
        assert_eq!(policy, Ok(Policy::from_keys(&claim).unwrap()));
    }

    #[test]
    fn malformed_parameters_are_errors() {
        let class = [json!({"apiVersion": "any", "kind": "any", "policy": {}})];
        for (claim, expected) in [
            (json!({"limits": {"qps": 1}}), "go under parameters.policy"),
            (json!({"polcy": {}}), "did you mean policy?"),
            (json!([]), "must be an object"),
            (json!({"policy": "qps"}), "a policy is a table"),
            (json!({"policy": {"features": 1}}), "must be a table"),
            (json!({"policy": {"limits": {"qps": -1}}}), "a whole number"),
        ] {
            let error = format!("{:#}", resolve(&class, &[claim]).unwrap_err());
            assert!(
                error.starts_with("in the claim: ") && error.contains(expected),
                "{error}"
            );
        }
        let other = json!({"policy": {"limits": {"qps": 1}}});
        assert!(resolve(&[other.clone(), other.clone()], &[]).is_ok());
        assert!(resolve(&[other, class[0].clone()], &[]).is_err());
    }
}
