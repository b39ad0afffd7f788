//! Checks and edits a container's seccomp profile, so that it denies the system calls that get past the proxy.
//!
//! | Call | What it would let a container do |
//! |---|---|
//! | `pidfd_getfd` | Take the real device's descriptor from a delegate, the proxy's helper task inside the container |
//! | `remap_file_pages` | Map any offset of that file, unchecked |
//! | `socket` for RDMA netlink | List every device of the host, and other containers' RDMA objects |
//!
//! A profile is an OCI spec's `linux.seccomp`, or a container engine's profile file. Both have the same shape in
//! what matters here.

mod netlink;

use anyhow::{Context, ensure};
use serde_json::{Value, json};

const PIDFD_GETFD: &str = "pidfd_getfd";

/// The architectures of a profile that is made from nothing: all whose programs this host can run, since a filter
/// kills a program of any architecture that it does not list.
const ARCHITECTURES: &[&str] = if cfg!(target_arch = "x86_64") {
    &["SCMP_ARCH_X86_64", "SCMP_ARCH_X86", "SCMP_ARCH_X32"]
} else {
    &["SCMP_ARCH_AARCH64", "SCMP_ARCH_ARM"]
};

/// Whether `profile` denies `pidfd_getfd`, whatever its arguments.
pub fn denies_pidfd_getfd(profile: &Value) -> bool {
    let rules = profile["syscalls"].as_array().into_iter().flatten();
    let rules: Vec<_> = rules.filter(|rule| names_call(rule, PIDFD_GETFD)).collect();
    let is_unconditional = |rule: &&Value| rule["args"].as_array().is_none_or(Vec::is_empty);
    rules.iter().all(|rule| is_denial(&rule["action"]))
        && (is_denial(&profile["defaultAction"]) || rules.iter().any(is_unconditional))
}

/// Edits `profile` to deny `pidfd_getfd` and `remap_file_pages`, and if `hides_netlink`, every way to open RDMA
/// netlink. It changes nothing else. A `null` profile becomes one that denies only those.
pub fn confine(profile: &mut Value, hides_netlink: bool) -> anyhow::Result<()> {
    if profile.is_null() {
        *profile = json!({"defaultAction": "SCMP_ACT_ALLOW", "architectures": ARCHITECTURES});
    }
    ensure!(
        profile["defaultAction"].is_string(),
        "the seccomp profile is malformed: it has no defaultAction"
    );
    let denies_by_default = is_denial(&profile["defaultAction"]);
    let has_i386 = ["architectures", "archMap"]
        .iter()
        .any(|key| profile[key].to_string().contains("\"SCMP_ARCH_X86\""));
    if profile["syscalls"].is_null() {
        profile["syscalls"] = json!([]);
    }
    let rules = profile["syscalls"].as_array_mut();
    let rules = rules.context("the seccomp profile is malformed: syscalls is not a list")?;
    // io_uring can make a socket without the `socket` call, where the filter would not see it.
    let denied = [PIDFD_GETFD, "remap_file_pages"]
        .into_iter()
        .chain(hides_netlink.then_some("io_uring_setup"));
    for call in denied {
        take_rules(rules, call);
        // If the default denies, removing the call's rules is enough, and libseccomp would refuse a rule that repeats
        // the default.
        if !denies_by_default {
            rules.push(denial(call, libc::EPERM));
        }
    }
    if hides_netlink {
        netlink::deny(rules, denies_by_default, has_i386);
    }
    Ok(())
}

/// Makes a rule that fails `call` with `errno`.
fn denial(call: &str, errno: i32) -> Value {
    json!({"names": [call], "action": "SCMP_ACT_ERRNO", "errnoRet": errno})
}

/// Removes `call` from every rule, and drops the rules that then name no call. Returns a copy of each rule that named
/// it, narrowed to that call alone.
fn take_rules(rules: &mut Vec<Value>, call: &str) -> Vec<Value> {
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
fn names_call(rule: &Value, call: &str) -> bool {
    let mut names = rule["names"].as_array().into_iter().flatten();
    // Engines' older profiles have a single `name` in each rule.
    rule["name"] == call || names.any(|name| name == call)
}

/// Whether an action always keeps a call from running. `SCMP_ACT_TRACE` and `SCMP_ACT_NOTIFY` do not, since a tracer
/// or a listener may let the call go on.
fn is_denial(action: &Value) -> bool {
    let action = action.as_str().unwrap_or_default();
    action == "SCMP_ACT_ERRNO" || action == "SCMP_ACT_TRAP" || action.starts_with("SCMP_ACT_KILL")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn profile(default: &str, rule: Value) -> Value {
        json!({"defaultAction": format!("SCMP_ACT_{default}"), "syscalls": [rule]})
    }

    #[test]
    fn every_way_to_permit_pidfd_getfd_is_found_and_closed() {
        let rule_with = |action| json!({"names": ["read", PIDFD_GETFD], "action": format!("SCMP_ACT_{action}")});
        let conditional =
            json!({"names": [PIDFD_GETFD], "action": "SCMP_ACT_ERRNO", "args": [{"index": 0}]});
        for mut permissive in [
            Value::Null,
            json!({"defaultAction": "SCMP_ACT_LOG", "syscalls": null}),
            profile("ERRNO", rule_with("ALLOW")),
            profile("ERRNO", rule_with("NOTIFY")),
            profile("KILL", rule_with("TRACE")),
            profile(
                "ERRNO",
                json!({"name": PIDFD_GETFD, "action": "SCMP_ACT_ALLOW"}),
            ),
            profile("ALLOW", conditional),
        ] {
            assert!(!denies_pidfd_getfd(&permissive), "{permissive}");
            let had_read = permissive.to_string().contains("\"read\"");
            confine(&mut permissive, true).unwrap();
            assert!(denies_pidfd_getfd(&permissive), "{permissive}");
            assert_eq!(permissive.to_string().contains("\"read\""), had_read);
        }
    }

    #[test]
    fn a_malformed_profile_is_an_error() {
        for mut wrong in [
            json!([]),
            json!("x"),
            json!({"defaultAction": "x", "syscalls": 1}),
        ] {
            assert!(confine(&mut wrong, true).is_err());
        }
    }
}
