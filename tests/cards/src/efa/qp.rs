//! Queue pairs. Both kinds are connectionless: each WQE names its peer.

use super::errors::Status;
use super::features::MAX_RECEIVE_SEGMENTS;
use super::formats::{ENTRY_SIZE, Entry, SEGMENT_SIZE, create_qp, modify_qp, queried_qp, receive};
use super::layout::SEND_QUEUE_SIZE;
use super::region::Segment;
use super::ring::{Ring, backlog};
use crate::errors::require;
use crate::field::fill;
use crate::memory::GuestMemory;

/// The type of a QP for unreliable datagrams.
pub const UD: u64 = 1;
/// The type of a QP for scalable reliable datagrams.
pub const SRD: u64 = 2;

/// The states that matter to the card: `enum efa_admin_qp_state`. The driver checks the transitions.
pub mod state {
    /// The QP's queues are empty.
    pub const RESET: u64 = 0;
    /// Ready to receive.
    pub const RTR: u64 = 2;
    /// Ready to send, and to receive.
    pub const RTS: u64 = 3;
    /// Every WQE is flushed.
    pub const ERROR: u64 = 6;
}

/// The number of retries that means no limit.
const FOR_EVER: u64 = 7;

/// A receive WQE.
#[derive(Default)]
pub struct Receive {
    /// The number by which its completion names it.
    pub id: u64,
    /// Where the message goes.
    pub segments: Vec<Segment>,
}

/// A queue pair.
pub struct Qp {
    /// [`UD`] or [`SRD`].
    pub kind: u64,
    /// Its protection domain.
    pub pd: u64,
    /// The UAR of its context.
    pub uar: u64,
    /// The CQ of its sends.
    pub send_cq: u64,
    /// The CQ of its receives.
    pub receive_cq: u64,
    /// One of [`state`].
    pub state: u64,
    /// The key that a peer's WQE must have.
    pub qkey: u64,
    /// The count that the send doorbell last gave.
    pub sends_rung: u64,
    /// The count that the receive doorbell last gave. It counts segments.
    pub receives_rung: u64,
    psn: u64,
    rnr_retry: u64,
    send_queue: Vec<Entry>,
    sends_done: u64,
    receive_queue: Option<Ring>,
}

impl Qp {
    /// The QP that a command describes.
    pub fn new(command: &[u8]) -> Result<Self, Status> {
        let [kind, depth, size] =
            [create_qp::TYPE, create_qp::SQ_DEPTH, create_qp::SQ_SIZE].map(|it| it.get(command));
        let fits = depth.is_power_of_two() && size == depth * ENTRY_SIZE && size <= SEND_QUEUE_SIZE;
        require(matches!(kind, UD | SRD) && fits, Status::BadParameter)?;
        let (address, segment_size) = (create_qp::RQ_ADDRESS.get(command), SEGMENT_SIZE.into());
        let receive_queue = match create_qp::RQ_SIZE.get(command) {
            0 => None,
            size => Some(Ring::new(address, size / segment_size, segment_size)?),
        };
        Ok(Self {
            kind,
            pd: create_qp::PD.get(command),
            uar: create_qp::UAR.get(command),
            send_cq: create_qp::SEND_CQ.get(command),
            receive_cq: create_qp::RECV_CQ.get(command),
            state: state::RESET,
            qkey: 0,
            sends_rung: 0,
            receives_rung: 0,
            psn: 0,
            rnr_retry: FOR_EVER,
            send_queue: (0..depth).map(|_| [0; 64]).collect(),
            sends_done: 0,
            receive_queue,
        })
    }

    /// Changes what a command names.
    pub fn modify(&mut self, command: &[u8]) {
        for (is_named, field, value) in [
            (modify_qp::SETS_STATE, modify_qp::STATE, &mut self.state),
            (modify_qp::SETS_QKEY, modify_qp::QKEY, &mut self.qkey),
            (modify_qp::SETS_PSN, modify_qp::PSN, &mut self.psn),
            (
                modify_qp::SETS_RNR_RETRY,
                modify_qp::RNR_RETRY,
                &mut self.rnr_retry,
            ),
        ] {
            if is_named.is_set(command) {
                *value = field.get(command);
            }
        }
        if self.state == state::RESET {
            (self.sends_rung, self.sends_done, self.receives_rung) = (0, 0, 0);
            if let Some(queue) = &mut self.receive_queue {
                queue.count = 0;
            }
        }
    }

    /// Fills in the answer to a query.
    pub fn describe(&self, answer: &mut Entry) {
        let values = [
            (queried_qp::STATE, self.state),
            (queried_qp::QKEY, self.qkey),
            (queried_qp::PSN, self.psn),
            (queried_qp::RNR_RETRY, self.rnr_retry),
        ];
        fill(answer, &values);
    }

    /// Whether a send waits for its peer to post a receive. With a limit on retries, it fails at once.
    pub fn waits_for_receives(&self) -> bool {
        self.rnr_retry == FOR_EVER
    }

    /// Takes a store to the send queue.
    pub fn store(&mut self, offset: u64, data: &[u8]) {
        let queue = self.send_queue.as_flattened_mut();
        let place = usize::try_from(offset)
            .ok()
            .and_then(|offset| queue.get_mut(offset..)?.get_mut(..data.len()));
        if let Some(place) = place {
            place.copy_from_slice(data);
        }
    }

    /// The oldest send WQE that is not finished, if the state lets the card work on it.
    pub fn next_send(&self) -> Option<Entry> {
        let is_due = matches!(self.state, state::RTS | state::ERROR)
            && backlog(self.sends_rung, self.sends_done) != 0;
        let index = usize::try_from(self.sends_done).ok().filter(|_| is_due)?;
        Some(self.send_queue[index % self.send_queue.len()])
    }

    /// Moves past that WQE.
    pub fn finish_send(&mut self) {
        self.sends_done += 1;
    }

    /// Takes the oldest receive WQE.
    pub fn take_receive(&mut self, memory: &GuestMemory) -> Option<Receive> {
        let (queue, mut taken) = (self.receive_queue.as_mut()?, Receive::default());
        for _ in 0..backlog(self.receives_rung, queue.count).min(MAX_RECEIVE_SEGMENTS) {
            let entry = queue.take(memory).ok()?;
            let [id, key, address, length] =
                [receive::ID, receive::KEY, receive::ADDRESS, receive::LENGTH]
                    .map(|it| it.get(&entry));
            taken.id = id;
            taken.segments.push(Segment {
                key,
                address,
                length,
            });
            if receive::IS_LAST.is_set(&entry) {
                return Some(taken);
            }
        }
        None
    }
}
