//! Messages between two QPs, their checks, and their completions.

use std::time::Duration;

use super::driver::{
    Guest, PAGE, SLOTS, Values, command, command_on, data_segment, page_of, remote_segment, segment,
};
use crate::bus::Cards;
use crate::connectx::errors::Syndrome;
use crate::connectx::field::fill;
use crate::connectx::formats::operation::{FETCH_ADD, NOP, READ, SEND, UMR, WRITE};
use crate::connectx::formats::{Event, arm, atomic, control, srq_link, umr};
use crate::connectx::ifc::{
    ads, any_in, create_qp_in, create_rmp_in, create_umem_in, mkc, opcode, qpc, rmpc, umem, wq,
};
use crate::connectx::key::Keyed;
use crate::connectx::qp::path;
use crate::connectx::registers;

const NOTHING: [u64; 0] = [];
const FLUSHED: u64 = Syndrome::Flushed as u64;

fn send(guest: &mut Guest, values: Values) {
    guest.post(SEND, values, &[data_segment(guest.part(0, 0, 8))]);
}

/// The syndromes with which an operation on 8 bytes at `remote` ends.
fn access(guest: &mut Guest, operation: u64, remote: Keyed) -> Vec<u64> {
    let operands = (operation == FETCH_ADD).then(|| segment(&[(atomic::SWAP_OR_ADD, 2)]));
    let segments = [
        Some(remote_segment(remote)),
        operands,
        Some(data_segment(guest.part(0, 0, 8))),
    ];
    guest.post(
        operation,
        &[],
        &segments.into_iter().flatten().collect::<Vec<_>>(),
    );
    guest.completions(0)
}

#[test]
fn a_send_follows_the_lists_of_pages_round_the_rings() {
    let mut guest = Guest::new(&[]);
    for round in 0..3 * SLOTS {
        let [first, second] = guest.sides[0].pages;
        guest.memory.write(first + PAGE - 2, b"ab").unwrap();
        guest.memory.write(second, &round.to_le_bytes()).unwrap();
        guest.post_receive(1, guest.part(1, PAGE - 1, 100));
        guest.post(SEND, &[], &[data_segment(guest.part(0, PAGE - 2, 10))]);
        assert_eq!([guest.completions(0), guest.completions(1)], [[0], [0]]);
        let [first, second] = guest.sides[1].pages;
        assert_eq!(guest.memory.read(first + PAGE - 1, 1).unwrap(), b"a");
        assert_eq!(
            guest.memory.read(second, 9).unwrap(),
            [&b"b"[..], &round.to_le_bytes()].concat()
        );
    }
}

#[test]
fn an_atomic_gives_the_old_value() {
    let mut guest = Guest::new(&[]);
    let (local, remote) = (guest.sides[0].pages[0], guest.sides[1].pages[0]);
    guest.memory.write(remote, &u64::MAX.to_le_bytes()).unwrap();
    let target = guest.part(1, 0, 8);
    assert_eq!(access(&mut guest, FETCH_ADD, target), [0]);
    assert_eq!(guest.memory.read(local, 8).unwrap(), u64::MAX.to_le_bytes());
    assert_eq!(guest.memory.read(remote, 8).unwrap(), 1_u64.to_le_bytes());
}

#[test]
fn each_remote_right_allows_its_operation_and_no_other() {
    let rights = [
        (WRITE, mkc::RW, qpc::RWE),
        (READ, mkc::RR, qpc::RRE),
        (FETCH_ADD, mkc::A, qpc::RAE),
    ];
    for (denied, of_key, of_qp) in rights {
        for (operation, ..) in rights {
            let expected = |syndrome| {
                [if operation == denied {
                    syndrome as u64
                } else {
                    0
                }]
            };
            let mut guest = Guest::new(&[]);
            let target = Keyed {
                key: guest.register(1, &[(of_key, 0)]),
                ..guest.part(1, 0, 8)
            };
            assert_eq!(
                access(&mut guest, operation, target),
                expected(Syndrome::RemoteAccess)
            );
            let mut guest = Guest::new(&[(of_qp, 0)]);
            let target = guest.part(1, 0, 8);
            assert_eq!(
                access(&mut guest, operation, target),
                expected(Syndrome::RemoteInvalidRequest)
            );
        }
    }
}

