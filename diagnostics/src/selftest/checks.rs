//! The checks. They run once on the bare device and once in a sandbox. Under runsc, the sandbox has
//! two more, of what the proxy assumes of gVisor.

use std::net::Ipv6Addr;
use std::path::Path;
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, bail, ensure};
use grants::PRELOAD;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::{Deserialize, Serialize};

use super::abi::{self, changes};
use super::memory::{Pages, write_on_both_sides_of_a_fork};
use super::verbs::{Context, Cq, Library, Pd, Qp, Region, Target};

const PATIENCE: Duration = Duration::from_secs(20);
const READ_WRITE: u32 = abi::ACCESS_LOCAL_WRITE | abi::ACCESS_REMOTE_WRITE_AND_READ;
const QKEY: u32 = 0x1111;
/// Of a message on a connection.
const LENGTH: usize = 64 << 10;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Outcome {
    pub check: String,
    pub is_traffic: bool,
    pub worked: bool,
    /// What was found, or what went wrong. It is the same from run to run.
    pub detail: String,
    pub microseconds: u64,
}

/// The way from a port to itself.
struct Route {
    address: abi::AddressAttr,
    mtu: u32,
}

#[derive(Default)]
struct Outcomes(Vec<Outcome>);

impl Outcomes {
    fn gather<T>(&mut self, check: &str, work: impl FnOnce() -> Result<(T, String)>) -> Option<T> {
        let started = Instant::now();
        let (value, detail) = match work() {
            Ok((value, detail)) => (Some(value), detail),
            Err(error) => (None, format!("{error:#}")),
        };
        let microseconds = started.elapsed().as_micros() as u64;
        self.0.push(Outcome {
            check: check.to_owned(),
            is_traffic: false,
            worked: value.is_some(),
            detail,
            microseconds,
        });
        value
    }

    fn make<T, E: Into<anyhow::Error>>(
        &mut self,
        check: &str,
        work: impl FnOnce() -> Result<T, E>,
    ) -> Option<T> {
        self.gather(check, || Ok((work().map_err(Into::into)?, String::new())))
    }

    fn traffic(&mut self, check: &str, work: impl FnOnce() -> Result<()>) {
        self.make(check, work);
        if let Some(outcome) = self.0.last_mut() {
            outcome.is_traffic = true;
        }
    }
}

/// Runs the checks on one device. `is_for_gvisor` is set for both runs if the proxied one is under runsc.
pub fn run(
    library: &Library,
    device: &str,
    port: Option<u8>,
    gid_index: Option<u8>,
    is_for_gvisor: bool,
) -> Vec<Outcome> {
    let mut outcomes = Outcomes::default();
    if let Some(context) = outcomes.make("open", || library.open(device)) {
        let ports = outcomes
            .gather("query device", || describe(&context))
            .unwrap_or(1);
        let route = outcomes.gather("query port", || {
            find_route(&context, ports, port, gid_index)
        });
        if let Some(pd) = outcomes.make("protection domain", || context.pd()) {
            check_objects(&mut outcomes, &pd);
            // The proxy offers neither under runsc.
            if !is_for_gvisor {
                check_other_memory(&mut outcomes, &pd);
            }
            outcomes.make("create and resize a CQ", || context.cq(false)?.resize(1024));
            if let Some(route) = route {
                let loopback = Loopback {
                    context: &context,
                    pd: &pd,
                    route,
                };
                check_traffic(&mut outcomes, &loopback);
                // Only a container behind our own proxy has the preload there.
                if is_for_gvisor && Path::new(PRELOAD).exists() {
                    outcomes.traffic("RC write after a fork", || loopback.after_a_fork());
                    outcomes.make("no write to an unmapped region", || {
                        loopback.after_an_unmap()
                    });
                }
            }
        }
    }
    outcomes.0
}

