//! The plugin's grants are standing grants, which it knows again by their owner.

use std::path::{Path, PathBuf};

use anyhow::ensure;
use common::files;
use grants::{Grant, Request};
use proxycore::policy::Policy;
use worker::{SeccompSource, conditions};

use crate::api::{CdiDevice, ContainerAllocateResponse, DeviceSpec, Mount};
use crate::ledger::{Grants, Running};
use crate::node::Entitlement;
use crate::pods::Container;

/// Followed by a space and the container, once that is known.
const OWNER: &str = "kubelet";
const CDI_KIND: &str = "rdmaproxy.io/allocation";
/// Programs use the mount at `/dev/infiniband`; these copies only come with the device cgroup's rules. The host
/// must have no such path, since a runtime that cannot make a node binds the host's file of that name.
const ALLOWED_NODES: &str = "/dev/rdmaproxy-nodes";

pub struct StandingGrants {
    pub cdi: bool,
}

impl Grants for StandingGrants {
    fn check_node(&self, policy: &Policy) -> anyhow::Result<()> {
        for module in ["fuse", "cuse"] {
            // systemd makes the node beforehand, and opening it loads the module.
            ensure!(
                Path::new("/dev").join(module).exists(),
                "/dev/{module} is missing; run `modprobe {module}`"
            );
        }
        conditions::waived(policy.isolation).map(drop)
    }

    fn running(&self) -> anyhow::Result<Vec<Running>> {
        let is_ours = |grant: &Grant| {
            grant
                .owner
                .as_deref()
                .and_then(|owner| owner.split(' ').next())
                == Some(OWNER)
        };
        Ok(grants::list()?
            .into_iter()
            .filter(is_ours)
            .map(running)
            .collect())
    }

    fn start(
        &mut self,
        name: String,
        container: Option<Container>,
        entitlement: Entitlement,
    ) -> anyhow::Result<Running> {
        let request = Request {
            devices: entitlement.devices.into_iter().collect(),
            policy: entitlement.policy,
            // We cannot know whether the runtime will run the hook.
            filter: SeccompSource::CheckedAtOpen,
            owner: Some(
                container.map_or(OWNER.to_owned(), |container| format!("{OWNER} {container}")),
            ),
            cdi: self.cdi,
            // Where no runtime looks: they get a copy under the allocation's name.
            cdi_directory: Some(grants::served(&name).directory),
            name,
            ..Request::default()
        };
        grants::create_in_child(&request).map(running)
    }

    fn end(&mut self, name: &str) -> anyhow::Result<()> {
        grants::remove(name)
    }

    /// Both forms: a runtime without CDI ignores that part silently, and one with it lets it replace the rest.
    fn publish(
        &mut self,
        grant: &str,
        allocation: &str,
        link: &Path,
    ) -> anyhow::Result<ContainerAllocateResponse> {
        let grant = grants::find(grant)?;
        let linked = |path: &Path| {
            let inside = path.strip_prefix(&grant.served.directory);
            inside
                .map_or(path.to_owned(), |inside| link.join(inside))
                .display()
                .to_string()
        };
        let edits = grant.edits();
        let mounts = edits.mounts.iter().map(|bind| Mount {
            container_path: bind.container_path.display().to_string(),
            host_path: linked(&bind.host_path),
            read_only: bind.read_only,
        });
        // A directory stands for the nodes in it, whatever their names and numbers are at the next start.
        let nodes = DeviceSpec {
            container_path: ALLOWED_NODES.to_owned(),
            host_path: linked(&grant.served.nodes()),
            permissions: "rw".to_owned(),
        };
        let cdi_device = grant
            .cdi_spec
            .as_deref()
            .map(|_| publish_cdi_device(&grant, allocation));
        Ok(ContainerAllocateResponse {
            mounts: mounts.collect(),
            devices: vec![nodes],
            envs: edits.env.into_iter().collect(),
            cdi_devices: cdi_device.transpose()?.into_iter().collect(),
        })
    }

    fn withdraw(&mut self, allocation: &str) {
        if let Err(error) = files::remove(&cdi_path(allocation)) {
            tracing::warn!("{error:#}");
        }
    }
}

fn running(grant: Grant) -> Running {
    let owner = grant.owner.unwrap_or_default();
    Running {
        name: grant.name,
        directory: grant.served.directory,
        log: grant.log,
        devices: grant.manifest.devices,
        container: owner
            .split_once(' ')
            .and_then(|(_, container)| Container::parse(container)),
    }
}

/// Offers a grant as the CDI device of one allocation.
fn publish_cdi_device(grant: &Grant, allocation: &str) -> anyhow::Result<CdiDevice> {
    grants::cdi::write(grant, CDI_KIND, allocation, &cdi_path(allocation))?;
    Ok(CdiDevice {
        name: format!("{CDI_KIND}={allocation}"),
    })
}

fn cdi_path(allocation: &str) -> PathBuf {
    Path::new(grants::cdi::DIRECTORY).join(format!("rdmaproxy.io-allocation_{allocation}.json"))
}
