//! Tests of delegates and of the broker's guards, with a real broker on a thread and real ptrace on a forked process.
//! They need root, and no RDMA device.

mod fd_table;
mod guards;
mod lifetime;
mod sealed_loop;
mod window;

use std::fs::File;
use std::sync::Arc;

use broker::message::Request;
use proxycore::{Failure, Need};
use test_support::{TestProcess, may_hold_delegates};

use super::fd_table::FdTable;
use super::task::RemoteTask;
use super::{DelegateTask, Window, WindowGuard};
use crate::channel::{Broker, descriptor_of};

/// Starts a broker whose grant has the node that a [`TestProcess`] opens. It ends when the result is dropped.
fn start_broker() -> Option<Broker> {
    may_hold_delegates().then(|| {
        let (ours, theirs) = common::packet::pair().unwrap();
        let config = test_support::broker_config!(broker);
        std::thread::spawn(move || broker::run(config, theirs));
        Broker::new(ours)
    })
}

/// A delegate's task in a process that plays the application.
struct Started {
    task: Arc<DelegateTask>,
    pid: u32,
    maps: File,
    application: TestProcess,
    broker: Broker,
}

/// Starts an application, and has a new broker make a delegate's task from its seed.
fn start_delegate() -> Option<Started> {
    let broker = start_broker()?;
    loop {
        let (application, task) = (
            TestProcess::start(),
            DelegateTask::new(broker.connect().unwrap()),
        );
        let request = Request::Start {
            task: application.task.tid,
            seed: application.seed,
        };
        match task.remote(None).ask(request, None) {
            // On a busy machine a seed can be found asleep, and so be taken as frozen.
            Err(Failure::Needs(Need::Later)) => {}
            started => {
                let started = started.unwrap();
                let pid = started.values[0].try_into().unwrap();
                return Some(Started {
                    task,
                    pid,
                    maps: descriptor_of(started).unwrap().into(),
                    application,
                    broker,
                });
            }
        }
    }
}

/// Reserves room for a window and makes the task's descriptor table. Also returns the room's address.
fn new_table(task: RemoteTask<'_>) -> (FdTable, u64) {
    let address = Window::reserve(task, None, WindowGuard::None).unwrap();
    (
        FdTable::new(task, Window::boundary_of(address)).unwrap(),
        address,
    )
}