#[test]
fn a_wrong_remote_key_fails_both_qps() {
    let spoilers: [fn(&mut Guest, &mut Keyed); 7] = [
        |_, target| target.key ^= 1,
        |_, target| target.address -= 1,
        |_, target| target.address += 2 * PAGE - 7,
        |_, target| target.address = u64::MAX,
        |guest, target| target.key = guest.sides[0].key,
        |guest, target| target.key = guest.register(1, &[(mkc::FREE, 1)]),
        |guest, target| {
            let pd = guest.run(1, &command_on(opcode::ALLOC_PD, 0)).unwrap();
            target.key = guest.register(1, &[(mkc::PD, pd)]);
        },
    ];
    for spoil in spoilers {
        let mut guest = Guest::new(&[]);
        let mut target = guest.part(1, 0, 8);
        guest.post_receive(1, target);
        spoil(&mut guest, &mut target);
        assert_eq!(
            access(&mut guest, WRITE, target),
            [Syndrome::RemoteAccess as u64]
        );
        assert_eq!(guest.events(1), [Event::AccessError as u64]);
        send(&mut guest, &[(control::SIGNALED, 0)]);
        assert_eq!(
            [guest.completions(0), guest.completions(1)],
            [[FLUSHED], [FLUSHED]]
        );
    }
}

#[test]
fn a_receive_that_is_posted_after_an_error_is_flushed() {
    let mut guest = Guest::new(&[]);
    guest
        .run(1, &command_on(opcode::TO_ERR_QP, guest.sides[1].qp))
        .unwrap();
    guest.post_receive(1, guest.part(1, 0, 8));
    guest.wait(Duration::ZERO);
    assert_eq!(guest.completions(1), [FLUSHED]);
    guest
        .run(1, &command_on(opcode::DESTROY_QP, guest.sides[1].qp))
        .unwrap();
    guest.wait(Duration::ZERO);
    assert!(!guest.fabric.is_waiting());
}

#[test]
fn a_qp_that_is_reset_while_it_waits_ignores_its_old_doorbell_record() {
    let mut guest = Guest::new(&[]);
    for _ in 0..2 * SLOTS {
        guest.post(NOP, &[(control::SIGNALED, 0)], &[]);
    }
    for step in [opcode::TO_ERR_QP, opcode::TO_RST_QP, opcode::RST2INIT_QP] {
        guest.run(0, &command_on(step, guest.sides[0].qp)).unwrap();
        guest.wait(Duration::ZERO);
    }
    assert_eq!(guest.events(0), NOTHING);
}

#[test]
fn the_first_message_to_a_qp_that_cannot_send_yet_is_announced() {
    let mut guest = Guest::new(&[]);
    let qp = [(any_in::QPN, guest.sides[1].qp)];
    let context = [
        (qpc::REMOTE_QPN, guest.sides[0].qp),
        (path(ads::RLID), 1),
        (qpc::RWE, 1),
    ];
    for step in [opcode::TO_RST_QP, opcode::RST2INIT_QP, opcode::INIT2RTR_QP] {
        guest
            .run(1, &command(step, &qp, create_qp_in::QPC, &context))
            .unwrap();
    }
    let target = guest.part(1, 0, 8);
    assert_eq!(
        [(); 2].map(|()| access(&mut guest, WRITE, target)),
        [[0], [0]]
    );
    assert_eq!(guest.events(1), [Event::Established as u64]);
}

