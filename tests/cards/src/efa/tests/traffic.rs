//! WQEs between the two cards.

use super::driver::{ALL_RIGHTS, DEPTH, Driver, Endpoint, Memory, PAGE, QKEY, entry};
use crate::bus::Cards;
use crate::efa::errors::Syndrome;
use crate::efa::features::address_of;
use crate::efa::formats::operation::{READ, SEND, WRITE};
use crate::efa::formats::{
    Entry, answer, cqe, doorbell, eqe, get_stats, modify_qp, object, opcode, wqe,
};
use crate::efa::layout::{DOORBELL_BAR, UAR_SIZE};
use crate::efa::qp::{SRD, UD, state};
use crate::efa::region::{Access, Segment};
use crate::field::fill;

const OK: Option<u64> = Some(0);

fn failed(syndrome: Syndrome) -> Option<u64> {
    Some(syndrome as u64)
}

fn pattern() -> Vec<u8> {
    (1..=251).cycle().take(4096).collect()
}

/// A sender on the first card whose region holds the pattern, and a receiver on the second.
struct Pair {
    driver: Driver,
    sender: Endpoint,
    receiver: Endpoint,
    source: Memory,
    target: Memory,
}

impl Pair {
    fn new(kind: u64, rnr_retry: u64) -> Self {
        let mut driver = Driver::new();
        let [sender, receiver] = [0, 1].map(|card| driver.endpoint(card, kind, rnr_retry));
        let [source, target] =
            [&sender, &receiver].map(|owner| driver.region(owner, ALL_RIGHTS, 0));
        driver.fill_region(&source, &pattern());
        Self {
            driver,
            sender,
            receiver,
            source,
            target,
        }
    }

    fn wqe(&mut self, operation: u64, local: Segment, remote: Option<Segment>) -> Entry {
        self.driver
            .wqe(&self.sender, &self.receiver, operation, local, remote)
    }

    fn run(&mut self, operation: u64, local: Segment, remote: Option<Segment>) -> Option<u64> {
        let wqe = self.wqe(operation, local, remote);
        self.driver.run(&mut self.sender, &wqe)
    }

    fn send(&mut self, length: u64) -> Option<u64> {
        self.run(SEND, self.source.part(0, length), None)
    }

    fn post_receive(&mut self, length: u64) {
        self.driver
            .post_receive(&mut self.receiver, 0, &[self.target.part(0, length)]);
    }

    fn received(&mut self) -> Option<u64> {
        self.driver.status(&mut self.receiver)
    }

    fn arrived(&self) -> Vec<u8> {
        self.driver.contents(&self.target)
    }

    /// The first five counters of a type.
    fn counters(&mut self, card: usize, kind: u64) -> Vec<u64> {
        let answer = self
            .driver
            .command(card, opcode::GET_STATS, &[(get_stats::TYPE, kind)]);
        answer::BODY.bytes(&answer).as_chunks().0[..5]
            .iter()
            .copied()
            .map(u64::from_le_bytes)
            .collect()
    }
}

#[test]
fn sends_are_scattered_and_counted_while_the_queues_wrap() {
    let mut pair = Pair::new(SRD, 0);
    for id in 0..3 * DEPTH {
        let parts = [pair.target.part(0, 100), pair.target.part(100, PAGE - 100)];
        pair.driver.post_receive(&mut pair.receiver, id, &parts);
        assert_eq!(pair.send(PAGE), OK);
        let entry = pair.driver.poll(&mut pair.receiver).unwrap();
        assert_eq!(
            [cqe::ID, cqe::STATUS, cqe::LENGTH].map(|it| it.get(&entry)),
            [id, 0, PAGE]
        );
    }
    assert_eq!(pair.arrived(), pattern());
    assert_eq!(pair.counters(0, 0), [3 * DEPTH * PAGE, 3 * DEPTH, 0, 0, 0]);
    assert_eq!(pair.counters(1, 1), [0, 0, 3 * DEPTH * PAGE, 3 * DEPTH, 0]);
}

