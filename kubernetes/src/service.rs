//! The `DevicePlugin` gRPC service: answers the kubelet's calls about one resource.
//!
//! The kubelet hands out a resource in countable units. Those of one container are an allocation, for which the plugin
//! starts a grant: the RDMA devices that they stand for, served by a process of their own.

use std::path::PathBuf;
use std::sync::{Arc, Weak};

use anyhow::anyhow;
use tokio::sync::watch;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::WatchStream;
use tonic::codegen::BoxStream;
use tonic::{Request, Response, Status};

use crate::allocation::Allocation;
use crate::allocator::Allocator;
use crate::api::device_plugin_server::DevicePlugin;
use crate::{api, pods};

/// The options that ask the kubelet for both optional calls, `PreStartContainer` and `GetPreferredAllocation`.
pub const OPTIONS: api::DevicePluginOptions = api::DevicePluginOptions {
    pre_start_required: true,
    get_preferred_allocation_available: true,
};

/// The service on one resource's socket.
pub struct ResourceService {
    /// The resource's full name, such as `rdma/hca`. The kubelet's requests do not repeat it.
    pub resource: String,
    /// The state that all resources share.
    pub allocator: Arc<Allocator>,
    /// The kubelet's `--root-dir`, which has the socket that lists pods.
    pub kubelet_directory: PathBuf,
    /// The resource's current units. The reference is weak so that the socket's owner ends every `ListAndWatch` stream
    /// by dropping the sender.
    pub units: Weak<watch::Sender<Vec<api::Device>>>,
}

type RpcResult<T> = Result<Response<T>, Status>;

#[tonic::async_trait]
impl DevicePlugin for ResourceService {
    type ListAndWatchStream = BoxStream<api::ListAndWatchResponse>;

    async fn get_device_plugin_options(
        &self,
        _: Request<api::Empty>,
    ) -> RpcResult<api::DevicePluginOptions> {
        Ok(Response::new(OPTIONS))
    }

    async fn list_and_watch(&self, _: Request<api::Empty>) -> RpcResult<Self::ListAndWatchStream> {
        let units = self.units.upgrade();
        let units = units.ok_or_else(|| to_status(anyhow!("this socket has been replaced")))?;
        let lists = WatchStream::new(units.subscribe())
            .map(|devices| Ok(api::ListAndWatchResponse { devices }));
        Ok(Response::new(Box::pin(lists)))
    }

    async fn get_preferred_allocation(
        &self,
        request: Request<api::PreferredAllocationRequest>,
    ) -> RpcResult<api::PreferredAllocationResponse> {
        let resource = self.resource.clone();
        self.respond(move |allocator| allocator.prefer(&resource, request.get_ref()))
            .await
    }

    /// Starts a first grant for each allocation, since the response describes that grant's mounts.
    async fn allocate(
        &self,
        request: Request<api::AllocateRequest>,
    ) -> RpcResult<api::AllocateResponse> {
        let resource = self.resource.clone();
        self.respond(move |allocator| {
            let containers = request.into_inner().container_requests.into_iter();
            let responses = containers
                .map(|each| allocator.grant(&Allocation::new(&resource, each.device_ids), None));
            Ok(api::AllocateResponse {
                container_responses: responses.collect::<anyhow::Result<_>>()?,
            })
        })
        .await
    }

    /// Starts the grant that the container will use. The kubelet calls this before every start of a container, also
    /// after a reboot, when it does not call `Allocate`. Only at this point does its list of pods show the container's
    /// name and its other resources.
    async fn pre_start_container(
        &self,
        request: Request<api::PreStartContainerRequest>,
    ) -> RpcResult<api::PreStartContainerResponse> {
        let allocation = Allocation::new(&self.resource, request.into_inner().device_ids);
        let containers = pods::list_containers(&self.kubelet_directory).await;
        let mut containers = containers.map_err(to_status)?.into_iter();
        let container = containers.find(|each| each.allocations.contains(&allocation));
        self.respond(move |allocator| {
            allocator.grant(&allocation, container)?;
            Ok(api::PreStartContainerResponse {})
        })
        .await
    }
}

impl ResourceService {
    /// Runs `work` on a thread that may block, and makes its result the call's.
    async fn respond<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Allocator) -> anyhow::Result<T> + Send + 'static,
    ) -> RpcResult<T> {
        let result = self.allocator.blocking(work).await;
        result.map(Response::new).map_err(to_status)
    }
}

/// Converts an error to a gRPC status. The kubelet shows its text in the pod's events, so the text names rdmaproxy.
fn to_status(error: anyhow::Error) -> Status {
    Status::failed_precondition(format!("rdmaproxy: {error:#}"))
}