fn describe(context: &Context<'_>) -> Result<(u8, String)> {
    let device = context.device()?;
    let firmware = device
        .fw_ver
        .as_flattened()
        .split(|byte| *byte == 0)
        .next()
        .unwrap_or_default();
    let detail = format!(
        "vendor {:#x}, part {:#x}, firmware {}",
        device.vendor_id,
        device.vendor_part_id,
        firmware.escape_ascii()
    );
    Ok((device.phys_port_cnt, detail))
}

fn find_route(
    context: &Context<'_>,
    ports: u8,
    port: Option<u8>,
    gid_index: Option<u8>,
) -> Result<(Route, String)> {
    let is_active = |port: &u8| {
        context
            .port(*port)
            .is_ok_and(|attr| attr.state == abi::PORT_ACTIVE)
    };
    let port_num = port
        .or_else(|| (1..=ports).find(is_active))
        .context("no port is active")?;
    let attr = context.port(port_num)?;
    ensure!(
        attr.state == abi::PORT_ACTIVE,
        "port {port_num} is not active"
    );
    let is_roce = attr.link_layer == abi::LINK_LAYER_ETHERNET;
    let gid = |index| context.gid(port_num, index).map(Ipv6Addr::from);
    let sgid_index = gid_index.unwrap_or_else(|| {
        let mut indexes = (0..=u8::MAX).take(if is_roce {
            attr.gid_tbl_len as usize
        } else {
            0
        });
        let index = indexes
            .find(|index| gid(*index).is_ok_and(|gid| gid.to_ipv4_mapped().is_some()))
            .unwrap_or(0);
        // An address that is listed twice is RoCE v1 and then v2.
        let next = index.saturating_add(1);
        if is_roce && gid(next).ok() == gid(index).ok() {
            next
        } else {
            index
        }
    });
    let own = gid(sgid_index).with_context(|| format!("GID {sgid_index}"))?;
    let address = abi::AddressAttr {
        dgid: own.octets(),
        sgid_index,
        hop_limit: 64,
        dlid: attr.lid,
        is_global: 1,
        port_num,
        ..Default::default()
    };
    let link = if is_roce { "Ethernet" } else { "not Ethernet" };
    let detail = format!(
        "port {port_num}, {link}, MTU {}, GID index {sgid_index}",
        128 << attr.active_mtu.min(8)
    );
    Ok((
        Route {
            address,
            mtu: attr.active_mtu,
        },
        detail,
    ))
}

fn check_objects(outcomes: &mut Outcomes, pd: &Pd<'_>) {
    let memory = filled(4 << 20, |_| 0);
    for (check, access) in [
        ("register 4 MiB", READ_WRITE),
        ("register read-only", 0),
        (
            "register with relaxed ordering",
            READ_WRITE | abi::ACCESS_RELAXED_ORDERING,
        ),
    ] {
        outcomes.make(check, || pd.register(&memory, access));
    }
    outcomes.make("shared receive queue", || pd.srq());
}

fn check_other_memory(outcomes: &mut Outcomes, pd: &Pd<'_>) {
    let memory = filled(4 << 20, |_| 0);
    outcomes.make("register on demand", || {
        pd.register(&memory, READ_WRITE | abi::ACCESS_ON_DEMAND)
    });
    outcomes.gather("dma-buf probe", || {
        match pd
            .probe_dma_buf()
            .map(drop)
            .map_err(|error| (error.raw_os_error(), error))
        {
            Err((Some(libc::EBADF), _)) => Ok(((), "the driver takes dma-bufs".to_owned())),
            Err((_, error)) => Err(error.into()),
            Ok(()) => bail!("descriptor -1 was accepted"),
        }
    });
}

fn check_traffic(outcomes: &mut Outcomes, loopback: &Loopback<'_>) {
    outcomes.traffic("RC send", || loopback.connected(abi::WR_SEND, false));
    outcomes.traffic("RC write", || loopback.connected(abi::WR_RDMA_WRITE, false));
    outcomes.traffic("RC read", || loopback.connected(abi::WR_RDMA_READ, false));
    outcomes.traffic("RC send with an event", || {
        loopback.connected(abi::WR_SEND, true)
    });
    outcomes.traffic("UD send", || loopback.datagram());
}

