//! The kubelet's side of the device plugin and pod-resources APIs, on real Unix sockets.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use kubernetes::api;
use kubernetes::api::device_plugin_client::DevicePluginClient;
use kubernetes::api::pod_resources_lister_server::{PodResourcesLister, PodResourcesListerServer};
use kubernetes::api::registration_server::{Registration, RegistrationServer};
use parking_lot::{Mutex, MutexGuard};
use tokio::net::UnixListener;
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use tokio_stream::wrappers::UnixListenerStream;
use tonic::transport::{Channel, Endpoint, Server};
use tonic::{Request, Response, Status};

/// What the kubelet knows, for a test to read and change.
#[derive(Default)]
pub struct KubeletState {
    /// The last list of units on each open `ListAndWatch` stream, by resource.
    pub units: BTreeMap<String, Vec<api::Device>>,
    /// The pods that the kubelet lists.
    pub pods: Vec<api::PodResources>,
    /// How many times the plugin has asked for that list.
    pub list_calls: usize,
    /// The plugin's socket for each registered resource.
    sockets: BTreeMap<String, PathBuf>,
    /// The tasks that read the `ListAndWatch` streams.
    streams: JoinSet<()>,
    /// Dropping these senders stops the kubelet's servers.
    shutdown: Vec<oneshot::Sender<()>>,
}

/// A handle to the kubelet. Its clones share one state.
#[derive(Clone)]
pub struct FakeKubelet {
    /// The kubelet's `--root-dir`.
    root: PathBuf,
    state: Arc<Mutex<KubeletState>>,
}

impl FakeKubelet {
    /// Makes a kubelet that does not listen until [`Self::restart`].
    pub fn new(root: &Path) -> FakeKubelet {
        FakeKubelet {
            root: root.to_owned(),
            state: Arc::default(),
        }
    }

