//! The doctor's checks of the kernel, its security modules, and this process's privileges.
//!
//! Several concern delegates: the helper tasks that a worker (the process that serves a sandbox) runs under
//! ptrace in a sandboxed program's address space.

use proxycore::policy::{Policy, Resource};
use rustix::process::getrlimit;
use worker::{WindowGuard, conditions};

use super::report::Finding;
use crate::kernel::{exists, is_at_least, read_setting, release};

/// Runs this module's checks. `policy` decides how serious a missing `mseal` or a low memlock limit is.
pub fn findings(policy: &Policy) -> Vec<Finding> {
    let privileges = match conditions::require_privileges() {
        Ok(()) => Finding::ok("privileges", "this process can start workers"),
        Err(error) => Finding::of_error("privileges", &error, "sudo rdmaproxy doctor"),
    };
    let mut findings = vec![
        kernel_version(&release()),
        checkpoint_restore(),
        privileges,
        module("fuse", "/sys/class/misc/fuse", "modprobe fuse"),
        module(
            "cuse",
            "/sys/class/misc/cuse",
            "modprobe cuse; on RHEL and Fedora, first `dnf install kernel-modules-extra-$(uname -r)`",
        ),
        id_mapping(&release()),
        mseal(policy),
        yama(read_setting("/proc/sys/kernel/yama/ptrace_scope").as_deref()),
        selinux(
            read_setting("/sys/fs/selinux/enforce").as_deref(),
            read_setting("/sys/fs/selinux/booleans/rdmaproxy_containers").as_deref(),
        ),
        apparmor(),
        memlock(
            getrlimit(rustix::process::Resource::Memlock).current,
            policy,
        ),
        dma_buf(),
    ];
    findings.extend(udmabuf());
    findings
}

/// Checks that the kernel is new enough to run the proxy at all.
fn kernel_version(release: &str) -> Finding {
    if is_at_least(release, 5, 12) {
        Finding::ok("kernel", format!("Linux {release}"))
    } else {
        Finding::failure(
            "kernel",
            format!("Linux {release} is older than 5.12"),
            "install Linux 5.12 or later",
        )
    }
}

/// Checks for `CONFIG_CHECKPOINT_RESTORE`, which provides the `kcmp` and the suspension of seccomp that
/// delegates need.
fn checkpoint_restore() -> Finding {
    // Neither feature has a file to look for, but these two files depend on the same option.
    if exists("/proc/thread-self/children") && exists("/proc/sys/kernel/ns_last_pid") {
        Finding::ok("kernel", "CONFIG_CHECKPOINT_RESTORE is set")
    } else {
        let found = "CONFIG_CHECKPOINT_RESTORE is not set, so no delegate can be held";
        Finding::failure("kernel", found, "install your distribution's stock kernel")
    }
}

/// Checks that the module `name` is loaded and has its node in `/dev`. It looks for `sysfs_path`, because
/// opening the node would load the module. `modprobe` says how to load it.
fn module(name: &'static str, sysfs_path: &str, modprobe: &str) -> Finding {
    match (exists(sysfs_path), exists(&format!("/dev/{name}"))) {
        (true, true) => Finding::ok(name, format!("/dev/{name} is there")),
        // systemd creates the node in advance, and opening it loads the module.
        (false, true) => Finding::warning(
            name,
            "the module is not loaded; its first use will try to",
            modprobe,
        ),
        (false, false) => Finding::failure(name, "the module is not loaded", modprobe),
        (true, false) => Finding::failure(
            name,
            format!("/dev/{name} is missing"),
            format!("mknod /dev/{name} c $(tr : ' ' < {sysfs_path}/dev)"),
        ),
    }
}

/// Checks what keeps a sandbox from remapping the memory that holds a call after the proxy has checked it: `mseal`, or
/// else seccomp rules.
fn mseal(policy: &Policy) -> Finding {
    match (
        conditions::check_host(policy),
        conditions::window_guard(policy),
    ) {
        (Err(error), _) => Finding::failure(
            "mseal",
            format!("{error:#}"),
            "sysctl vm.mmap_min_addr=65536",
        ),
        (_, WindowGuard::Mseal) => Finding::ok("mseal", "works"),
        (_, WindowGuard::LowAddresses) => Finding::ok(
            "mseal",
            "missing, so seccomp rules take its place: containers with devices run no 32-bit programs, and those of \
             a standing grant need the profile from `rdmaproxy oci seccomp`",
        ),
        (_, WindowGuard::None) => Finding::warning(
            "mseal",
            "missing, and the policy waives window_guard, so a hostile thread could change a call after it was checked",
            "remove the waiver, or install Linux 6.10 or later",
        ),
    }
}

/// Warns if `/dev/udmabuf` gets past the seal on the memory that holds a checked call.
fn udmabuf() -> Option<Finding> {
    conditions::kernel_gaps().unsafe_udmabuf.map(|_| {
        Finding::warning(
            "udmabuf",
            "it is not known to respect sealed memory, so a container that may open it is refused",
            "update the kernel, if containers with RDMA devices need /dev/udmabuf; the check takes root",
        )
    })
}

/// Checks that Yama's `ptrace_scope`, if there is one, lets root trace.
fn yama(scope: Option<&str>) -> Finding {
    match scope {
        None => Finding::ok("yama", "not in use"),
        Some("3") => {
            let fix =
                "echo kernel.yama.ptrace_scope=2 > /etc/sysctl.d/99-rdmaproxy.conf, and reboot";
            Finding::failure(
                "yama",
                "ptrace_scope is 3, which forbids tracing delegates",
                fix,
            )
        }
        Some(scope) => Finding::ok("yama", format!("ptrace_scope is {scope}")),
    }
}

