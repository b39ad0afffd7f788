//! Reads and makes the parts of a seccomp profile, above all its rules: the entries of `syscalls`.

use serde_json::{Value, json};

/// The architectures of a profile that is made from nothing: all whose programs this host can run, since a filter
/// kills a program of any architecture that it does not list. The native one is first.
pub const ARCHITECTURES: &[&str] = if cfg!(target_arch = "x86_64") {
    &["SCMP_ARCH_X86_64", "SCMP_ARCH_X86", "SCMP_ARCH_X32"]
} else {
    &["SCMP_ARCH_AARCH64", "SCMP_ARCH_ARM"]
};

/// Whether `profile` denies `call`, whatever its arguments.
pub fn denies(profile: &Value, call: &str) -> bool {
    let rules = rules_for(profile, call);
    rules.iter().all(|rule| is_denial(&rule["action"]))
        && (is_denial(&profile["defaultAction"])
            || rules.iter().any(|rule| conditions(rule).is_empty()))
}

/// The rules of `profile` that are about `call`.
pub fn rules_for<'a>(profile: &'a Value, call: &str) -> Vec<&'a Value> {
    let rules = profile["syscalls"].as_array().into_iter().flatten();
    rules.filter(|rule| names_call(rule, call)).collect()
}

/// The conditions that a rule puts on a call's arguments.
pub fn conditions(rule: &Value) -> &[Value] {
    rule["args"].as_array().map_or(&[], Vec::as_slice)
}

/// Makes the condition that the bits in `mask` of the argument `index` equal `value`.
pub fn masked(index: u64, mask: u64, value: u64) -> Value {
    json!({"index": index, "value": mask, "valueTwo": value, "op": "SCMP_CMP_MASKED_EQ"})
}

/// Makes a rule that fails `call` with `errno`.
pub fn denial(call: &str, errno: i32) -> Value {
    json!({"names": [call], "action": "SCMP_ACT_ERRNO", "errnoRet": errno})
}

/// Removes `call` from every rule, and drops the rules that then name no call. Returns a copy of each rule that named
/// it, narrowed to that call alone.
pub fn take_rules(rules: &mut Vec<Value>, call: &str) -> Vec<Value> {
    let mut taken = Vec::new();
    rules.retain_mut(|rule| {
        if !names_call(rule, call) {
            return true;
        }
        let mut single = rule.clone();
        single.as_object_mut().map(|single| single.remove("name"));
        single["names"] = json!([call]);
        taken.push(single);
        rule["names"].as_array_mut().is_some_and(|names| {
            names.retain(|name| name != call);
            !names.is_empty()
        })
    });
    taken
}

/// Whether `rule` is about `call`.
pub fn names_call(rule: &Value, call: &str) -> bool {
    let mut names = rule["names"].as_array().into_iter().flatten();
    // Engines' older profiles have a single `name` in each rule.
    rule["name"] == call || names.any(|name| name == call)
}

/// Whether an action always keeps a call from running. `SCMP_ACT_TRACE` and `SCMP_ACT_NOTIFY` do not, since a tracer
/// or a listener may let the call go on.
pub fn is_denial(action: &Value) -> bool {
    let action = action.as_str().unwrap_or_default();
    action == "SCMP_ACT_ERRNO" || action == "SCMP_ACT_TRAP" || action.starts_with("SCMP_ACT_KILL")
}

/// The sets of conditions under which a rule applies; any one set is enough. That is usually one set with all of its
/// conditions, but if an argument has two, runtimes take each condition as a rule of its own.
pub fn alternatives(rule: &Value) -> Vec<Vec<Value>> {
    let all = conditions(rule).to_vec();
    let uses_of = |index: &Value| all.iter().filter(|each| each["index"] == *index).count();
    match all.iter().any(|each| uses_of(&each["index"]) > 1) {
        true => all.into_iter().map(|condition| vec![condition]).collect(),
        false => vec![all],
    }
}

/// Whether a rule's condition is true for this value of its argument. An unknown operator counts as false, so it allows
/// nothing.
pub fn holds(condition: &Value, argument: u64) -> bool {
    let [value, second] = ["value", "valueTwo"].map(|key| condition[key].as_u64().unwrap_or(0));
    match condition["op"].as_str().unwrap_or_default() {
        "SCMP_CMP_EQ" => argument == value,
        "SCMP_CMP_NE" => argument != value,
        "SCMP_CMP_LT" => argument < value,
        "SCMP_CMP_LE" => argument <= value,
        "SCMP_CMP_GT" => argument > value,
        "SCMP_CMP_GE" => argument >= value,
        "SCMP_CMP_MASKED_EQ" => argument & value == second & value,
        _ => false,
    }
}
