//! The system calls that a container must not make: `pidfd_getfd`, with which it could take the host's file from
//! its delegate; `remap_file_pages`, which maps that file unchecked; and those that open RDMA netlink.
//!
//! An OCI spec's `linux.seccomp` and an engine's profile have the same shape in what matters here.

mod netlink;

use anyhow::{Context, ensure};
use serde_json::{Value, json};

const CALL: &str = "pidfd_getfd";

/// A filter kills a program of any architecture that it does not list.
const ARCHITECTURES: &[&str] = if cfg!(target_arch = "x86_64") {
    &["SCMP_ARCH_X86_64", "SCMP_ARCH_X86", "SCMP_ARCH_X32"]
} else {
    &["SCMP_ARCH_AARCH64", "SCMP_ARCH_ARM"]
};

/// Whether the profile denies `pidfd_getfd`.
pub fn denies_the_call(profile: &Value) -> bool {
    let rules = profile["syscalls"].as_array().into_iter().flatten();
    let rules: Vec<_> = rules.filter(|rule| names(rule, CALL)).collect();
    let is_unconditional = |rule: &&Value| rule["args"].as_array().is_none_or(Vec::is_empty);
    rules.iter().all(|rule| is_denial(&rule["action"]))
        && (is_denial(&profile["defaultAction"]) || rules.iter().any(is_unconditional))
}

/// Makes a profile deny those calls and changes nothing else. `null` becomes one that denies only them.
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
    // io_uring makes sockets past the filter.
    let denied = [CALL, "remap_file_pages"]
        .into_iter()
        .chain(hides_netlink.then_some("io_uring_setup"));
    for call in denied {
        take_rules(rules, call);
        // libseccomp refuses a rule that repeats the default.
        if !denies_by_default {
            rules.push(denial(call, libc::EPERM));
        }
    }
    if hides_netlink {
        netlink::deny(rules, denies_by_default, has_i386);
    }
    Ok(())
}

fn denial(call: &str, errno: i32) -> Value {
    json!({"names": [call], "action": "SCMP_ACT_ERRNO", "errnoRet": errno})
}

/// Takes a call out of all rules, and returns a copy of each that names it alone.
fn take_rules(rules: &mut Vec<Value>, call: &str) -> Vec<Value> {
    let mut taken = Vec::new();
    rules.retain_mut(|rule| {
        if !names(rule, call) {
            return true;
        }
        let mut own = rule.clone();
        own.as_object_mut().map(|own| own.remove("name"));
        own["names"] = json!([call]);
        taken.push(own);
        rule["names"].as_array_mut().is_some_and(|names| {
            names.retain(|name| name != call);
            !names.is_empty()
        })
    });
    taken
}

fn names(rule: &Value, call: &str) -> bool {
    let mut names = rule["names"].as_array().into_iter().flatten();
    // Engines' older profiles have one `name` to a rule.
    rule["name"] == call || names.any(|name| name == call)
}

/// A tracer or a listener may let a call go on.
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
    fn every_way_to_permit_the_call_is_found_and_closed() {
        let on_it =
            |action| json!({"names": ["read", CALL], "action": format!("SCMP_ACT_{action}")});
        let sometimes =
            json!({"names": [CALL], "action": "SCMP_ACT_ERRNO", "args": [{"index": 0}]});
        for mut open in [
            Value::Null,
            json!({"defaultAction": "SCMP_ACT_LOG", "syscalls": null}),
            profile("ERRNO", on_it("ALLOW")),
            profile("ERRNO", on_it("NOTIFY")),
            profile("KILL", on_it("TRACE")),
            profile("ERRNO", json!({"name": CALL, "action": "SCMP_ACT_ALLOW"})),
            profile("ALLOW", sometimes),
        ] {
            assert!(!denies_the_call(&open), "{open}");
            let had_read = open.to_string().contains("\"read\"");
            confine(&mut open, true).unwrap();
            assert!(denies_the_call(&open), "{open}");
            assert_eq!(open.to_string().contains("\"read\""), had_read);
        }
    }

    #[test]
    fn what_is_no_profile_is_an_error() {
        for mut wrong in [
            json!([]),
            json!("x"),
            json!({"defaultAction": "x", "syscalls": 1}),
        ] {
            assert!(confine(&mut wrong, true).is_err());
        }
    }
}
