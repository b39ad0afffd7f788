//! The kubelet's side of the protocol, and grants that are only records.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use kubernetes::{Container, Entitlement, Grants, Node, Plugin, Running, Settings, api, grpc};
use parking_lot::Mutex;
use proxycore::policy::{Isolation, Policy};
use serde_json::Value;
use tokio::net::UnixListener;
use tokio::sync::oneshot;
use tokio::task::{JoinHandle, JoinSet};
use tonic::codegen::http::uri::PathAndQuery;
use tonic_prost::ProstCodec;

use crate::machine::Machine;

pub async fn until(mut condition: impl FnMut() -> bool) {
    let poll = async {
        while !condition() {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(120), poll)
        .await
        .expect("the condition holds in time");
}

#[derive(Clone, Debug, PartialEq)]
pub struct Granted {
    pub name: String,
    pub container: Option<Container>,
    pub devices: String,
    pub policy: Policy,
}

#[derive(Default)]
pub struct State {
    pub grants: Vec<Granted>,
    /// The last list that this kubelet was sent, by resource.
    pub units: BTreeMap<String, Vec<api::Device>>,
    pub pods: Vec<api::PodResources>,
    pub listings: usize,
    pub lacks_mseal: bool,
    sockets: BTreeMap<String, PathBuf>,
    streams: JoinSet<()>,
}

struct Records {
    state: Arc<Mutex<State>>,
    root: PathBuf,
}

impl Records {
    fn describe(&self, grant: &Granted) -> Running {
        Running {
            name: grant.name.clone(),
            directory: self.root.join(&grant.name),
            log: self.root.join(format!("{}.log", grant.name)),
            container: grant.container.clone(),
            devices: grant.devices.split(',').map(str::to_owned).collect(),
        }
    }
}

impl Grants for Records {
    fn check_node(&self, policy: &Policy) -> anyhow::Result<()> {
        anyhow::ensure!(
            !self.state.lock().lacks_mseal || policy.isolation == Isolation::BestEffort
        );
        Ok(())
    }

    fn running(&self) -> anyhow::Result<Vec<Running>> {
        Ok(self
            .state
            .lock()
            .grants
            .iter()
            .map(|grant| self.describe(grant))
            .collect())
    }

    fn start(
        &mut self,
        name: String,
        container: Option<Container>,
        entitlement: Entitlement,
    ) -> anyhow::Result<Running> {
        let devices = Vec::from_iter(entitlement.devices).join(",");
        let grant = Granted {
            name,
            container,
            devices,
            policy: entitlement.policy,
        };
        self.state.lock().grants.push(grant.clone());
        Ok(self.describe(&grant))
    }

    fn end(&mut self, name: &str) -> anyhow::Result<()> {
        self.state.lock().grants.retain(|grant| grant.name != name);
        Ok(())
    }

    fn publish(
        &mut self,
        _: &str,
        _: &str,
        link: &Path,
    ) -> anyhow::Result<api::ContainerAllocateResponse> {
        let mount = api::Mount {
            host_path: link.display().to_string(),
            ..Default::default()
        };
        Ok(api::ContainerAllocateResponse {
            mounts: vec![mount],
            ..Default::default()
        })
    }

    fn withdraw(&mut self, _: &str) {}
}

pub struct Cluster {
    pub machine: Machine,
    pub state: Arc<Mutex<State>>,
    pub grace: Duration,
    plugin: Option<JoinHandle<()>>,
    kubelet: Vec<oneshot::Sender<()>>,
}

impl Cluster {
    /// Returns when every resource has been listed.
    pub async fn start(machine: Machine, resources: Value) -> Cluster {
        let grace = Duration::from_secs(3600);
        let mut cluster = Cluster {
            machine,
            state: Arc::default(),
            grace,
            plugin: None,
            kubelet: Vec::new(),
        };
        cluster.configure(&resources);
        cluster.restart_plugin().await;
        cluster.restart_kubelet();
        until(|| cluster.state.lock().units.len() == resources.as_array().unwrap().len()).await;
        cluster
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.machine.root().join(name)
    }

    pub fn configure(&self, resources: &Value) {
        fs::write(
            self.path("next.json"),
            format!("{{\"configList\": {resources}}}"),
        )
        .unwrap();
        fs::rename(self.path("next.json"), self.path("config.json")).unwrap();
    }

    pub fn open_plugin(&self) -> anyhow::Result<Arc<Plugin>> {
        let settings = Settings {
            kubelet_directory: self.machine.root().to_owned(),
            pod_logs_directory: self.path("pods"),
            state_directory: self.path("links"),
            period: Duration::from_millis(40),
            grace: self.grace,
        };
        let node = Node::read(&self.path("config.json"), Some(self.machine.root()))?;
        let records = Records {
            state: Arc::clone(&self.state),
            root: self.machine.root().to_owned(),
        };
        Plugin::new(settings, node, Box::new(records))
    }

    pub async fn restart_plugin(&mut self) {
        self.plugin.take().inspect(|plugin| plugin.abort());
        let mut plugin = None;
        until(|| {
            plugin = self.open_plugin().ok();
            plugin.is_some()
        })
        .await;
        self.state.lock().units.clear();
        self.plugin = plugin.map(|plugin| tokio::spawn(plugin.run()));
    }

    /// As when the kubelet drops a plugin, and leaves its socket alone.
    pub async fn close_streams(&self) {
        let mut streams = std::mem::take(&mut self.state.lock().streams);
        streams.shutdown().await;
        self.state.lock().units.clear();
    }

    pub fn restart_kubelet(&mut self) {
        self.kubelet.clear();
        self.state.lock().streams.abort_all();
        self.state.lock().units.clear();
        for directory in ["device-plugins", "pod-resources"].map(|name| self.path(name)) {
            let _ = fs::remove_dir_all(&directory);
            fs::create_dir(&directory).unwrap();
            let listener = UnixListener::bind(directory.join("kubelet.sock")).unwrap();
            let (running, ended) = oneshot::channel();
            self.kubelet.push(running);
            let state = Arc::clone(&self.state);
            let route = move |call| answer(Arc::clone(&state), directory.clone(), call);
            tokio::spawn(grpc::serve(listener, route, async { drop(ended.await) }));
        }
    }

    /// Each unit as `ID HEALTH [NUMA NODES]`.
    pub fn units(&self, resource: &str) -> Vec<String> {
        let describe = |unit: &api::Device| {
            let nodes = unit
                .topology
                .as_ref()
                .map(|topology| Vec::from_iter(topology.nodes.iter().map(|node| node.id)));
            format!(
                "{} {}{}",
                unit.id,
                unit.health,
                nodes.map(|nodes| format!(" {nodes:?}")).unwrap_or_default()
            )
        };
        self.state
            .lock()
            .units
            .get(resource)
            .into_iter()
            .flatten()
            .map(describe)
            .collect()
    }

    fn socket(&self, resource: &str) -> PathBuf {
        self.state.lock().sockets[resource].clone()
    }

    /// Gives the link that the answer's paths lead through.
    pub async fn allocate(&self, resource: &str, ids: &[&str]) -> anyhow::Result<PathBuf> {
        let request = api::IdsByContainer {
            containers: vec![api::DeviceIds { ids: owned(ids) }],
        };
        let answer: api::AllocateResponse =
            grpc::call(&self.socket(resource), api::ALLOCATE, request).await?;
        Ok(answer.containers[0].mounts[0].host_path.clone().into())
    }

    pub async fn pre_start(&self, resource: &str, ids: &[&str]) -> anyhow::Result<()> {
        grpc::call(
            &self.socket(resource),
            api::PRE_START,
            api::DeviceIds { ids: owned(ids) },
        )
        .await
    }

    pub async fn prefer(
        &self,
        resource: &str,
        available: &[&str],
        must_include: &[&str],
        size: i32,
    ) -> Vec<String> {
        let (available, must_include) = (owned(available), owned(must_include));
        let containers = vec![api::ContainerPreferredAllocationRequest {
            available,
            must_include,
            size,
        }];
        let request = api::PreferredAllocationRequest { containers };
        let mut answer: api::IdsByContainer =
            grpc::call(&self.socket(resource), api::GET_PREFERRED, request)
                .await
                .unwrap();
        answer.containers.remove(0).ids
    }

    /// Lists a pod whose container `main` holds these units.
    pub fn add_pod(&self, name: &str, units: &[(&str, &str)]) {
        let entry = |(resource, id): &(&str, &str)| api::ContainerDevices {
            resource_name: (*resource).to_owned(),
            device_ids: owned(&[id]),
        };
        let containers = vec![api::ContainerResources {
            name: "main".to_owned(),
            devices: units.iter().map(entry).collect(),
        }];
        self.state.lock().pods.push(api::PodResources {
            name: name.to_owned(),
            namespace: "team".to_owned(),
            containers,
        });
    }

    /// Returns when the plugin has acted on the pods as they are now.
    pub async fn settle(&self) {
        let before = self.state.lock().listings;
        until(|| self.state.lock().listings >= before + 3).await;
    }

    pub fn grant_behind(&self, link: &Path) -> Option<Granted> {
        let target = fs::read_link(link).ok()?;
        self.state
            .lock()
            .grants
            .iter()
            .find(|grant| target.ends_with(&grant.name))
            .cloned()
    }
}

fn owned(words: &[&str]) -> Vec<String> {
    words.iter().map(|word| (*word).to_owned()).collect()
}

async fn answer(state: Arc<Mutex<State>>, directory: PathBuf, call: grpc::Call) -> grpc::Answer {
    if call.uri().path() == api::LIST_PODS {
        let list = |()| {
            let mut state = state.lock();
            state.listings += 1;
            std::future::ready(Ok(api::ListPodResourcesResponse {
                pods: state.pods.clone(),
            }))
        };
        return grpc::unary(call, list).await;
    }
    assert_eq!(call.uri().path(), api::REGISTER);
    let register = async |request: api::RegisterRequest| {
        let socket = directory.join(request.endpoint);
        let options: api::Options = grpc::call(&socket, api::GET_OPTIONS, ()).await?;
        assert!(options.pre_start_required && options.get_preferred_allocation_available);
        let mut locked = state.lock();
        locked
            .sockets
            .insert(request.resource_name.clone(), socket.clone());
        locked
            .streams
            .spawn(follow(Arc::clone(&state), socket, request.resource_name));
        Ok(())
    };
    grpc::unary(call, register).await
}

async fn follow(state: Arc<Mutex<State>>, socket: PathBuf, resource: String) {
    let mut client = grpc::connect(&socket).await.unwrap();
    let codec = ProstCodec::<(), api::ListAndWatchResponse>::default();
    let path = PathAndQuery::from_static(api::LIST_AND_WATCH);
    let mut lists = client
        .server_streaming(tonic::Request::new(()), path, codec)
        .await
        .unwrap()
        .into_inner();
    while let Ok(Some(list)) = lists.message().await {
        state.lock().units.insert(resource.clone(), list.devices);
    }
    state.lock().units.remove(&resource);
}
