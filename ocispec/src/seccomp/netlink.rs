//! Takes `socket(AF_NETLINK, _, NETLINK_RDMA)` out of what a seccomp profile allows, and leaves every other socket.
//!
//! Adding a rule that denies it is not enough: libseccomp lets a rule that allows win over a narrower one that
//! denies. It also takes only one condition for each argument of a rule. So each rule that allows `socket` is
//! replaced by several, each for a block of values that it is to keep. A block is a range that one masked comparison
//! matches: its size is a power of two, and its start a multiple of that.

use std::iter::once;

use serde_json::{Value, json};

use super::rules::{alternatives, denial, holds, is_denial, masked, take_rules};

/// The position of the address family among the arguments of `socket`.
const FAMILY_ARG: u64 = 0;
/// The position of the protocol among the arguments of `socket`.
const PROTOCOL_ARG: u64 = 2;
const NETLINK: u64 = libc::AF_NETLINK as u64;
const RDMA: u64 = libc::NETLINK_RDMA as u64;
/// A power of two above every address family that the kernel knows.
const FAMILIES: u64 = 64;
/// A power of two above every netlink protocol that the kernel knows.
const PROTOCOLS: u64 = 32;

/// Edits a profile's `rules` so that RDMA netlink cannot be opened. `denies_by_default` tells whether the profile
/// denies a call that matches no rule, and `has_i386` whether it lets 32-bit x86 programs run.
pub fn deny(rules: &mut Vec<Value>, denies_by_default: bool, has_i386: bool) {
    for rule in take_rules(rules, "socket") {
        let narrowed = match is_denial(&rule["action"]) {
            true => vec![rule],
            false => alternatives(&rule)
                .iter()
                .flat_map(|conditions| narrow(&rule, conditions))
                .collect(),
        };
        narrowed.into_iter().for_each(|rule| add_once(rules, rule));
    }
    if !denies_by_default {
        let mut rule = denial("socket", libc::EPROTONOSUPPORT);
        rule["args"] = json!([block(FAMILY_ARG, NETLINK, 1), block(PROTOCOL_ARG, RDMA, 1)]);
        add_once(rules, rule);
    }
    // i386 programs make sockets with `socketcall`, whose arguments are in memory where a filter cannot see them, so
    // it is denied whole. The errno differs from any profile's default, since a runtime drops a rule that repeats that.
    // The rule goes first: libseccomp derives `socketcall` rules from those for `socket`, and refuses ones that conflict
    // unless an earlier rule covers the whole call.
    if has_i386 {
        take_rules(rules, "socketcall");
        rules.insert(0, denial("socketcall", libc::EAFNOSUPPORT));
    }
}

/// Adds a rule unless it is there already, so that editing a profile twice changes nothing.
fn add_once(rules: &mut Vec<Value>, rule: Value) {
    if !rules.contains(&rule) {
        rules.push(rule);
    }
}

/// Returns copies of `rule` that together match what `conditions` match, except for RDMA netlink: some for the other
/// families, and some for netlink's other protocols. Values from [`FAMILIES`] or [`PROTOCOLS`] up, which the kernel
/// refuses anyway, are left out too.
fn narrow(rule: &Value, conditions: &[Value]) -> Vec<Value> {
    let on = |index: u64| conditions.iter().filter(move |each| each["index"] == index);
    let allows = |index, value| on(index).all(|condition| holds(condition, value));
    let is_other = |each: &&Value| each["index"] != FAMILY_ARG && each["index"] != PROTOCOL_ARG;
    let others = conditions.iter().filter(is_other);
    let with = |own: Vec<Value>| {
        let mut rule = rule.clone();
        rule["args"] = own.into_iter().chain(others.clone().cloned()).collect();
        rule
    };
    let is_kept = |family| family != NETLINK && allows(FAMILY_ARG, family);
    let families = blocks(FAMILY_ARG, 0, FAMILIES, &is_kept).into_iter();
    let families = families.map(|family| once(family).chain(on(PROTOCOL_ARG).cloned()).collect());
    let is_kept = |protocol| {
        protocol != RDMA && allows(FAMILY_ARG, NETLINK) && allows(PROTOCOL_ARG, protocol)
    };
    let protocols = blocks(PROTOCOL_ARG, 0, PROTOCOLS, &is_kept).into_iter();
    families
        .chain(protocols.map(|protocol| vec![block(FAMILY_ARG, NETLINK, 1), protocol]))
        .map(with)
        .collect()
}

/// The fewest conditions on the argument `index` that match just the values for which `is_kept` is true, within the
/// block of `count` values from `first`.
fn blocks(index: u64, first: u64, count: u64, is_kept: &dyn Fn(u64) -> bool) -> Vec<Value> {
    if (first..first + count).all(is_kept) {
        return vec![block(index, first, count)];
    }
    let halves = [first, first + count / 2].into_iter().filter(|_| count > 1);
    halves
        .flat_map(|first| blocks(index, first, count / 2, is_kept))
        .collect()
}

/// The condition that the argument `index` is in the block of `count` values from `first`. It ignores the upper 32
/// bits, as the kernel does for these arguments.
fn block(index: u64, first: u64, count: u64) -> Value {
    masked(index, u64::from(u32::MAX) - (count - 1), first)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether one of `rules` allows `socket` with these arguments.
    fn allows(rules: &[Value], arguments: [u64; 3]) -> bool {
        let is_met = |condition: &Value| {
            let index = usize::try_from(condition["index"].as_u64().unwrap()).unwrap();
            holds(condition, arguments[index])
        };
        let applies = |rule: &Value| {
            alternatives(rule)
                .iter()
                .any(|conditions| conditions.iter().all(is_met))
        };
        rules
            .iter()
            .any(|rule| !is_denial(&rule["action"]) && applies(rule))
    }

    #[test]
    fn a_profile_loses_rdma_netlink_and_no_other_socket() {
        let is = |index, op, value| json!({"index": index, "op": format!("SCMP_CMP_{op}"), "value": value});
        for args in [
            json!(null),
            json!([is(0, "NE", 40)]),
            json!([is(2, "NE", 9)]),
            json!([is(0, "EQ", 16), is(1, "EQ", 3)]),
            json!([is(0, "LT", 3), is(0, "GT", 9)]),
        ] {
            let before = vec![
                json!({"names": ["read", "socket"], "action": "SCMP_ACT_ALLOW", "args": args}),
            ];
            let mut after = before.clone();
            deny(&mut after, true, false);
            assert_eq!(after.remove(0)["names"], json!(["read"]));
            for (family, protocol) in
                (0..FAMILIES).flat_map(|family| (0..PROTOCOLS).map(move |it| (family, it)))
            {
                for arguments in [[family, 2, protocol], [family, 3, protocol]] {
                    let expected =
                        allows(&before, arguments) && (family, protocol) != (NETLINK, RDMA);
                    assert_eq!(allows(&after, arguments), expected, "{args} {arguments:?}");
                }
            }
            assert!(!allows(&after, [1 << 32 | NETLINK, 3, 1 << 32 | RDMA]));
            let mut again = after.clone();
            deny(&mut again, true, false);
            assert_eq!(again, after);
        }
    }
}
