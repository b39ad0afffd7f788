//! The real [`GrantBackend`], which makes each container's grant a standing grant.
//!
//! A grant is a set of RDMA devices and a policy, served by one worker process. A standing grant lasts until it is
//! removed, so it survives a restart of the plugin. The plugin recognizes its own by their owner field.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use common::files;
use grants::{Grant, GrantRequest};
use proxycore::policy::Policy;
use worker::status::Workload;
use worker::status::origin::{self, Configured, Origin, PolicySource};
use worker::{SeccompSource, conditions};

use crate::allocation::ContainerName;
use crate::api::{CdiDevice, ContainerAllocateResponse, DeviceSpec, Mount};
use crate::backend::{Entitlement, GrantBackend, GrantInfo};

/// The first word of the owner field of the plugin's grants. The container's name follows, if it is known.
const OWNER: &str = "kubelet";
/// The vendor and class in the Container Device Interface (CDI) of the device that stands for an allocation: what the
/// kubelet gave one container of one resource.
const CDI_KIND: &str = "rdmaproxy.io/allocation";
/// Where the runtime creates copies of the grant's device nodes in a container, in a directory named after the
/// allocation.
///
/// Programs use the mount at `/dev/infiniband` instead. The copies are asked for only because the runtime then allows
/// their numbers in the device cgroup. In a user namespace it cannot create a node, and binds the host's file of the
/// same path. So the host has a link there to each of the grant's nodes.
const NODE_COPIES: &str = "/dev/rdmaproxy-nodes";
/// The start of the words by which `rdmaproxy status` names the source of a grant's policy. The resource's name follows.
const POLICY_SOURCE: &str = "the resource ";

/// Starts and ends standing grants on this machine.
pub struct StandingGrants {
    /// Whether each allocation also gets a CDI device. `--no-cdi` turns that off.
    cdi: bool,
    /// The resources' policies as the grants were last told them, if they have been.
    reported: Option<BTreeMap<String, Configured>>,
}

impl StandingGrants {
    /// Makes the backend. With `cdi`, each allocation also gets a CDI device.
    pub fn new(cdi: bool) -> StandingGrants {
        StandingGrants {
            cdi,
            reported: None,
        }
    }
}

/// Fails if no grant with this policy could start on this node, whatever its devices.
pub fn check_node(policy: &Policy) -> anyhow::Result<()> {
    for module in ["fuse", "cuse"] {
        // The device file is enough: systemd creates it in advance, and opening it loads the module.
        ensure!(
            Path::new("/dev").join(module).exists(),
            "/dev/{module} is missing; run `modprobe {module}`"
        );
    }
    conditions::check_host(policy).map(drop)
}

impl GrantBackend for StandingGrants {
    fn check_node(&self, policy: &Policy) -> anyhow::Result<()> {
        check_node(policy)
    }

    fn list(&self) -> anyhow::Result<Vec<GrantInfo>> {
        let is_ours = |grant: &Grant| {
            let owner = grant.owner.as_deref().unwrap_or_default();
            owner.split(' ').next() == Some(OWNER)
        };
        let ours = grants::list()?.into_iter().filter(is_ours);
        Ok(ours.map(grant_info).collect())
    }

    fn start(
        &mut self,
        name: String,
        container: Option<&ContainerName>,
        entitlement: Entitlement,
    ) -> anyhow::Result<GrantInfo> {
        let request = GrantRequest {
            devices: entitlement.devices.into_iter().collect(),
            policy: entitlement.policy,
            policy_source: Some(PolicySource::Driver(format!(
                "{POLICY_SOURCE}{}",
                entitlement.resource
            ))),
            workload: container.map_or_else(Workload::default, |container| Workload {
                namespace: Some(container.namespace.clone()),
                pod: Some(container.pod.clone()),
                container: Some(container.name.clone()),
                claim: None,
            }),
            // A runtime without CDI does not run the hook that checks a container's spec, so the worker checks the
            // container when it first opens a device.
            filter: SeccompSource::CheckedAtOpen,
            owner: Some(
                container.map_or(OWNER.to_owned(), |container| format!("{OWNER} {container}")),
            ),
            cdi: self.cdi,
            // The grant's own CDI spec goes where no runtime looks. `publish` writes one under the allocation's name.
            cdi_directory: Some(grants::served(&name).directory),
            name,
            ..GrantRequest::default()
        };
        // The plugin has threads, so it cannot fork the worker itself.
        grants::create_in_child(&request).map(grant_info)
    }

