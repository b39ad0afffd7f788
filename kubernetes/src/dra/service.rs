//! The `DRAPlugin` gRPC service: answers the kubelet's calls to prepare and unprepare claims.

use anyhow::ensure;
use kube::Client;
use tonic::{Request, Response, Status};

use super::claim::AllocatedClaim;
use super::claim_grants::ClaimGrants;
use crate::api::dra::dra_plugin_server::DraPlugin;
use crate::api::dra::{
    Claim, Device, NodePrepareResourceResponse, NodePrepareResourcesRequest,
    NodePrepareResourcesResponse, NodeUnprepareResourceResponse, NodeUnprepareResourcesRequest,
    NodeUnprepareResourcesResponse,
};
use crate::daemon::blocking;

/// The service on the driver's socket.
#[derive(Clone)]
pub struct ClaimService {
    /// The client with which claims are read. The kubelet's calls only name them.
    pub client: Client,
    /// The node's name, which is also that of its pool of devices.
    pub node_name: String,
    /// The grants that the calls start and end.
    pub grants: ClaimGrants,
}

impl ClaimService {
    /// Starts the grant of the claim `id`, unless it is running, and returns the claim's devices.
    async fn prepare(&self, id: &Claim) -> anyhow::Result<Vec<Device>> {
        let claim = AllocatedClaim::get(&self.client, &self.node_name, &id.namespace, &id.name);
        let claim = claim.await?;
        ensure!(
            claim.id == *id,
            "the claim has been replaced; create the pod again"
        );
        let (grants, slots) = (self.grants.clone(), claim.slots.clone());
        let cdi_name = blocking(move || grants.prepare(&claim)).await?;
        let device = |(request, slot)| Device {
            request_names: vec![request],
            pool_name: self.node_name.clone(),
            device_name: slot,
            cdi_device_ids: vec![cdi_name.clone()],
        };
        Ok(slots.into_iter().map(device).collect())
    }
}

#[tonic::async_trait]
impl DraPlugin for ClaimService {
    async fn node_prepare_resources(
        &self,
        request: Request<NodePrepareResourcesRequest>,
    ) -> Result<Response<NodePrepareResourcesResponse>, Status> {
        let mut response = NodePrepareResourcesResponse::default();
        for claim in request.into_inner().claims {
            let mut outcome = NodePrepareResourceResponse::default();
            match self.prepare(&claim).await {
                Ok(devices) => outcome.devices = devices,
                Err(error) => outcome.error = report("prepare", &claim, &error),
            }
            response.claims.insert(claim.uid, outcome);
        }
        Ok(Response::new(response))
    }

    async fn node_unprepare_resources(
        &self,
        request: Request<NodeUnprepareResourcesRequest>,
    ) -> Result<Response<NodeUnprepareResourcesResponse>, Status> {
        let mut response = NodeUnprepareResourcesResponse::default();
        for claim in request.into_inner().claims {
            let (grants, id) = (self.grants.clone(), claim.clone());
            let mut outcome = NodeUnprepareResourceResponse::default();
            if let Err(error) = blocking(move || grants.unprepare(&id)).await {
                outcome.error = report("unprepare", &claim, &error);
            }
            response.claims.insert(claim.uid, outcome);
        }
        Ok(Response::new(response))
    }
}

/// Logs that `action` failed for a claim, and returns the text that the kubelet shows in the pod's events.
fn report(action: &str, claim: &Claim, error: &anyhow::Error) -> String {
    let (namespace, name) = (&claim.namespace, &claim.name);
    tracing::warn!("cannot {action} the claim {namespace}/{name}: {error:#}");
    format!("rdmaproxy: {error:#}")
}
