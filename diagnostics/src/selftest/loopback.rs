//! The self-test's traffic checks. Each moves a known pattern from a port to itself on new queue pairs, and
//! verifies what arrived.

use std::sync::atomic::{AtomicU8, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::dma_buf::DmaBuf;
use super::memory::{Pages, filled, write_on_both_sides_of_a_fork};
use super::route::Route;
use super::verbs::ffi::{self, ACCESS_READ_WRITE, qp_mask};
use super::verbs::{Cq, DeviceContext, MemoryRegion, Pd, Qp, Target};

/// How long to wait for a completion or its event.
const COMPLETION_TIMEOUT: Duration = Duration::from_secs(20);
/// The Q_Key, which a datagram must carry to be accepted by the unreliable datagram (UD) queue pair. Its value is
/// arbitrary.
const QKEY: u32 = 0x1111;
/// The size in bytes of a message on a reliable connection (RC).
const RC_LENGTH: usize = 64 << 10;
/// The size in bytes of a datagram.
const UD_LENGTH: usize = 256;
/// The room for the global routing header, which precedes each received datagram.
const ROUTING_HEADER: usize = 40;

/// What the traffic checks share.
pub struct Loopback<'a> {
    /// The open device.
    pub context: &'a DeviceContext<'a>,
    /// The protection domain of every region and queue pair.
    pub pd: &'a Pd<'a>,
    /// The path from the port to itself.
    pub route: Route,
}