    fn report_policies(&mut self, policies: BTreeMap<String, Configured>) {
        if self.reported.as_ref() == Some(&policies) {
            return;
        }
        for grant in grants::list().unwrap_or_default() {
            if let Err(error) = report_policy(&grant.manifest.instance, &policies) {
                tracing::warn!("{error:#}");
            }
        }
        self.reported = Some(policies);
    }

    fn end(&mut self, name: &str) -> anyhow::Result<()> {
        grants::remove(name)
    }

    /// Returns both plain mounts and a CDI device. A runtime without CDI silently ignores the CDI device, and in one
    /// with CDI its mounts replace the plain ones.
    fn publish(
        &mut self,
        grant: &str,
        allocation: &str,
        link: &Path,
    ) -> anyhow::Result<ContainerAllocateResponse> {
        let grant = grants::find(grant)?;
        let through_link = |path: &Path| {
            let inside = path.strip_prefix(&grant.served.directory);
            let path = inside.map_or(path.to_owned(), |inside| link.join(inside));
            path.display().to_string()
        };
        let edits = grant.edits();
        let mounts = edits.mounts.iter().map(|bind| Mount {
            container_path: bind.container_path.display().to_string(),
            host_path: through_link(&bind.host_path),
            read_only: bind.read_only,
        });
        // A directory stands for all the nodes in it, whatever their names and numbers are at the next start.
        let nodes = DeviceSpec {
            container_path: link_nodes(&grant, allocation)?.display().to_string(),
            host_path: through_link(&grant.served.nodes()),
            permissions: "rw".to_owned(),
        };
        let cdi_device = self.cdi.then(|| publish_cdi_device(&grant, allocation));
        Ok(ContainerAllocateResponse {
            mounts: mounts.collect(),
            devices: vec![nodes],
            envs: edits.env.into_iter().collect(),
            cdi_devices: cdi_device.transpose()?.into_iter().collect(),
        })
    }

    fn withdraw(&mut self, allocation: &str) {
        let _ = std::fs::remove_dir_all(Path::new(NODE_COPIES).join(allocation));
        if let Err(error) = files::remove(&cdi_path(allocation)) {
            tracing::warn!("{error:#}");
        }
    }
}

/// Tells the worker `instance` what policy its resource has now, if its policy came from a resource.
fn report_policy(instance: &str, policies: &BTreeMap<String, Configured>) -> anyhow::Result<()> {
    let source = Origin::read(instance)?.and_then(|origin| origin.policy_source);
    if let Some(PolicySource::Driver(source)) = source
        && let Some(resource) = source.strip_prefix(POLICY_SOURCE)
    {
        let configured = policies.get(resource).cloned();
        origin::set_configured(instance, configured.unwrap_or(Configured::Gone))?;
    }
    Ok(())
}

/// Fills the allocation's directory under [`NODE_COPIES`] with links to the nodes of `grant`, and returns it.
///
/// The links lead to the files that the kernel made, since a user namespace's root cannot enter the grant's directory.
fn link_nodes(grant: &Grant, allocation: &str) -> anyhow::Result<PathBuf> {
    let directory = Path::new(NODE_COPIES).join(allocation);
    files::make_directories(&directory)?;
    for node in &grant.manifest.nodes {
        let link = directory.join(&node.name);
        files::remove(&link)?;
        std::os::unix::fs::symlink(grants::cdi::kernel_node(node.minor), &link)
            .with_context(|| format!("cannot create {}", link.display()))?;
    }
    Ok(directory)
}

fn grant_info(grant: Grant) -> GrantInfo {
    GrantInfo {
        name: grant.name,
        directory: grant.served.directory,
        devices: grant.manifest.devices,
    }
}

/// Writes the CDI spec that offers `grant` as the device of one allocation, and returns that device's name.
fn publish_cdi_device(grant: &Grant, allocation: &str) -> anyhow::Result<CdiDevice> {
    grants::cdi::write(grant, CDI_KIND, allocation, &cdi_path(allocation))?;
    Ok(CdiDevice {
        name: format!("{CDI_KIND}={allocation}"),
    })
}

/// Returns the path of an allocation's CDI spec, in the directory that runtimes read.
fn cdi_path(allocation: &str) -> PathBuf {
    Path::new(grants::cdi::DIRECTORY).join(format!("rdmaproxy.io-allocation_{allocation}.json"))
}