    /// Locks the kubelet's state.
    pub fn state(&self) -> MutexGuard<'_, KubeletState> {
        self.state.lock()
    }

    /// Starts the kubelet anew. Like the real one, it forgets its plugins and deletes their sockets.
    pub fn restart(&self) {
        let mut state = self.state();
        state.shutdown.clear();
        state.streams.abort_all();
        state.units.clear();
        let mut listen = |name| {
            let directory = self.root.join(name);
            let _ = fs::remove_dir_all(&directory);
            fs::create_dir(&directory).unwrap();
            let listener = UnixListener::bind(directory.join("kubelet.sock")).unwrap();
            let (sender, receiver) = oneshot::channel();
            state.shutdown.push(sender);
            let stopped = async { drop(receiver.await) };
            (UnixListenerStream::new(listener), stopped)
        };
        let (incoming, stopped) = listen("device-plugins");
        let service = RegistrationServer::new(self.clone());
        tokio::spawn(Server::builder().serve_with_incoming_shutdown(service, incoming, stopped));
        let (incoming, stopped) = listen("pod-resources");
        let service = PodResourcesListerServer::new(self.clone());
        tokio::spawn(Server::builder().serve_with_incoming_shutdown(service, incoming, stopped));
    }

    /// Closes the `ListAndWatch` streams and leaves the plugin's sockets, as a kubelet does when it drops a plugin.
    pub async fn close_streams(&self) {
        let mut streams = std::mem::take(&mut self.state().streams);
        streams.shutdown().await;
        self.state().units.clear();
    }

    /// Connects to the socket that the plugin registered for `resource`.
    async fn connect(&self, resource: &str) -> DevicePluginClient<Channel> {
        let address = format!("unix://{}", self.state().sockets[resource].display());
        let channel = Endpoint::from_shared(address).unwrap().connect().await;
        DevicePluginClient::new(channel.unwrap())
    }

    /// Records each list of units that the plugin sends for `resource`, until the stream ends.
    async fn watch(self, mut client: DevicePluginClient<Channel>, resource: String) {
        let response = client.list_and_watch(api::Empty {}).await;
        let mut lists = response.unwrap().into_inner();
        while let Ok(Some(list)) = lists.message().await {
            self.state().units.insert(resource.clone(), list.devices);
        }
        self.state().units.remove(&resource);
    }

    /// Returns each unit of `resource` as `ID HEALTH`, followed by ` [NUMA NODES]` if it has a topology hint.
    pub fn units(&self, resource: &str) -> Vec<String> {
        let describe = |unit: &api::Device| {
            let nodes = unit.topology.as_ref().map_or(String::new(), |topology| {
                let ids = Vec::from_iter(topology.nodes.iter().map(|node| node.id));
                format!(" {ids:?}")
            });
            format!("{} {}{nodes}", unit.id, unit.health)
        };
        let state = self.state();
        let units = state.units.get(resource).into_iter().flatten();
        units.map(describe).collect()
    }

    /// Calls `Allocate` for one container. Returns the source of the first mount, which with fake grants is the
    /// allocation's link, or else the error's message.
    pub async fn allocate(&self, resource: &str, ids: &[&str]) -> Result<PathBuf, String> {
        let container_requests = vec![api::ContainerAllocateRequest {
            device_ids: owned(ids),
        }];
        let request = api::AllocateRequest { container_requests };
        let response = self.connect(resource).await.allocate(request).await;
        let response = response.map_err(message)?.into_inner();
        Ok((&response.container_responses[0].mounts[0].host_path).into())
    }

    /// Calls `PreStartContainer`. An error is returned as its message.
    pub async fn pre_start(&self, resource: &str, ids: &[&str]) -> Result<(), String> {
        let request = api::PreStartContainerRequest {
            device_ids: owned(ids),
        };
        let mut client = self.connect(resource).await;
        let response = client.pre_start_container(request).await;
        response.map(drop).map_err(message)
    }

    /// Calls `GetPreferredAllocation` for one container, and returns the chosen ids.
    pub async fn prefer(
        &self,
        resource: &str,
        available: &[&str],
        must_include: &[&str],
        allocation_size: i32,
    ) -> Vec<String> {
        let container_requests = vec![api::ContainerPreferredAllocationRequest {
            available_device_ids: owned(available),
            must_include_device_ids: owned(must_include),
            allocation_size,
        }];
        let request = api::PreferredAllocationRequest { container_requests };
        let mut client = self.connect(resource).await;
        let response = client.get_preferred_allocation(request).await;
        let mut containers = response.unwrap().into_inner().container_responses;
        containers.remove(0).device_ids
    }

    /// Lists a pod in the namespace `team`, whose container `main` has these pairs of a resource and a unit's id.
    pub fn add_pod(&self, name: &str, units: &[(&str, &str)]) {
        let entry = |(resource, id): &(&str, &str)| api::ContainerDevices {
            resource_name: (*resource).to_owned(),
            device_ids: owned(&[id]),
        };
        let containers = vec![api::ContainerResources {
            name: "main".to_owned(),
            devices: units.iter().map(entry).collect(),
        }];
        self.state().pods.push(api::PodResources {
            name: name.to_owned(),
            namespace: "team".to_owned(),
            containers,
        });
    }
}

#[tonic::async_trait]
impl Registration for FakeKubelet {
    async fn register(
        &self,
        request: Request<api::RegisterRequest>,
    ) -> Result<Response<api::Empty>, Status> {
        let request = request.into_inner();
        let resource = request.resource_name;
        let socket = self.root.join("device-plugins").join(request.endpoint);
        self.state().sockets.insert(resource.clone(), socket);
        let mut client = self.connect(&resource).await;
        let options = client.get_device_plugin_options(api::Empty {}).await?;
        let options = options.into_inner();
        assert!(options.pre_start_required && options.get_preferred_allocation_available);
        let watch = self.clone().watch(client, resource);
        self.state().streams.spawn(watch);
        Ok(Response::new(api::Empty {}))
    }
}

#[tonic::async_trait]
impl PodResourcesLister for FakeKubelet {
    async fn list(
        &self,
        _: Request<api::ListPodResourcesRequest>,
    ) -> Result<Response<api::ListPodResourcesResponse>, Status> {
        let mut state = self.state();
        state.list_calls += 1;
        Ok(Response::new(api::ListPodResourcesResponse {
            pod_resources: state.pods.clone(),
        }))
    }
}

fn owned(words: &[&str]) -> Vec<String> {
    words.iter().map(|word| (*word).to_owned()).collect()
}

fn message(status: Status) -> String {
    status.message().to_owned()
}