/// Says whether the view (the filtered sysfs) can be id-mapped. Only some containers need that, so it is no warning.
fn id_mapping(release: &str) -> Finding {
    let found = match is_at_least(release, 6, 12) {
        true => "a grant's mounts can be id-mapped, as for a pod with `hostUsers: false`",
        false => {
            "no FUSE mount can be id-mapped before Linux 6.12, so a pod with `hostUsers: false` may need the wrapper"
        }
    };
    Finding::ok("idmap", found)
}

/// Warns if SELinux is enforcing without our policy module. `enforce` is the content of its `enforce` file. `switch` is
/// that of the module's boolean, which has the current value first.
fn selinux(enforce: Option<&str>, switch: Option<&str>) -> Finding {
    let warning = |cause: &str, fix: &str| {
        let found =
            format!("enforcing, and {cause}, so a confined container cannot use its devices");
        Finding::warning("selinux", found, fix)
    };
    match (enforce, switch) {
        (Some("1"), None) => warning(
            "rdmaproxy's module is not installed",
            "semodule -i /usr/share/rdmaproxy/rdmaproxy.cil",
        ),
        (Some("1"), Some(values)) if values.starts_with('0') => warning(
            "rdmaproxy_containers is off",
            "setsebool -P rdmaproxy_containers on",
        ),
        (Some("1"), _) => Finding::ok("selinux", "enforcing, with rdmaproxy's module"),
        (Some(_), _) => Finding::ok("selinux", "permissive"),
        (None, _) => Finding::ok("selinux", "not in use"),
    }
}

/// Warns if an AppArmor profile confines this process, and so would confine its workers.
fn apparmor() -> Finding {
    match read_setting("/proc/self/attr/apparmor/current").as_deref() {
        None => Finding::ok("apparmor", "not in use"),
        Some("unconfined") => Finding::ok("apparmor", "this process is unconfined"),
        Some(profile) => Finding::warning(
            "apparmor",
            format!(
                "this process is under {profile}, which may deny a worker its mounts and its tracing"
            ),
            "aa-exec -p unconfined -- rdmaproxy ...",
        ),
    }
}

/// Warns if `limit`, this process's `RLIMIT_MEMLOCK` in bytes, is low and the policy does not replace it.
/// `None` is unlimited.
fn memlock(limit: Option<u64>, policy: &Policy) -> Finding {
    /// The limit below which NCCL and UCX soon fail to register their buffers.
    const MIN_MEMLOCK: u64 = 1 << 30;
    match (policy.limits.explicit(Resource::PinnedBytes), limit) {
        (Some(_), _) => Finding::ok(
            "memlock",
            "the policy's pinned_bytes takes the place of each process's limit",
        ),
        (None, Some(limit)) if limit < MIN_MEMLOCK => Finding::warning(
            "memlock",
            format!(
                "{} KiB here, and containers often get as little",
                limit >> 10
            ),
            "set `pinned_bytes = \"64GiB\"` under [limits] in /etc/rdmaproxy/policy.toml, or `ulimit -l unlimited`",
        ),
        (None, _) => Finding::ok(
            "memlock",
            "this process may pin enough; a container needs its own limit, or pinned_bytes",
        ),
    }
}

/// Checks that GPU memory can be registered by dma-buf, which is the only way behind the proxy. nvidia-peermem
/// looks memory up by process id, and a delegate's id is not the program's.
fn dma_buf() -> Finding {
    let peermem = exists("/sys/module/nvidia_peermem");
    if worker::gpus::has_proprietary_nvidia_module() {
        let found = "NVIDIA's proprietary module exports no dma-buf, and nvidia-peermem cannot work behind the proxy";
        return Finding::warning(
            "dma-buf",
            found,
            "install NVIDIA's open kernel module, such as the package nvidia-open",
        );
    }
    // dma-buf has no file that is always there, but each of these depends on it.
    let is_built = [
        "/sys/kernel/dmabuf",
        "/sys/class/dma_heap",
        "/sys/class/drm",
        "/sys/class/misc/udmabuf",
    ]
    .into_iter()
    .any(exists);
    match (is_built, peermem) {
        (true, false) => Finding::ok("dma-buf", "the kernel has it"),
        (true, true) => Finding::ok(
            "dma-buf",
            "the kernel has it; sandboxes do not see nvidia-peermem",
        ),
        (false, _) => Finding::warning(
            "dma-buf",
            "no sign of it, and GPU memory can be registered in no other way",
            "load the GPU's driver, if there is a GPU",
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::doctor::Level;

    #[test]
    fn kernel_versions_compare_as_numbers() {
        for (release, level) in [
            ("5.4.0-42", Level::Failure),
            ("5.12", Level::Ok),
            ("6.1.0-rc1", Level::Ok),
            ("10.0", Level::Ok),
        ] {
            assert_eq!(kernel_version(release).level, level, "{release}");
        }
    }

    #[test]
    fn security_modules_are_judged_by_their_mode() {
        assert_eq!(
            [yama(Some("2")).level, yama(Some("3")).level],
            [Level::Ok, Level::Failure]
        );
        assert_eq!(selinux(Some("0"), None).level, Level::Ok);
        assert_eq!(
            [None, Some("0 0"), Some("1 1")].map(|switch| selinux(Some("1"), switch).level),
            [Level::Warning, Level::Warning, Level::Ok]
        );
    }

    #[test]
    fn pinned_bytes_makes_up_for_a_low_memlock() {
        let mut policy = Policy::default();
        assert_eq!(memlock(Some(64 << 10), &policy).level, Level::Warning);
        policy.limits.0.insert(Resource::PinnedBytes, 1 << 30);
        assert_eq!(memlock(Some(64 << 10), &policy).level, Level::Ok);
    }
}
