//! Evaluates and writes a spec's device cgroup rules, `linux.resources.devices`.
//!
//! These rules are what keeps a container from the host's own RDMA device nodes, wherever it finds them or makes them
//! with `mknod`.

use oci_spec::runtime::{LinuxDeviceCgroup as Rule, LinuxDeviceType};
use serde_json::{Value, json};

use crate::host::{DeviceNumber, HostNode, INFINIBAND_MAJOR, KERNEL_MINOR_LIMIT};

/// Whether `rules` let a character device be opened, to read or to write. Reading and writing are judged separately:
/// for each, the last rule that matches the device and covers that access decides. If there is no such rule, that
/// access is denied.
pub fn allow(rules: &[Rule], number: DeviceNumber) -> bool {
    ['r', 'w'].into_iter().any(|access| {
        let applies = |rule: &&Rule| {
            let listed = rule.access().as_deref();
            matches(rule, number) && listed.is_none_or(|listed| listed.contains(access))
        };
        rules.iter().rfind(applies).is_some_and(Rule::allow)
    })
}

/// Whether `rules` let one of the host's RDMA nodes be opened: one of `nodes`, or one that is hot-plugged later, which
/// may get any of the kernel's InfiniBand minors.
pub(crate) fn allow_host_nodes(rules: &[Rule], nodes: &[HostNode]) -> bool {
    let future = (0..KERNEL_MINOR_LIMIT).map(|minor| (INFINIBAND_MAJOR, minor));
    let mut numbers = nodes.iter().map(|node| node.number).chain(future);
    numbers.any(|number| allow(rules, number))
}

/// Whether a rule matches only RDMA nodes, so that removing it affects no other device.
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

/// Whether a rule is of type `a`, which matches every device. A rule that gives no type counts as type `a`.
pub fn is_for_all(rule: &Rule) -> bool {
    rule.typ().unwrap_or_default() == LinuxDeviceType::A
}

/// Whether the last of the `rules` that match every device allows them.
pub fn allow_all(rules: &[Rule]) -> bool {
    let last = rules.iter().rfind(|rule| is_for_all(rule));
    last.is_some_and(Rule::allow)
}

/// Makes a rule for one character device: it allows reading and writing, or denies those and `mknod`.
pub fn rule(allow: bool, (major, minor): DeviceNumber) -> Value {
    let access = if allow { "rw" } else { "rwm" };
    json!({"allow": allow, "type": "c", "major": major, "minor": minor, "access": access})
}

/// Whether a rule matches a character device. An absent or negative major or minor is a wildcard. Runtimes may differ on
/// whether the numbers in a rule of type `a` count, so this assumes the reading that lets more devices through.
fn matches(rule: &Rule, (major, minor): DeviceNumber) -> bool {
    let fits =
        |wanted: Option<i64>, actual| wanted.is_none_or(|wanted| wanted < 0 || wanted == actual);
    let has_type = is_for_all(rule) || rule.typ() == Some(LinuxDeviceType::C);
    let has_numbers = fits(rule.major(), major) && fits(rule.minor(), minor);
    has_type && (has_numbers || (is_for_all(rule) && rule.allow()))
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
        // 231 is InfiniBand's major. The minor 70,000 is one of the proxy's; 192 and 200 are the host's `uverbs0` and
        // `uverbs8`.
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
            (
                json!([allow_all, {"allow": false, "type": "a", "major": 1}]),
                true,
            ),
            (
                json!([deny_all, {"allow": true, "type": "a", "major": 1}]),
                true,
            ),
            (json!([deny_all, any_character("w")]), true),
            (json!([deny_all, rule(true, (231, 200))]), true),
            (json!([allow_all, rule(false, (231, 192))]), true),
        ] {
            let parsed: Vec<Rule> = serde_json::from_value(rules.clone()).unwrap();
            assert_eq!(allow_host_nodes(&parsed, &[]), is_reached, "{rules}");
        }
    }
}
