//! The broker's threads, one for each channel to the parser, and which code answers each request.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use common::packet;
use common::threads::small_thread;
use rustix::fs::AtFlags;

use crate::channel::{Channel, Received};
use crate::delegate::{self, Origin, ZombieReaper};
use crate::message::{MAX_PAYLOAD, Reply, Request};
use crate::stubs::Stubs;
use crate::tasks::{Access, Tasks};
use crate::{Config, Error, host, remote_memory, stderr};

/// How long each step of the clean-up after the parser's end may take. The tenant can put off a task's death.
const CLEAN_UP_TIMEOUT: Duration = Duration::from_secs(10);

/// What the broker's threads share.
struct Broker {
    config: Arc<Config>,
    tasks: Tasks,
    stubs: Stubs,
    reaper: Arc<ZombieReaper>,
}

/// Serves the parser that has the other end of `first`, until that is closed. It then ends what the parser left, and
/// fails if some of that remains.
///
/// `first` must be closed only once the parser has been reaped. No thread here has a seccomp filter, since the kernel
/// lets no thread that has one suspend another task's.
pub fn run(config: Config, first: OwnedFd) -> io::Result<()> {
    crate::sys::ticker::handle_ticks()?;
    let config = Arc::new(config);
    let broker = Arc::new(Broker {
        tasks: Tasks::new(&config),
        stubs: Stubs::default(),
        reaper: ZombieReaper::new(&config),
        config,
    });
    let first = Channel(first);
    while let Some(received) = first.receive(&mut []) {
        first.reply(received.and_then(|received| match received.request {
            Request::Connect {} => broker.connect(),
            _ => Err(Error::invalid()),
        }));
    }
    wait_until(|| broker.channels() == 0)?;
    broker.stubs.release_all(&broker.config)?;
    // A zombie that is still left pins nothing.
    wait_until(|| broker.reaper.is_idle()).or(Ok(()))
}

