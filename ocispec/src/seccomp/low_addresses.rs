//! Checks and edits a seccomp profile, so that no call can unmap or replace memory at [low addresses](low_addresses).
//!
//! As with [netlink](super::netlink), a rule that denies is not enough. So each rule that allows one of the calls is
//! replaced by several that together allow its harmless uses.

use anyhow::ensure;
use common::low_addresses::{self, Bits, Call, END, END_BIT, TAG_BIT, TOP};
use serde_json::{Value, json};

use super::rules::{
    ARCHITECTURES, alternatives, conditions, denial, denies, is_denial, masked, rules_for,
    take_rules,
};

/// The only architecture that a profile may have. A profile's rules apply to all of its architectures alike, and the
/// `mmap` of i386 has its arguments in memory, where a filter cannot see them.
const NATIVE: &str = ARCHITECTURES[0];

/// Whether `profile` denies every call that could change a mapping at a low address.
pub fn guards_low_addresses(profile: &Value) -> bool {
    let mut architectures = profile["architectures"].as_array().into_iter().flatten();
    architectures.all(|architecture| architecture == NATIVE)
        && denies(profile, "remap_file_pages")
        && (Call::ALL.into_iter()).all(|call| denies_hazards(profile, call))
}

/// Edits a well-formed `profile` so that it denies each call's hazards, and runs only native programs. Fails if one of
/// its rules tests an argument that ours must test, since a rule can test each argument only once.
pub(super) fn guard(profile: &mut Value) -> anyhow::Result<()> {
    // `archMap` is an engine's form of `architectures`. With neither, a profile has the native one.
    if let Some(keys) = profile.as_object_mut() {
        keys.retain(|key, _| key != "architectures" && key != "archMap");
    }
    let denies_by_default = is_denial(&profile["defaultAction"]);
    for call in Call::ALL {
        if !denies_hazards(profile, call)
            && let Some(rules) = profile["syscalls"].as_array_mut()
        {
            deny_hazards(rules, call, denies_by_default)?;
        }
    }
    Ok(())
}

/// Whether no rule lets a hazard of `call` through, and the default or a rule denies it.
fn denies_hazards(profile: &Value, call: Call) -> bool {
    let (denials, others): (Vec<_>, Vec<_>) = rules_for(profile, call.name())
        .into_iter()
        .partition(|rule| is_denial(&rule["action"]));
    let allowed: Vec<_> = others.into_iter().flat_map(alternatives).collect();
    call.hazards().iter().all(|hazard| {
        let rules_out = |condition: &Value| hazard.iter().any(|test| excludes(condition, *test));
        let is_implied = |condition: &Value| hazard.iter().any(|test| is_same(condition, *test));
        allowed.iter().all(|all| all.iter().any(rules_out))
            && (is_denial(&profile["defaultAction"])
                || (denials.iter()).any(|rule| conditions(rule).iter().all(is_implied)))
    })
}

fn deny_hazards(rules: &mut Vec<Value>, call: Call, denies_by_default: bool) -> anyhow::Result<()> {
    let name = call.name();
    for rule in take_rules(rules, name) {
        if is_denial(&rule["action"]) {
            rules.push(rule);
            continue;
        }
        for own in alternatives(&rule) {
            for ours in harmless_uses(call) {
                let is_shared = |one: &Value| ours.iter().any(|it| it["index"] == one["index"]);
                ensure!(
                    !own.iter().any(is_shared),
                    "window_guard: the seccomp profile has a rule on the address or the flags of {name}, which \
                     cannot be combined with the rules that a kernel without mseal needs; remove its args, or use \
                     Linux 6.10 or later"
                );
                let mut narrowed = rule.clone();
                narrowed["args"] = [own.clone(), ours].concat().into();
                rules.push(narrowed);
            }
        }
    }
    // A rule must not repeat the default, and no default has the errno 0.
    if !denies_by_default || call.errno() == 0 {
        rules.extend(call.hazards().into_iter().map(|hazard| {
            let mut rule = denial(name, call.errno());
            rule["args"] = hazard.into_iter().map(condition).collect();
            rule
        }));
    }
    Ok(())
}

/// The uses of `call` that are no hazard. Each is a list of conditions that its arguments all meet.
fn harmless_uses(call: Call) -> Vec<Vec<Value>> {
    let is_high = |index: usize| json!({"index": index, "value": END, "op": "SCMP_CMP_GE"});
    let lacks = |flag: Bits| condition(Bits::clear(flag.index, flag.mask));
    // An address that may have a tag is high if any of the bits between is set, which takes a rule for each.
    let address_bits = (END_BIT..TAG_BIT).map(|bit| Bits::set(0, 1 << bit));
    match call {
        Call::Mmap => vec![vec![is_high(0)], vec![lacks(low_addresses::MAP_FIXED)]],
        Call::Munmap => address_bits.map(|bit| vec![condition(bit)]).collect(),
        Call::Mremap => address_bits
            .flat_map(|bit| {
                let mask = bit.mask | TOP;
                let [address, length] = [Bits { mask, ..bit }, Bits::clear(2, TOP)].map(condition);
                [lacks(low_addresses::MREMAP_FIXED), is_high(4)]
                    .map(|target| vec![address.clone(), length.clone(), target])
            })
            .collect(),
        Call::Shmat => vec![vec![is_high(1)], vec![lacks(low_addresses::SHM_REMAP)]],
        Call::Brk => vec![vec![is_high(0)], vec![condition(Bits::clear(0, u64::MAX))]],
    }
}

