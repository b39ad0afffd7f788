//! Prepares a container for runsc's own RDMA proxy, `--rdmaproxy`, which this crate calls the native one.
//!
//! That proxy forwards verbs and builds the sandbox's `/sys` itself, so none of our worker processes is started. The
//! runtime wrapper only writes a spec that runsc accepts, and explains beforehand why runsc would refuse a host or a
//! device.

use std::path::Path;

use anyhow::{Context, bail, ensure};
use common::NODES;
use common::namespace::{self, NamespaceType};
use ocispec::config::{Config, DEVICE_RULES, DEVICES};
use ocispec::device_rules;
use ocispec::host::{HostRoot, INFINIBAND_MAJOR};
use procfs::FromRead;
use procfs::net::InterfaceDeviceStatus;
use proxycore::policy::{Policy, Resource, UNLIMITED};
use serde_json::json;
use sysfsfs::Device;

use crate::annotations::{DEVICES_ANNOTATION, check_allowed, names_in};
use crate::settings::WrapperSettings;

/// The flag that turns on runsc's own proxy.
pub const FLAG: &str = "--rdmaproxy";
/// The version of the kernel's uverbs ABI that runsc's proxy requires.
const VERBS_ABI: &str = "6";
/// The PCI drivers whose devices runsc's proxy accepts.
const DRIVERS: [&str; 6] = ["mlx5_core", "efa", "ice", "i40e", "idpf", "irdma"];

/// Adds a pod's devices to those of its root container: the ones that the pod's annotation names, and the allowed ones
/// whose network interfaces (netdevs) a CNI plugin has put in the pod's network namespace.
///
/// runsc sets up only the devices of the root container (the pod's pause container), and no engine gives that container
/// any.
pub fn add_pod_devices(
    devices: &mut Vec<Device>,
    config: &Config,
    host: &HostRoot,
    settings: &WrapperSettings,
) -> anyhow::Result<()> {
    let allowed = &settings.allow.devices;
    let network = config.namespace("network")?.and_then(|joined| joined.path);
    let mut names = names_in(config, DEVICES_ANNOTATION);
    check_allowed(&names, allowed, DEVICES_ANNOTATION, "devices")?;
    if let Some(network) = network.filter(|_| !allowed.0.is_empty()) {
        let attached = attached_to(host, &network)?;
        names.extend(attached.into_iter().filter(|name| allowed.matches(name)));
    }
    names.extend(devices.iter().map(|device| device.name().to_owned()));
    if !names.is_empty() {
        *devices = host.sysfs(None)?.select(&names)?;
    }
    Ok(())
}

/// Returns the names of the RDMA devices that have a netdev in the namespace at `network`.
fn attached_to(host: &HostRoot, network: &Path) -> anyhow::Result<Vec<String>> {
    let InterfaceDeviceStatus(netdevs) = namespace::enter(network, NamespaceType::Network, || {
        Ok(InterfaceDeviceStatus::from_file(
            "/proc/thread-self/net/dev",
        )?)
    })?;
    // A namespace's sysfs lists only its own netdevs under a PCI function, so a netdev of the same name in another
    // namespace cannot match.
    let is_attached = |device: &&Device| {
        let index_of = |netdev| device.attribute(format!("device/net/{netdev}/ifindex"));
        netdevs.keys().any(|netdev| index_of(netdev).is_some())
    };
    let devices = host.sysfs(Some(network))?.devices()?;
    let attached = devices.iter().filter(is_attached);
    Ok(attached.map(|device| device.name().to_owned()).collect())
}

/// Adds `devices` to the spec as runsc wants them: at the host's paths, with the host's numbers. Fails if runsc
/// would refuse the host or one of the devices.
pub fn list_devices(
    config: &mut Config,
    host: &HostRoot,
    devices: &[Device],
) -> anyhow::Result<()> {
    check_host(host)?;
    for device in devices {
        let uverbs = check_device(host, device)
            .with_context(|| format!("runsc {FLAG} cannot use {}", device.name()))?;
        config.list_mut(DEVICES)?.push(json!({
            "path": Path::new(NODES).join(&uverbs.name),
            "type": "c",
            "major": uverbs.major,
            "minor": uverbs.minor,
            "fileMode": 0o666,
            "uid": 0,
            "gid": 0,
        }));
        let number = (uverbs.major.into(), uverbs.minor.into());
        config
            .list_mut(DEVICE_RULES)?
            .push(device_rules::rule(true, number));
    }
    Ok(())
}