#[test]
fn an_srq_in_a_umem_gives_its_wqes_in_the_order_of_their_links() {
    let mut guest = Guest::new(&[]);
    let (page, owner) = (
        guest.new_page(),
        guest.run(1, &command_on(opcode::CREATE_UCTX, 0)).unwrap(),
    );
    let (uid, pages) = ([(any_in::UID, owner)], [(page_of(umem::MTT, 0), page | 3)]);
    let umem = guest
        .run(
            1,
            &command(opcode::CREATE_UMEM, &uid, create_umem_in::UMEM, &pages),
        )
        .unwrap();
    let queue = [
        (wq::PD, guest.sides[1].pd),
        (wq::LOG_WQ_SZ, 2),
        (wq::LOG_WQ_STRIDE, 5),
        (wq::LWM, 1),
        (wq::WQ_UMEM_VALID, 1),
        (wq::WQ_UMEM_ID, umem),
        (wq::WQ_UMEM_OFFSET, 64),
        (wq::DBR_UMEM_VALID, 1),
        (wq::DBR_UMEM_ID, umem),
    ];
    let create = command(
        opcode::CREATE_RMP,
        &uid,
        rmpc::WQ.within(create_rmp_in::CTX),
        &queue,
    );
    let srq = guest.run(1, &create).unwrap();
    guest.replace_qp(1, &[(qpc::RQ_TYPE, 1), (qpc::SRQN_RMPN_XRQN, srq)]);
    guest.replace_qp(0, &[]);
    guest.connect(&[]);

    for index in [0, 3] {
        let wqe = [
            segment(&[(srq_link::NEXT, 3)]),
            data_segment(guest.part(1, index, 1)),
        ];
        guest
            .memory
            .write(page + 64 + 32 * index, wqe.as_flattened())
            .unwrap();
    }
    guest.memory.write(page, &2_u32.to_be_bytes()).unwrap();
    guest.memory.write(guest.sides[0].pages[0], b"ab").unwrap();
    for (offset, events) in [(0, &[][..]), (1, &[Event::SrqLimit as u64])] {
        guest.post(SEND, &[], &[data_segment(guest.part(0, offset, 1))]);
        assert_eq!(guest.events(1), events);
    }
    assert_eq!(
        guest.memory.read(guest.sides[1].pages[0], 4).unwrap(),
        b"a\0\0b"
    );
}

#[test]
fn a_send_waits_for_a_receive_as_long_as_its_qp_says() {
    let mut guest = Guest::new(&[(qpc::RNR_RETRY, 7)]);
    send(&mut guest, &[]);
    guest.wait(Duration::from_secs(1000));
    assert_eq!(guest.completions(0), NOTHING);
    guest.post_receive(1, guest.part(1, 0, 8));
    guest.wait(Duration::ZERO);
    assert_eq!(guest.completions(0), [0]);

    // Code 12 is 640 µs.
    let mut guest = Guest::new(&[(qpc::RNR_RETRY, 2), (qpc::MIN_RNR_NAK, 12)]);
    send(&mut guest, &[]);
    guest.wait(Duration::from_micros(1279));
    assert_eq!(guest.completions(0), NOTHING);
    guest.wait(Duration::from_micros(1));
    assert_eq!(guest.completions(0), [Syndrome::RnrRetryExceeded as u64]);
}

#[test]
fn a_silent_peer_exhausts_the_retries() {
    let mut guest = Guest::new(&[
        (path(ads::ACK_TIMEOUT), 14),
        (qpc::RETRY_COUNT, 7),
        (path(ads::RLID), 9),
    ]);
    send(&mut guest, &[]);
    send(&mut guest, &[]);
    guest.wait(Duration::from_millis(536));
    assert_eq!(guest.completions(0), NOTHING);
    guest.wait(Duration::from_millis(1));
    assert_eq!(
        guest.completions(0),
        [Syndrome::RetryExceeded as u64, FLUSHED]
    );
}

#[test]
fn a_doorbell_counts_only_on_its_own_uar() {
    let mut guest = Guest::new(&[]);
    let (doorbell, own) = (guest.enqueue(NOP, &[], &[]), guest.sides[0].uar);
    for (uar, expected) in [(own + 1, &[][..]), (own, &[0])] {
        guest.store(0, uar * PAGE + registers::SEND_DOORBELLS, &doorbell);
        assert_eq!(guest.completions(0), expected);
    }
}

#[test]
fn a_malformed_wqe_fails() {
    for (operation, size) in [(0x7f, 1), (NOP, 0), (NOP, 5), (UMR, 1)] {
        let mut guest = Guest::new(&[]);
        guest.post(operation, &[(control::SEGMENTS, size)], &[]);
        assert_eq!(guest.completions(0), [Syndrome::LocalOperation as u64]);
    }
}