fn condition(test: Bits) -> Value {
    masked(test.index as u64, test.mask, test.value)
}

/// Reads a condition that is a masked comparison. Engines leave out a `valueTwo` of 0.
fn as_bits(condition: &Value) -> Option<Bits> {
    let mask = condition["value"].as_u64()?;
    let value = match &condition["valueTwo"] {
        Value::Null => 0,
        value => value.as_u64()? & mask,
    };
    let index = condition["index"].as_u64()?.try_into().ok()?;
    (condition["op"] == "SCMP_CMP_MASKED_EQ").then_some(Bits { index, mask, value })
}

fn is_same(condition: &Value, test: Bits) -> bool {
    as_bits(condition) == Some(test)
}

/// Whether no argument can both meet `condition` and pass `test`. Only the operators that [`guard`] writes are known.
fn excludes(condition: &Value, test: Bits) -> bool {
    let highest = test.value | !test.mask;
    let is_above = condition["op"] == "SCMP_CMP_GE" && condition["value"].as_u64() > Some(highest);
    let differs = |own: Bits| (own.value ^ test.value) & own.mask & test.mask != 0;
    condition["index"] == test.index && (is_above || as_bits(condition).is_some_and(differs))
}

#[cfg(test)]
mod tests {
    use super::super::rules::{holds, names_call};
    use super::super::{Denials, confine};
    use super::*;

    const LOW: Denials = Denials {
        netlink: false,
        low_addresses: true,
    };

    fn allow_list(default: &str, args: Value) -> Value {
        let rule =
            json!({"names": Call::ALL.map(Call::name), "action": "SCMP_ACT_ALLOW", "args": args});
        json!({"defaultAction": default, "architectures": ARCHITECTURES, "syscalls": [rule]})
    }

    fn guarded(mut profile: Value) -> Value {
        assert!(!guards_low_addresses(&profile));
        confine(&mut profile, LOW).unwrap();
        assert!(guards_low_addresses(&profile), "{profile}");
        profile
    }

    #[test]
    fn every_use_of_a_call_is_either_a_hazard_or_harmless() {
        let edges = [0, 1, END - 1, END, 1 << 55, 1 << 56, TOP, TOP | END, !0];
        for call in Call::ALL {
            let (hazards, harmless) = (call.hazards(), harmless_uses(call));
            for number in 0..edges.len().pow(4) {
                let pick = |digit| edges[number / edges.len().pow(digit) % edges.len()];
                let arguments = [pick(0), pick(1), pick(2), pick(3), pick(1)];
                let passes = |test: &Bits| arguments[test.index] & test.mask == test.value;
                let meets = |condition: &Value| {
                    (0..5).any(|at| condition["index"] == at && holds(condition, arguments[at]))
                };
                assert_ne!(
                    hazards.iter().any(|tests| tests.iter().all(passes)),
                    harmless.iter().any(|all| all.iter().all(meets)),
                    "{call:?} {arguments:x?}"
                );
            }
        }
    }

    #[test]
    fn any_profile_gets_the_rules_once() {
        for profile in [
            Value::Null,
            allow_list("SCMP_ACT_ERRNO", Value::Null),
            allow_list("SCMP_ACT_LOG", json!([])),
            allow_list("SCMP_ACT_KILL", json!([masked(5, 1, 0)])),
        ] {
            let once = guarded(profile);
            let mut twice = once.clone();
            confine(&mut twice, LOW).unwrap();
            let count = |profile: &Value| profile["syscalls"].as_array().map(Vec::len);
            assert_eq!(count(&twice), count(&once));
        }
    }

    #[test]
    fn a_profile_that_lacks_any_part_of_the_rules_is_found() {
        let denying = guarded(Value::Null);
        for (index, rule) in denying["syscalls"].as_array().unwrap().iter().enumerate() {
            let mut profile = denying.clone();
            profile["syscalls"].as_array_mut().unwrap().remove(index);
            let is_unrelated = names_call(rule, "pidfd_getfd");
            assert_eq!(guards_low_addresses(&profile), is_unrelated, "{rule}");
        }
        let allowing = guarded(allow_list("SCMP_ACT_ERRNO", Value::Null));
        for (index, rule) in allowing["syscalls"].as_array().unwrap().iter().enumerate() {
            for position in (0..conditions(rule).len()).filter(|_| !is_denial(&rule["action"])) {
                let mut profile = allowing.clone();
                let args = profile["syscalls"][index]["args"].as_array_mut();
                args.unwrap().remove(position);
                assert!(!guards_low_addresses(&profile), "{rule}");
            }
        }
        let mut profile = allowing;
        profile["architectures"] = json!(ARCHITECTURES);
        assert!(!guards_low_addresses(&profile));
    }

    #[test]
    fn a_rule_on_one_of_our_arguments_is_an_error() {
        let mut profile = allow_list("SCMP_ACT_ERRNO", json!([masked(0, 1, 0)]));
        let error = confine(&mut profile, LOW).unwrap_err().to_string();
        assert!(error.contains("mmap") && error.contains("remove its args"));
    }
}