impl Loopback<'_> {
    /// Checks one send, RDMA write or RDMA read on a reliable connection, as `opcode` says. With `with_event`,
    /// the completion must also raise an event.
    pub fn rc_transfer(&self, opcode: u32, with_event: bool) -> Result<()> {
        let (source, sink) = (filled(RC_LENGTH, pattern), filled(RC_LENGTH, |_| 0));
        let (source, sink) = (self.register(&source)?, self.register(&sink)?);
        let cq = Cq::new(self.context, with_event).context("create a CQ")?;
        let (initiator, responder) = self.connection(&cq)?;
        let events = with_event.then(|| cq.arm()).transpose().context("arm")?;
        match opcode {
            ffi::WR_SEND => responder
                .receive(&sink)
                .and_then(|()| initiator.send(opcode, &source, Target::Peer)),
            ffi::WR_RDMA_WRITE => initiator.send(opcode, &source, Target::Memory(&sink)),
            _ => initiator.send(opcode, &sink, Target::Memory(&source)),
        }
        .context("post")?;
        if let Some(events) = events {
            let timeout = Timespec::try_from(COMPLETION_TIMEOUT)?;
            let ready = poll(&mut [PollFd::new(&events, PollFlags::IN)], Some(&timeout))?;
            ensure!(ready == 1, "no event came");
            cq.take_event().context("read the event")?;
        }
        // A send completes at both ends, and an RDMA read or write only at the initiator.
        expect_completions(&cq, if opcode == ffi::WR_SEND { 2 } else { 1 })?;
        expect_pattern(sink.memory)
    }

    /// Checks that the device reads what a parent wrote to registered memory after a fork. Under gVisor,
    /// copy-on-write would give the parent new pages while the device kept the old ones. The library that
    /// rdmaproxy preloads must prevent that.
    pub fn write_after_fork(&self) -> Result<()> {
        let (source, sink) = (filled(RC_LENGTH, |_| 0), filled(RC_LENGTH, |_| 0));
        let (source, sink) = (self.register(&source)?, self.register(&sink)?);
        write_on_both_sides_of_a_fork(source.memory, pattern)?;
        self.expect_write(&source, &sink)
    }

    /// Checks a write to a region with on-demand paging. Its pages are untouched, so the device must fault them in.
    pub fn write_on_demand(&self) -> Result<()> {
        let (source, pages) = (filled(RC_LENGTH, pattern), Pages::new(RC_LENGTH)?);
        let access = ACCESS_READ_WRITE | ffi::ACCESS_ON_DEMAND;
        let sink = self.pd.register(pages.bytes(), access);
        self.expect_write(&self.register(&source)?, &sink.context("register")?)
    }

    /// Checks a write to a real dma-buf, which is how a GPU's memory is registered.
    pub fn write_to_dma_buf(&self) -> Result<()> {
        let (source, buffer) = (filled(RC_LENGTH, pattern), DmaBuf::new(RC_LENGTH)?);
        let sink = self.pd.register_dma_buf(&buffer, ACCESS_READ_WRITE);
        self.expect_write(&self.register(&source)?, &sink.context("register")?)
    }

    /// Fails unless an RDMA write from `source`, which holds the test pattern, succeeds and puts that in `sink`.
    fn expect_write(&self, source: &MemoryRegion<'_>, sink: &MemoryRegion<'_>) -> Result<()> {
        let status = self.write(source, sink)?;
        ensure!(status == 0, "a work request ended with status {status}");
        expect_pattern(sink.memory)
    }

    /// Checks that a write to a region fails once its memory is unmapped. gVisor reuses unmapped pages even if
    /// they are pinned, so the proxy must have revoked the device's access to the region.
    pub fn write_after_unmap(&self) -> Result<()> {
        let (source, pages) = (filled(RC_LENGTH, pattern), Pages::new(RC_LENGTH)?);
        let (source, sink) = (self.register(&source)?, self.register(pages.bytes())?);
        ensure!(
            self.write(&source, &sink)? == 0,
            "the region took no write while it was mapped"
        );
        pages.replace();
        let status = self.write(&source, &sink)?;
        ensure!(
            status == ffi::WC_REMOTE_ACCESS_ERROR,
            "the write ended with status {status}, so the device may still reach the pages"
        );
        Ok(())
    }

    /// Registers `memory` for local and remote reads and writes.
    fn register<'b>(&'b self, memory: &'b [AtomicU8]) -> Result<MemoryRegion<'b>> {
        self.pd
            .register(memory, ACCESS_READ_WRITE)
            .context("register")
    }

    /// Does one RDMA write on a new connection, and returns its completion status, which is 0 for success.
    fn write(&self, source: &MemoryRegion<'_>, sink: &MemoryRegion<'_>) -> Result<u32> {
        let cq = Cq::new(self.context, false).context("create a CQ")?;
        let (initiator, _responder) = self.connection(&cq)?;
        initiator
            .send(ffi::WR_RDMA_WRITE, source, Target::Memory(sink))
            .context("post")?;
        next_status(&cq)
    }

    /// Creates two RC queue pairs, and connects them to each other.
    fn connection<'b>(&'b self, cq: &'b Cq<'b>) -> Result<(Qp<'b>, Qp<'b>)> {
        let qp = || Qp::new(self.pd, ffi::QPT_RC, cq).context("create a QP");
        let (initiator, responder) = (qp()?, qp()?);
        self.connect(&initiator, responder.number())?;
        self.connect(&responder, initiator.number())?;
        Ok((initiator, responder))
    }

    /// Whether the device has RC queue pairs. An EFA has none.
    pub fn has_rc(&self) -> bool {
        let made = Cq::new(self.context, false)
            .and_then(|cq| Qp::new(self.pd, ffi::QPT_RC, &cq).map(drop));
        !made.is_err_and(|error| error.raw_os_error() == Some(libc::EOPNOTSUPP))
    }

    /// Checks one datagram from a UD queue pair to itself. With `after_fork`, its bytes are written as in
    /// [`Self::write_after_fork`].
    pub fn ud_send(&self, after_fork: bool) -> Result<()> {
        let source = filled(UD_LENGTH, if after_fork { |_| 0 } else { pattern });
        let sink = filled(ROUTING_HEADER + UD_LENGTH, |_| 0);
        let (source, sink) = (
            self.register_locally(&source)?,
            self.register_locally(&sink)?,
        );
        if after_fork {
            write_on_both_sides_of_a_fork(source.memory, pattern)?;
        }
        let status = self.datagram(&source, &sink)?;
        ensure!(status == 0, "a work request ended with status {status}");
        expect_pattern(&sink.memory[ROUTING_HEADER..])
    }

    /// Checks the same as [`Self::write_after_unmap`], with a datagram.
    pub fn receive_after_unmap(&self) -> Result<()> {
        let (source, pages) = (
            filled(UD_LENGTH, pattern),
            Pages::new(ROUTING_HEADER + UD_LENGTH)?,
        );
        let (source, sink) = (
            self.register_locally(&source)?,
            self.register_locally(pages.bytes())?,
        );
        ensure!(
            self.datagram(&source, &sink)? == 0,
            "the region took no datagram while it was mapped"
        );
        pages.replace();
        ensure!(
            self.datagram(&source, &sink)? != 0,
            "the datagram arrived, so the device still reaches the pages"
        );
        Ok(())
    }

    /// Registers `memory` for sends and receives alone.
    fn register_locally<'b>(&'b self, memory: &'b [AtomicU8]) -> Result<MemoryRegion<'b>> {
        self.pd
            .register(memory, ffi::ACCESS_LOCAL_WRITE)
            .context("register")
    }

    /// Sends one datagram from a new UD queue pair to itself. Returns the status of the first completion that
    /// failed, or 0.
    fn datagram(&self, source: &MemoryRegion<'_>, sink: &MemoryRegion<'_>) -> Result<u32> {
        let address = &self
            .pd
            .address(self.route.address)
            .context("create an address")?;
        let cq = Cq::new(self.context, false).context("create a CQ")?;
        let qp = Qp::new(self.pd, ffi::QPT_UD, &cq).context("create a QP")?;
        let init = qp_mask::PKEY_INDEX | qp_mask::PORT | qp_mask::QKEY;
        // A UD queue pair has no peer, and needs no attribute to become ready to receive.
        self.move_to_rts(&qp, 0, [init, 0, qp_mask::SQ_PSN])?;
        qp.receive(sink).context("post")?;
        let target = Target::Datagram {
            address,
            qp: qp.number(),
            qkey: QKEY,
        };
        qp.send(ffi::WR_SEND, source, target).context("post")?;
        match next_status(&cq)? {
            0 => next_status(&cq),
            status => Ok(status),
        }
    }

    /// Connects an RC queue pair to the one numbered `peer`.
    fn connect(&self, qp: &Qp<'_>, peer: u32) -> Result<()> {
        use qp_mask::*;
        let init = PKEY_INDEX | PORT | ACCESS_FLAGS;
        let rtr = AV | PATH_MTU | DEST_QPN | RQ_PSN | MAX_DEST_RD_ATOMIC | MIN_RNR_TIMER;
        let rts = TIMEOUT | RETRY_CNT | RNR_RETRY | SQ_PSN | MAX_QP_RD_ATOMIC;
        self.move_to_rts(qp, peer, [init, rtr, rts])
    }

    /// Moves a new queue pair through the states INIT and RTR (ready to receive) to RTS (ready to send). `masks`
    /// select the attributes of those three transitions, in order.
    fn move_to_rts(&self, qp: &Qp<'_>, peer: u32, masks: [i32; 3]) -> Result<()> {
        let mut attr = ffi::QpAttr {
            path_mtu: self.route.mtu,
            qkey: QKEY,
            dest_qp_num: peer,
            qp_access_flags: ffi::ACCESS_REMOTE_WRITE_AND_READ,
            ah_attr: self.route.address,
            max_rd_atomic: 1,
            max_dest_rd_atomic: 1,
            // The times are encoded: 12 is 0.64 ms, and the timeout of 20 is 4.3 s. 7 retries are the most.
            min_rnr_timer: 12,
            port_num: self.route.address.port_num,
            timeout: 20,
            retry_cnt: 7,
            rnr_retry: 7,
            ..Default::default()
        };
        for (name, mask) in ["INIT", "RTR", "RTS"].into_iter().zip(masks) {
            attr.qp_state += 1;
            qp.modify(&mut attr, qp_mask::STATE | mask)
                .with_context(|| format!("move a QP to {name}"))?;
        }
        Ok(())
    }
}

/// Waits for `count` completions, which must all be successful.
fn expect_completions(cq: &Cq<'_>, count: usize) -> Result<()> {
    for _ in 0..count {
        let status = next_status(cq)?;
        ensure!(status == 0, "a work request ended with status {status}");
    }
    Ok(())
}

/// Polls until a completion arrives, and returns its status.
fn next_status(cq: &Cq<'_>) -> Result<u32> {
    let started = Instant::now();
    loop {
        if let Some(status) = cq.poll()? {
            return Ok(status);
        }
        ensure!(started.elapsed() < COMPLETION_TIMEOUT, "no completion came");
        std::thread::yield_now();
    }
}

/// Returns the test pattern's byte at `index`. It is never zero, and its period is a prime, so that a missing
/// or misplaced page shows.
fn pattern(index: usize) -> u8 {
    (index % 251 + 1).to_le_bytes()[0]
}

/// Fails unless `memory` holds the test pattern.
fn expect_pattern(memory: &[AtomicU8]) -> Result<()> {
    let bytes = memory.iter().map(|byte| byte.load(Ordering::Acquire));
    let same = bytes.eq((0..memory.len()).map(pattern));
    ensure!(same, "the bytes that arrived are not those that were sent");
    Ok(())
}