#[test]
fn an_armed_cq_raises_one_event() {
    let mut guest = Guest::new(&[]);
    let arm = |guest: &mut Guest, values: Values| {
        let doorbell = segment(&[&[(arm::CQ, guest.sides[1].cq.number)], values].concat());
        guest.store(
            1,
            guest.sides[1].uar * PAGE + registers::ARM_DOORBELL,
            &doorbell[..8],
        );
        guest.events(1).len()
    };
    let deliver = |guest: &mut Guest, solicited| {
        guest.post_receive(1, guest.part(1, 0, 8));
        send(guest, &[(control::SOLICITED, solicited)]);
        guest.events(1).len()
    };
    assert_eq!(arm(&mut guest, &[(arm::SOLICITED_ONLY, 1)]), 0);
    assert_eq!(
        [0, 1, 1].map(|solicited| deliver(&mut guest, solicited)),
        [0, 1, 0]
    );
    assert_eq!(guest.fabric.take_interrupts(1), 1 << 3);
    assert_eq!(
        arm(&mut guest, &[(arm::SEQUENCE, 0)]),
        0,
        "the first event has not been taken"
    );
    assert_eq!(
        arm(&mut guest, &[(arm::SEQUENCE, 1), (arm::CONSUMED, 2)]),
        1,
        "one completion is unread"
    );
    assert_eq!(
        arm(&mut guest, &[(arm::SEQUENCE, 2), (arm::CONSUMED, 3)]),
        0
    );
    assert_eq!(deliver(&mut guest, 0), 1);
}

#[test]
fn a_full_cq_fails_and_keeps_its_entries() {
    let mut guest = Guest::new(&[]);
    for _ in 0..SLOTS + 2 {
        guest.post(NOP, &[], &[]);
    }
    assert_eq!(guest.events(0), [Event::CqError as u64]);
    assert_eq!(guest.completions(0).len() as u64, SLOTS);
}

#[test]
fn the_kernel_can_revoke_a_key_and_give_it_other_pages() {
    let mut guest = Guest::new(&[(qpc::RLKY, 1)]);
    let modify = |guest: &mut Guest, key, values: Values, pages: &[u64]| {
        let mut request = vec![0; 112];
        fill(
            &mut request,
            &[
                (umr::IS_INLINE, 1),
                (umr::MASK, 1 << 29),
                (umr::OCTOWORDS, pages.len() as u64 / 2),
            ],
        );
        fill(&mut request, values);
        request.extend(pages.iter().flat_map(|page| page.to_be_bytes()));
        guest.post(UMR, &[(control::IMMEDIATE, key)], request.as_chunks().0);
        guest.completions(0)
    };
    let (key, page, target) = (guest.sides[0].key, guest.new_page(), guest.part(1, 0, 8));
    guest.memory.write(page, b"replaced").unwrap();
    assert_eq!(
        modify(&mut guest, key, &[(mkc::FREE.within(umr::CONTEXT), 1)], &[]),
        [0]
    );
    assert_eq!(
        modify(&mut guest, key, &[(umr::MUST_BE_FREE, 1)], &[page | 1, 0]),
        [0]
    );
    assert_eq!(access(&mut guest, WRITE, target), [0]);
    assert_eq!(
        guest.memory.read(guest.sides[1].pages[0], 8).unwrap(),
        b"replaced"
    );
    assert_eq!(
        access(&mut guest, READ, target),
        [Syndrome::LocalProtection as u64],
        "the page is read-only"
    );

    for (values, pages) in [
        (&[(umr::MUST_BE_FREE, 1)][..], &[][..]),
        (&[(umr::HAS_OFFSET, 1), (umr::OFFSET_LOW, 4)], &[0, 0]),
    ] {
        let mut guest = Guest::new(&[(qpc::RLKY, 1)]);
        assert_eq!(
            modify(&mut guest, key, values, pages),
            [Syndrome::Bind as u64]
        );
    }
}