#[test]
fn a_completion_names_its_sender_by_handle_or_else_by_address() {
    let mut pair = Pair::new(SRD, 0);
    let exchange = |pair: &mut Pair| {
        pair.post_receive(8);
        assert_eq!(pair.send(8), OK);
        pair.driver.poll(&mut pair.receiver).unwrap()
    };
    let entry = exchange(&mut pair);
    assert_eq!(
        (cqe::AH.get(&entry), cqe::SOURCE_ADDRESS.bytes(&entry)),
        (0xffff, &address_of(1)[..])
    );
    let ah = pair.driver.address_handle(&pair.receiver, 0);
    assert_eq!(cqe::AH.get(&exchange(&mut pair)), ah);
}

#[test]
fn reads_and_writes_follow_each_form_of_page_list() {
    for indirections in 0..3 {
        let mut pair = Pair::new(SRD, 0);
        pair.target = pair.driver.region(&pair.receiver, ALL_RIGHTS, indirections);
        let (remote, copy) = (
            pair.target.part(0, PAGE),
            pair.driver.region(&pair.sender, ALL_RIGHTS, indirections),
        );
        assert_eq!(pair.run(WRITE, pair.source.part(0, PAGE), Some(remote)), OK);
        assert_eq!(pair.run(READ, copy.part(0, PAGE), Some(remote)), OK);
        assert_eq!(
            [pair.arrived(), pair.driver.contents(&copy)],
            [pattern(), pattern()]
        );
        assert_eq!(pair.received(), None);
    }
}

#[test]
fn a_remote_key_allows_only_its_own_pd_bytes_and_rights() {
    let mut pair = Pair::new(SRD, 0);
    let stranger = pair.driver.endpoint(1, SRD, 0);
    let foreign = pair.driver.region(&stranger, ALL_RIGHTS, 0).part(0, 8);
    let [readable, writable, freed] = [
        Access::RemoteRead as u64,
        Access::RemoteWrite as u64,
        ALL_RIGHTS,
    ]
    .map(|rights| pair.driver.region(&pair.receiver, rights, 0).part(0, 8));
    pair.driver
        .command(1, opcode::DEREG_MR, &[(object::LONG_IN, freed.key)]);
    let whole = pair.target.part(0, 8);
    for (operation, remote) in [
        (WRITE, foreign),
        (WRITE, readable),
        (READ, writable),
        (WRITE, freed),
        (WRITE, pair.target.part(PAGE - 7, 8)),
        (
            WRITE,
            Segment {
                address: whole.address - 1,
                ..whole
            },
        ),
    ] {
        assert_eq!(
            pair.run(operation, pair.source.part(0, 8), Some(remote)),
            failed(Syndrome::RemoteAccess)
        );
    }
    assert_eq!(pair.arrived(), [0; 4096]);
    assert_eq!(pair.counters(0, 3), [0, 0, 5, 0, 0]);
}

#[test]
fn a_wqe_must_name_its_own_memory_and_a_real_peer() {
    let mut pair = Pair::new(SRD, 0);
    let (read_only, remote) = (
        pair.driver.region(&pair.sender, 0, 0).part(0, 8),
        pair.target.part(0, 8),
    );
    assert_eq!(
        pair.run(READ, read_only, Some(remote)),
        failed(Syndrome::LocalKey)
    );
    assert_eq!(pair.send(PAGE + 1), failed(Syndrome::LocalKey));
    assert_eq!(pair.send(3 * PAGE), failed(Syndrome::LocalLength));
    let stranger = pair.driver.endpoint(0, SRD, 0);
    for (field, value, syndrome) in [
        (
            wqe::AH,
            pair.driver.address_handle(&stranger, 1),
            Syndrome::AddressHandle,
        ),
        (
            wqe::AH,
            pair.driver.address_handle(&pair.sender, 2),
            Syndrome::Unresponsive,
        ),
        (wqe::QP, pair.receiver.qpn + 1, Syndrome::RemoteQp),
        (wqe::QKEY, QKEY + 1, Syndrome::RemoteQp),
        (wqe::COUNT, 3, Syndrome::Unsupported),
        (wqe::OPERATION, 9, Syndrome::Unsupported),
    ] {
        let mut wqe = pair.wqe(SEND, read_only, None);
        field.set(&mut wqe, value);
        assert_eq!(pair.driver.run(&mut pair.sender, &wqe), failed(syndrome));
    }
}