/// Polls until `condition` holds, for at most [`CLEAN_UP_TIMEOUT`].
fn wait_until(condition: impl Fn() -> bool) -> io::Result<()> {
    let deadline = Instant::now() + CLEAN_UP_TIMEOUT;
    while !condition() {
        if Instant::now() > deadline {
            return Err(io::Error::other("a task in the sandbox would not end"));
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    Ok(())
}

impl Broker {
    /// Counts the channels but the first. The thread of each holds one reference to the broker.
    fn channels(self: &Arc<Self>) -> usize {
        Arc::strong_count(self) - 1
    }

    /// Makes a channel and its thread, and returns the parser's end.
    fn connect(self: &Arc<Self>) -> Result<Reply, Error> {
        if self.channels() >= self.config.max_channels {
            return Err(Error::refused(
                libc::ENOMEM,
                "the broker has too many channels",
            ));
        }
        let ((ours, theirs), broker) = (packet::pair()?, Arc::clone(self));
        small_thread("channel", 256).spawn(move || {
            broker.serve(Channel(ours));
            broker.tasks.prune();
        })?;
        Ok(Reply::default().with(theirs))
    }

    /// Answers a channel's requests until it is closed, or gives it to the delegate that a request starts.
    fn serve(&self, channel: Channel) {
        let mut buffer = vec![0; MAX_PAYLOAD];
        let origin = loop {
            let Some(received) = channel.receive(&mut buffer) else {
                return;
            };
            let received = received.inspect(Received::follow_sender);
            match received.as_ref().map(|received| received.request) {
                Ok(Request::Start { task, seed }) => {
                    break (self.tasks.get(task, Access::Program))
                        .and_then(|caller| Origin::seed(&self.config, &caller.task, seed));
                }
                Ok(Request::StartInStub { task }) => break self.stubs.get(task).map(Origin::Stub),
                _ => channel.reply(received.and_then(|received| self.answer(received))),
            }
        };
        drop(buffer);
        match origin {
            Ok(origin) => {
                delegate::serve(&self.config, &self.tasks, &self.reaper, &channel, &origin)
            }
            Err(error) => channel.reply(Err(error)),
        }
    }

    /// Carries out a request that involves no delegate.
    fn answer(&self, received: Received<'_>) -> Result<Reply, Error> {
        let (config, done) = (&*self.config, Reply::default());
        let user = |tid| self.tasks.get(tid, Access::Mounts);
        let program = |tid| self.tasks.get(tid, Access::Program);
        let stub = |tid| self.tasks.get(tid, Access::Stub);
        let device = |index: u16| {
            config
                .devices
                .get(usize::from(index))
                .ok_or_else(Error::invalid)
        };
        let network = |tid| match tid {
            0 => Result::<_, Error>::Ok(config.network.try_clone()?),
            _ => Ok(user(tid)?.task.file("ns/net")?),
        };
        let sent = || received.descriptor.as_ref().ok_or_else(Error::invalid);
        Ok(match received.request {
            Request::OpenDevice {
                task,
                device: index,
                twice,
            } => host::open_device(network(task)?, device(index)?, twice)?,
            Request::RemoveNode { device: index } => {
                let name = device(index)?.path.file_name().unwrap_or_default();
                rustix::fs::unlinkat(&config.nodes_directory, name, AtFlags::empty())?;
                done
            }
            Request::OpenNetwork { task } => done.with(network(task)?),
            Request::OpenNetlink { is_rdma } => done.with(host::open_netlink(sent()?, is_rdma)?),
            Request::MountSysfs {} => done.with(common::mount::sysfs(sent()?)?),
            Request::CreateCmIds {
                task,
                uid,
                port_space,
                qp_type,
                count,
            } => {
                let node = config.rdma_cm.as_ref().ok_or_else(Error::invalid)?;
                let uids = (0..count).map(|index| uid.wrapping_add(index.into()));
                host::create_cm_ids(network(task)?, node, uids, port_space, qp_type)?
            }
            Request::CheckContainer { task } => {
                Reply::of_bytes((config.check_container)(user(task)?.task.tid))
            }
            Request::TellNoPreload { task } => {
                stderr::write(&*self.tasks.recent_user(task)?, config.no_preload)?;
                done
            }

            Request::ReadMemory { task, address, len } => Reply::of_bytes(remote_memory::read(
                program(task)?.task.tid,
                address,
                len.into(),
            )?),
            Request::WriteMemory { task, address } => {
                remote_memory::write(program(task)?.task.tid, address, received.payload)?;
                done
            }
            Request::ReadAuxv { task } => Reply::of_bytes(program(task)?.task.read("auxv")?),
            Request::CopyDescriptor { task, number } => {
                let copy = program(task)?.descriptor(number)?;
                // A parser that died with the last copy of one of its own nodes would wait for itself to release that.
                if config
                    .served_nodes
                    .contains(&host::stat_behind(&copy, "")?.device)
                {
                    return Err(Error::Kernel(libc::EBADF));
                }
                done.with(copy)
            }
            Request::DeviceOfDescriptor { task, number } => Reply::of_value(
                host::stat_behind(&program(task)?.task, &format!("fd/{number}"))?.device,
            ),

            Request::OpenMaps { task } => done.with(stub(task)?.task.file("maps")?),
            Request::FileOfMapping { task, start, end } => {
                // An attached stub stays the grant's after the sentry has closed its last node.
                let member = (self.stubs.get(task).map(|stub| Arc::clone(&stub.thread)))
                    .or_else(|_| stub(task))?;
                Reply {
                    values: host::stat_behind(
                        &member.task,
                        &format!("map_files/{start:x}-{end:x}"),
                    )?
                    .identity,
                    ..done
                }
            }
            Request::AttachStub { task, code, sentry } => {
                self.stubs.attach(stub(task)?, code, &*stub(sentry)?)?
            }
            Request::KillSentry { task } => self.stubs.kill_sentry(task)?,
            _ => return Err(Error::invalid()),
        })
    }
}
