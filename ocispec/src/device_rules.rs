//! `linux.resources.devices`: what keeps a container from the host's nodes, wherever it finds or makes them.

use oci_spec::runtime::{LinuxDeviceCgroup as Rule, LinuxDeviceType};
use serde_json::{Value, json};

use crate::host::{HostNode, INFINIBAND_MAJOR, KERNEL_MINORS, Number};

/// Whether the device could be opened. The last rule that matches decides, and with none it is denied.
pub fn allow(rules: &[Rule], number: Number) -> bool {
    ['r', 'w'].into_iter().any(|access| {
        let is_about_it = |rule: &&Rule| {
            let listed = rule.access().as_deref();
            matches(rule, number) && listed.is_none_or(|listed| listed.contains(access))
        };
        rules.iter().rfind(is_about_it).is_some_and(Rule::allow)
    })
}

/// Whether one of the host's nodes could be opened, now or once it is hot-plugged.
pub fn reach_the_host(rules: &[Rule], nodes: &[HostNode]) -> bool {
    let future = (0..KERNEL_MINORS).map(|minor| (INFINIBAND_MAJOR, minor));
    let mut numbers = nodes.iter().map(|node| node.number).chain(future);
    numbers.any(|number| allow(rules, number))
}

/// Whether a rule is about RDMA nodes alone, so that it can go without harm to other devices.
pub fn is_for_rdma(rule: &Rule, nodes: &[HostNode]) -> bool {
    let is_for = |node: &HostNode| {
        // rdma_cm shares its major with all other misc devices.
        let has_own_major = node.name != "rdma_cm";
        rule.major() == Some(node.number.0)
            && (has_own_major || rule.minor() == Some(node.number.1))
    };
    rule.typ() == Some(LinuxDeviceType::C)
        && (rule.major() == Some(INFINIBAND_MAJOR) || nodes.iter().any(is_for))
}

pub fn is_for_all(rule: &Rule) -> bool {
    rule.typ().unwrap_or_default() == LinuxDeviceType::A
}

pub fn rule(allow: bool, (major, minor): Number) -> Value {
    let access = if allow { "rw" } else { "rwm" };
    json!({"allow": allow, "type": "c", "major": major, "minor": minor, "access": access})
}

fn matches(rule: &Rule, (major, minor): Number) -> bool {
    let fits =
        |wanted: Option<i64>, actual| wanted.is_none_or(|wanted| wanted < 0 || wanted == actual);
    let is_character = rule.typ() == Some(LinuxDeviceType::C);
    is_for_all(rule) || (is_character && fits(rule.major(), major) && fits(rule.minor(), minor))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_matching_rule_decides() {
        let deny_all = json!({"allow": false, "access": "rwm"});
        let allow_all = json!({"allow": true, "access": "rwm"});
        let any_character =
            |access| json!({"allow": true, "type": "c", "major": -1, "access": access});
        for (rules, is_reached) in [
            (json!([]), false),
            (json!([allow_all, deny_all]), false),
            (json!([deny_all, any_character("m")]), false),
            (
                json!([deny_all, {"allow": true, "type": "b", "access": "rw"}]),
                false,
            ),
            (json!([deny_all, rule(true, (231, 70_000))]), false),
            (json!([deny_all, allow_all]), true),
            (json!([deny_all, any_character("w")]), true),
            (json!([deny_all, rule(true, (231, 200))]), true),
            (json!([allow_all, rule(false, (231, 192))]), true),
        ] {
            let parsed: Vec<Rule> = serde_json::from_value(rules.clone()).unwrap();
            assert_eq!(reach_the_host(&parsed, &[]), is_reached, "{rules}");
        }
    }
}
