//! The host's rdma_cm node, and the files that are opened on it for a sandbox.
//!
//! The kernel takes a write only from a thread that has the opener's own `struct cred`, not an equal one. So the parser
//! opens these files itself, and its threads all descend from one, with no change of credentials in between.

use std::collections::VecDeque;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::{Arc, OnceLock};

use broker::Error;
use broker::message::Request;
use parking_lot::Mutex;
use proxycore::cm::{CmCommand, CmHost, CmHostFile, CmKind, NODE};
use proxycore::{Caller, Errno, Failure, OnReady, Watch};
use rustix::fs::{Mode, OFlags, open};

use crate::channel::descriptor_of;
use crate::error::{cannot, errno_of};
use crate::processes::Processes;
use crate::sys::rdma::cm_call;

/// The most ids that the broker is asked to create at once.
const MAX_BATCH: u8 = 32;

/// The host's rdma_cm device, for which the parser has a node in its root directory.
pub struct HostCm(pub Arc<Processes>);

impl CmHost for HostCm {
    fn open(&self) -> Result<Arc<dyn CmHostFile>, Failure> {
        let file = open(
            NODE,
            OFlags::RDWR | OFlags::NONBLOCK | OFlags::CLOEXEC,
            Mode::empty(),
        );
        Ok(Arc::new(OpenCm {
            file: file.map_err(cannot("open the host's rdma_cm"))?,
            processes: Arc::clone(&self.0),
            watch: OnceLock::new(),
            batch: Mutex::default(),
        }))
    }
}

/// One open, non-blocking file of a [`HostCm`].
struct OpenCm {
    file: OwnedFd,
    processes: Arc<Processes>,
    /// Keeps the file's event callback registered.
    watch: OnceLock<Watch>,
    batch: Mutex<Option<Batch>>,
}

/// What an id is created with, and keeps for good.
#[derive(Clone, Copy, PartialEq)]
struct NewId {
    /// The network namespace, or `None` for the one that the broker was given.
    network: Option<u64>,
    uid: u64,
    port_space: u16,
    qp_type: u8,
}

/// Ids that the broker has created ahead. Programs make them in bursts, in which only the uid changes, by one each time.
struct Batch {
    /// The broker's file. Closing it destroys the ids that are left.
    file: OwnedFd,
    ids: VecDeque<u32>,
    /// What the first of `ids` was created with.
    next: NewId,
    /// How many ids it had at first.
    size: u8,
}

impl OpenCm {
    /// Has the broker create `size` ids in the network namespace of `task`.
    fn create_batch(&self, task: u32, next: NewId, size: u8) -> Result<Batch, Error> {
        let NewId {
            uid,
            port_space,
            qp_type,
            ..
        } = next;
        let reply = self.processes.broker.ask(Request::CreateCmIds {
            task,
            uid,
            port_space,
            qp_type,
            count: size,
        })?;
        let ids = reply
            .bytes
            .as_chunks()
            .0
            .iter()
            .map(|id| u32::from_ne_bytes(*id))
            .collect();
        Ok(Batch {
            file: descriptor_of(reply)?,
            ids,
            next,
            size,
        })
    }

    /// Moves an id that the broker has created in the network namespace of `task`, which is `network`, to this file.
    fn create_by_broker(
        &self,
        task: u32,
        network: Option<u64>,
        command: &mut CmCommand,
    ) -> Result<(), Failure> {
        let (uid, port_space, qp_type) = command.new_id();
        let (wanted, mut kept) = (
            NewId {
                network,
                uid,
                port_space,
                qp_type,
            },
            self.batch.lock(),
        );
        let batch = match kept.take().filter(|batch| batch.next == wanted) {
            Some(batch) if !batch.ids.is_empty() => Ok(batch),
            // A batch doubles only if the last was used up, so a program never has more spare ids than it has made.
            Some(batch) => self.create_batch(task, wanted, MAX_BATCH.min(2 * batch.size)),
            None => self.create_batch(task, wanted, 1),
        };
        let batch = kept.insert(batch.map_err(|error| match error {
            Error::Kernel(errno) => Errno(errno).into(),
            other => cannot("create an rdma_cm id")(other),
        })?);
        batch.next.uid = uid.wrapping_add(1);
        let (id, from) = (batch.ids.pop_front().ok_or(Errno::EIO)?, &batch.file);
        let mut migration = CmCommand::migration(id, from.as_raw_fd());
        cm_call(self.file.as_fd(), &mut migration).map_err(cannot("migrate a new rdma_cm id"))?;
        command.set_response_u32(id);
        Ok(())
    }
}

impl CmHostFile for OpenCm {
    fn call(&self, caller: Caller, command: &mut CmCommand) -> Result<(), Failure> {
        // An id belongs for good to the network namespace of the thread that creates it.
        if command.kind() == CmKind::Create {
            let task = self.processes.network_task(caller)?;
            let network = (task != 0)
                .then(|| self.processes.network_id(task))
                .transpose();
            let network = network.map_err(cannot("find the caller's network namespace"))?;
            if network != Some(self.processes.own_network) {
                return self.create_by_broker(task, network, command);
            }
        }
        cm_call(self.file.as_fd(), command).map_err(|error| errno_of(error).into())
    }

    fn descriptor(&self) -> i32 {
        self.file.as_raw_fd()
    }

    fn watch(&self, on_event: OnReady) -> Result<(), Failure> {
        let watch = self.processes.watcher.watch(self.file.as_fd(), on_event)?;
        let _ = self.watch.set(watch);
        Ok(())
    }
}
