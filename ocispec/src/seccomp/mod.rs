//! Checks and edits a container's seccomp profile, so that it denies the system calls that get past the proxy.
//!
//! | Call | What it would let a container do |
//! |---|---|
//! | `pidfd_getfd` | Take the real device's descriptor from a delegate, the proxy's helper task inside the container |
//! | `remap_file_pages` | Map any offset of that file, unchecked |
//! | `socket` for RDMA netlink | List every device of the host, and other containers' RDMA objects |
//! | `munmap` and the like at low addresses | On a kernel without `mseal`, change a call after it was checked |
//!
//! A profile is an OCI spec's `linux.seccomp`, or a container engine's profile file. Both have the same shape in
//! what matters here.

mod low_addresses;
mod netlink;
mod rules;

use anyhow::{Context, ensure};
use serde_json::{Value, json};

pub use low_addresses::guards_low_addresses;
use rules::{ARCHITECTURES, denial, denies, is_denial, take_rules};

const PIDFD_GETFD: &str = "pidfd_getfd";

/// What [`confine`] denies besides `pidfd_getfd` and `remap_file_pages`.
#[derive(Clone, Copy)]
pub struct Denials {
    /// Every way to open RDMA netlink.
    pub netlink: bool,
    /// Every way to change a mapping at a low address, and so all programs of another architecture.
    pub low_addresses: bool,
}

/// Whether `profile` denies `pidfd_getfd`, whatever its arguments.
pub fn denies_pidfd_getfd(profile: &Value) -> bool {
    denies(profile, PIDFD_GETFD)
}

/// Edits `profile` to deny `pidfd_getfd`, `remap_file_pages` and `denials`. It changes nothing else. A `null` profile
/// becomes one that denies only those.
pub fn confine(profile: &mut Value, denials: Denials) -> anyhow::Result<()> {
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
        .chain(denials.netlink.then_some("io_uring_setup"));
    for call in denied {
        take_rules(rules, call);
        // If the default denies, removing the call's rules is enough, and libseccomp would refuse a rule that repeats
        // the default.
        if !denies_by_default {
            rules.push(denial(call, libc::EPERM));
        }
    }
    if denials.netlink {
        netlink::deny(rules, denies_by_default, has_i386);
    }
    if denials.low_addresses {
        low_addresses::guard(profile)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const NETLINK: Denials = Denials {
        netlink: true,
        low_addresses: false,
    };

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
            confine(&mut permissive, NETLINK).unwrap();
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
            assert!(confine(&mut wrong, NETLINK).is_err());
        }
    }
}