#[test]
fn a_send_waits_for_a_receive_only_without_a_limit_on_retries() {
    assert_eq!(
        Pair::new(SRD, 3).send(8),
        failed(Syndrome::ReceiverNotReady)
    );
    let mut pair = Pair::new(SRD, 7);
    assert_eq!(pair.send(8), None);
    pair.post_receive(8);
    assert_eq!(
        (pair.driver.status(&mut pair.sender), pair.received()),
        (OK, OK)
    );
}

#[test]
fn a_datagram_follows_room_for_a_header_and_is_dropped_in_silence() {
    let mut pair = Pair::new(UD, 7);
    assert_eq!((pair.send(8), pair.counters(1, 0)[4]), (OK, 1));
    pair.post_receive(47);
    assert_eq!(
        (pair.send(8), pair.received()),
        (OK, failed(Syndrome::LocalLength))
    );
    pair.post_receive(48);
    assert_eq!((pair.send(8), pair.received()), (OK, OK));
    assert_eq!(pair.arrived()[40..48], pattern()[..8]);
    assert_eq!(
        pair.run(READ, pair.source.part(0, 8), Some(pair.target.part(0, 8))),
        failed(Syndrome::Unsupported)
    );
}

#[test]
fn the_error_state_flushes_both_queues() {
    let mut pair = Pair::new(SRD, 7);
    assert_eq!(pair.send(8), None);
    pair.driver
        .post_receive(&mut pair.sender, 0, &[pair.source.part(0, 8)]);
    let values = [
        (modify_qp::HANDLE, pair.sender.qpn),
        (modify_qp::SETS_STATE, 1),
        (modify_qp::STATE, state::ERROR),
    ];
    pair.driver.command(0, opcode::MODIFY_QP, &values);
    let flushed = failed(Syndrome::Flushed);
    assert_eq!(
        [(); 3].map(|()| pair.driver.status(&mut pair.sender)),
        [flushed, flushed, None]
    );
}

#[test]
fn a_doorbell_counts_only_on_its_own_uar() {
    let mut pair = Pair::new(SRD, 0);
    pair.post_receive(8);
    pair.sender.send_doorbell += UAR_SIZE;
    assert_eq!((pair.send(8), pair.received()), (None, None));
}

#[test]
fn arming_a_cq_gives_one_event_for_entries_that_are_not_polled() {
    let mut pair = Pair::new(SRD, 0);
    let arm = |pair: &mut Pair, polled| {
        let mut stored = entry(&[]);
        fill(
            &mut stored,
            &[(doorbell::ARMS, 1), (doorbell::COUNT, polled)],
        );
        pair.driver
            .store_bytes(1, DOORBELL_BAR, pair.receiver.cq_doorbell, &stored[..4]);
        pair.driver.network.take_interrupts(1) & 2 != 0
    };
    let exchange = |pair: &mut Pair| {
        pair.post_receive(8);
        pair.send(8);
        pair.driver.network.take_interrupts(1) & 2 != 0
    };
    assert!(!arm(&mut pair, 0));
    assert_eq!([exchange(&mut pair), exchange(&mut pair)], [true, false]);
    assert_eq!([arm(&mut pair, 1), arm(&mut pair, 2)], [true, false]);
    let event = pair
        .driver
        .memory
        .read(pair.receiver.event_queue, 16)
        .unwrap();
    assert_eq!([eqe::PHASE, eqe::CQ].map(|it| it.get(&event)), [1, 1]);
}
