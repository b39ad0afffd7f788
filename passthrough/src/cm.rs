//! The host's rdma_cm node, and the files that are opened on it for a sandbox.
//!
//! The kernel takes a write only from a thread that has the opener's own `struct cred`, not an equal one. So the parser
//! opens these files itself, and its threads all descend from one, with no change of credentials in between.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::{Arc, OnceLock};

use abi::cast::low_u32;
use broker::Error;
use broker::message::Request;
use proxycore::cm::{CmCommand, CmHost, CmHostFile, CmKind, NODE};
use proxycore::{Caller, Errno, Failure, OnReady, Watch};
use rustix::fs::{Mode, OFlags, open};

use crate::channel::descriptor_of;
use crate::error::{cannot, errno_of};
use crate::processes::Processes;
use crate::sys::rdma::cm_call;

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
        }))
    }
}

/// One open, non-blocking file of a [`HostCm`].
struct OpenCm {
    file: OwnedFd,
    processes: Arc<Processes>,
    /// Keeps the file's event callback registered.
    watch: OnceLock<Watch>,
}

impl OpenCm {
    /// Whether the thread `task` is in this process's network namespace. That is never so for 0, which names none.
    fn shares_network_with(&self, task: u32) -> bool {
        self.processes
            .network_id(task)
            .is_ok_and(|id| id == self.processes.own_network)
    }

    /// Has the broker create an id in the network namespace of `task`, and moves the id to this file.
    fn create_by_broker(&self, task: u32, command: &mut CmCommand) -> Result<(), Failure> {
        let (uid, port_space, qp_type) = command.new_id();
        let created = self.processes.broker.ask(Request::CreateCmId {
            task,
            uid,
            port_space,
            qp_type,
        });
        let created =
            created.and_then(|reply| Ok((low_u32(reply.values[0]), descriptor_of(reply)?)));
        let (id, from) = created.map_err(|error| match error {
            Error::Kernel(errno) => Errno(errno).into(),
            other => cannot("create an rdma_cm id")(other),
        })?;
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
            if !self.shares_network_with(task) {
                return self.create_by_broker(task, command);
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