struct Loopback<'a> {
    context: &'a Context<'a>,
    pd: &'a Pd<'a>,
    route: Route,
}

impl Loopback<'_> {
    fn connected(&self, opcode: u32, with_event: bool) -> Result<()> {
        let (source, sink) = (filled(LENGTH, pattern), filled(LENGTH, |_| 0));
        let register = |memory| self.pd.register(memory, READ_WRITE).context("register");
        let (source, sink) = (register(&source)?, register(&sink)?);
        let cq = self.context.cq(with_event).context("create a CQ")?;
        let (near, far) = self.connection(&cq)?;
        let events = with_event.then(|| cq.arm()).transpose().context("arm")?;
        match opcode {
            abi::WR_SEND => far
                .receive(&sink)
                .and_then(|()| near.send(opcode, &source, Target::Peer)),
            abi::WR_RDMA_WRITE => near.send(opcode, &source, Target::Memory(&sink)),
            _ => near.send(opcode, &sink, Target::Memory(&source)),
        }
        .context("post")?;
        if let Some(events) = events {
            let ready = poll(
                &mut [PollFd::new(&events, PollFlags::IN)],
                Some(&Timespec::try_from(PATIENCE)?),
            )?;
            ensure!(ready == 1, "no event came");
            cq.take_event().context("read the event")?;
        }
        complete(&cq, if opcode == abi::WR_SEND { 2 } else { 1 })?;
        arrived(sink.memory)
    }

    /// gVisor moves a parent to copies of its pages when it writes after a fork, unless the preload prevents it.
    fn after_a_fork(&self) -> Result<()> {
        let (source, sink) = (filled(LENGTH, |_| 0), filled(LENGTH, |_| 0));
        let register = |memory| self.pd.register(memory, READ_WRITE).context("register");
        let (source, sink) = (register(&source)?, register(&sink)?);
        write_on_both_sides_of_a_fork(source.memory, pattern)?;
        let status = self.write(&source, &sink)?;
        ensure!(status == 0, "a work request ended with status {status}");
        arrived(sink.memory)
    }

    /// gVisor reuses unmapped pages whether or not they are pinned, so the worker must have revoked their key.
    fn after_an_unmap(&self) -> Result<()> {
        let (source, pages) = (filled(LENGTH, pattern), Pages::new(LENGTH)?);
        let register = |memory| self.pd.register(memory, READ_WRITE).context("register");
        let (source, sink) = (register(&source)?, register(pages.bytes())?);
        ensure!(
            self.write(&source, &sink)? == 0,
            "the region took no write while it was mapped"
        );
        pages.replace();
        let status = self.write(&source, &sink)?;
        ensure!(
            status == abi::WC_REMOTE_ACCESS_ERROR,
            "the write ended with status {status}, so the device may still reach the pages"
        );
        Ok(())
    }

    /// The status of one RDMA write, on a new connection.
    fn write(&self, source: &Region<'_>, sink: &Region<'_>) -> Result<u32> {
        let cq = self.context.cq(false).context("create a CQ")?;
        let (near, _far) = self.connection(&cq)?;
        near.send(abi::WR_RDMA_WRITE, source, Target::Memory(sink))
            .context("post")?;
        next_status(&cq)
    }

    /// Two RC queue pairs, connected to each other.
    fn connection<'b>(&'b self, cq: &'b Cq<'b>) -> Result<(Qp<'b>, Qp<'b>)> {
        let qp = || self.pd.qp(abi::QPT_RC, cq).context("create a QP");
        let (near, far) = (qp()?, qp()?);
        self.connect(&near, far.number())?;
        self.connect(&far, near.number())?;
        Ok((near, far))
    }

    fn datagram(&self) -> Result<()> {
        const LENGTH: usize = 256;
        const ROUTING_HEADER: usize = 40;
        let (source, sink) = (
            filled(LENGTH, pattern),
            filled(ROUTING_HEADER + LENGTH, |_| 0),
        );
        let register = |memory| {
            self.pd
                .register(memory, abi::ACCESS_LOCAL_WRITE)
                .context("register")
        };
        let (source, sink) = (register(&source)?, register(&sink)?);
        let address = &self
            .pd
            .address(self.route.address)
            .context("create an address")?;
        let cq = self.context.cq(false).context("create a CQ")?;
        let qp = self.pd.qp(abi::QPT_UD, &cq).context("create a QP")?;
        self.bring_up(
            &qp,
            0,
            [
                changes::PKEY_INDEX | changes::PORT | changes::QKEY,
                0,
                changes::SQ_PSN,
            ],
        )?;
        qp.receive(&sink).context("post")?;
        qp.send(
            abi::WR_SEND,
            &source,
            Target::Datagram {
                address,
                qp: qp.number(),
                qkey: QKEY,
            },
        )
        .context("post")?;
        complete(&cq, 2)?;
        arrived(&sink.memory[ROUTING_HEADER..])
    }

    fn connect(&self, qp: &Qp<'_>, peer: u32) -> Result<()> {
        use changes::*;
        self.bring_up(
            qp,
            peer,
            [
                PKEY_INDEX | PORT | ACCESS_FLAGS,
                AV | PATH_MTU | DEST_QPN | RQ_PSN | MAX_DEST_RD_ATOMIC | MIN_RNR_TIMER,
                TIMEOUT | RETRY_CNT | RNR_RETRY | SQ_PSN | MAX_QP_RD_ATOMIC,
            ],
        )
    }

    /// `steps` are what changes on the way to each state.
    fn bring_up(&self, qp: &Qp<'_>, peer: u32, steps: [i32; 3]) -> Result<()> {
        let mut attr = abi::QpAttr {
            path_mtu: self.route.mtu,
            qkey: QKEY,
            dest_qp_num: peer,
            qp_access_flags: abi::ACCESS_REMOTE_WRITE_AND_READ,
            ah_attr: self.route.address,
            max_rd_atomic: 1,
            max_dest_rd_atomic: 1,
            min_rnr_timer: 12,
            port_num: self.route.address.port_num,
            timeout: 20,
            retry_cnt: 7,
            rnr_retry: 7,
            ..Default::default()
        };
        for (name, step) in ["INIT", "RTR", "RTS"].into_iter().zip(steps) {
            attr.qp_state += 1;
            qp.modify(&mut attr, changes::STATE | step)
                .with_context(|| format!("move a QP to {name}"))?;
        }
        Ok(())
    }
}

fn complete(cq: &Cq<'_>, count: usize) -> Result<()> {
    for _ in 0..count {
        let status = next_status(cq)?;
        ensure!(status == 0, "a work request ended with status {status}");
    }
    Ok(())
}

fn next_status(cq: &Cq<'_>) -> Result<u32> {
    let started = Instant::now();
    loop {
        if let Some(status) = cq.poll()? {
            return Ok(status);
        }
        ensure!(started.elapsed() < PATIENCE, "no completion came");
        std::thread::yield_now();
    }
}

fn pattern(index: usize) -> u8 {
    (index % 251) as u8 + 1
}

fn filled(length: usize, byte: fn(usize) -> u8) -> Vec<AtomicU8> {
    (0..length)
        .map(|index| AtomicU8::new(byte(index)))
        .collect()
}

fn arrived(memory: &[AtomicU8]) -> Result<()> {
    let same = memory
        .iter()
        .enumerate()
        .all(|(index, byte)| byte.load(Ordering::Acquire) == pattern(index));
    ensure!(same, "the bytes that arrived are not those that were sent");
    Ok(())
}