/// Checks the operator's policy of limits and features against runsc's proxy, which ignores it.
///
/// `because` is the reason why that proxy was chosen, if the user did not ask for it. A policy with limits is then an
/// error, since the user has not agreed to lose them. Otherwise, any policy but the default one gets a warning.
pub fn check_policy(policy: &Policy, because: Option<&str>) -> anyhow::Result<Option<String>> {
    // The limit on delegates is about helper processes of our own proxy, so losing it does not matter.
    let limits = (policy.limits.0.iter())
        .filter(|(resource, limit)| **resource != Resource::Delegates && **limit != UNLIMITED);
    let keys: Vec<_> = limits.map(|(resource, _)| resource.key()).collect();
    if let Some(because) = because.filter(|_| !keys.is_empty()) {
        bail!(
            "{because}, which takes runsc's own proxy, and that would drop the policy's limits on {}; in runtime.toml, set \
             `runsc_proxy = \"runsc\"` to run without them, or `runsc_proxy = \"rdmaproxy\"` to keep them",
            keys.join(", ")
        );
    }
    Ok((*policy != Policy::default())
        .then(|| "runsc's own proxy applies none of the policy's limits and features".to_owned()))
}

/// Fails if the host's kernel lacks something that runsc's proxy needs.
fn check_host(host: &HostRoot) -> anyhow::Result<()> {
    let abi = host
        .text("/sys/class/infiniband_verbs/abi_version")
        .unwrap_or_default();
    ensure!(
        abi == VERBS_ABI,
        "runsc {FLAG} needs verbs ABI {VERBS_ABI}, and this host has {abi:?}; use Linux 5.12 or later"
    );
    // `N` is exclusive mode, in which a device shows in only one network namespace.
    let mode = host.text("/sys/module/ib_core/parameters/netns_mode");
    ensure!(
        mode.as_deref() != Some("N"),
        "runsc {FLAG} needs shared RDMA namespace mode; load ib_core with netns_mode=1"
    );
    Ok(())
}

/// Returns the device's uverbs node, or the reason why runsc's proxy would refuse the device.
fn check_device<'a>(host: &HostRoot, device: &'a Device) -> anyhow::Result<&'a sysfsfs::Uverbs> {
    const OTHERWISE: &str =
        "use rdmaproxy's own proxy, with --platform=systrap and --rdmaproxy=false";
    let uverbs = device
        .uverbs()
        .context("it has no uverbs node; run `modprobe ib_uverbs`")?;
    ensure!(
        i64::from(uverbs.major) == INFINIBAND_MAJOR,
        "its node has the major {}, as all but a host's first 32 do, and runsc takes only {INFINIBAND_MAJOR}; {OTHERWISE}",
        uverbs.major
    );
    let node = Path::new(NODES).join(&uverbs.name);
    ensure!(
        host.path(&node).exists(),
        "the host has no {}; check that udev or devtmpfs made it",
        node.display()
    );
    let directory = device.directory().unwrap_or_default();
    ensure!(
        device.pci().is_some() && directory.to_string_lossy().starts_with("devices/pci"),
        "it is not under /sys/devices/pci*, as no soft device is; {OTHERWISE}"
    );
    let in_sysfs = host.path("/sys").join(&directory);
    let has_gids = |port: &u32| in_sysfs.join(format!("ports/{port}/gids")).is_dir();
    let ports = device.ports();
    ensure!(
        !ports.is_empty() && ports.iter().all(has_gids),
        "it has no port with a GID table; {OTHERWISE}"
    );
    let driver = device.driver().unwrap_or_default();
    ensure!(
        DRIVERS.contains(&driver.as_str()),
        "its driver is {driver:?}, and runsc knows only {}; {OTHERWISE}",
        DRIVERS.join(", ")
    );
    Ok(uverbs)
}
