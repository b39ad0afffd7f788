//! Commands that the card must refuse, and input that must not crash it.

use std::time::Duration;

use super::driver::{Guest, PAGE, command, command_on, data_segment, page_of, remote_segment};
use crate::connectx::errors::Status;
use crate::connectx::field::{Field, fill};
use crate::connectx::formats::{operation, slot};
use crate::connectx::ifc::{
    any_in, cqc, create_cq_in, create_mkey_in, create_rmp_in, create_umem_in, mkc, opcode, qpc,
    rmpc, umem, wq,
};

#[test]
fn a_bad_command_has_a_status() {
    let mut guest = Guest::new(&[]);
    let (qp, cq) = (guest.sides[0].qp, guest.sides[0].cq.number);
    guest.expect_failure(0, &command_on(0xffff, 0), Status::UnknownCommand);
    guest.expect_failure(1, &command_on(opcode::DESTROY_QP, qp), Status::NoSuchObject);
    guest.expect_failure(0, &command_on(opcode::RST2INIT_QP, qp), Status::BadQpState);
    guest.expect_failure(0, &command_on(opcode::DESTROY_CQ, cq), Status::InUse);
    guest.expect_failure(
        0,
        &command_on(opcode::CREATE_QP, 0)[..16],
        Status::BadParameter,
    );
    let too_large = command(
        opcode::CREATE_CQ,
        &[],
        create_cq_in::CQ_CONTEXT,
        &[(cqc::LOG_CQ_SIZE, 20)],
    );
    guest.expect_failure(0, &too_large, Status::BadParameter);
}

#[test]
fn a_command_that_cannot_be_fetched_is_handed_back() {
    let mut guest = Guest::new(&[]);
    for (length, status) in [(100, 5), (u32::MAX.into(), 7)] {
        let mut entry = [0; 64];
        fill(
            &mut entry,
            &[
                (slot::INPUT_LENGTH, length),
                (slot::INPUT_MAILBOX, u64::MAX),
                (slot::OWNER, 1),
            ],
        );
        let entry = guest.submit(0, &entry);
        assert_eq!(
            (slot::STATUS.get(&entry), slot::OWNER.get(&entry)),
            (status, 0)
        );
    }
}

#[test]
fn a_umem_serves_its_own_context_within_its_size_and_outlives_its_users() {
    let mut guest = Guest::new(&[]);
    let [owner, other] =
        [(); 2].map(|()| guest.run(0, &command_on(opcode::CREATE_UCTX, 0)).unwrap());
    let pages = [(page_of(umem::MTT, 0), guest.new_page() | 3)];
    let create = command(
        opcode::CREATE_UMEM,
        &[(any_in::UID, owner)],
        create_umem_in::UMEM,
        &pages,
    );
    let (umem, pd) = (guest.run(0, &create[..56]).unwrap(), guest.sides[0].pd);
    let key = |uid, length| {
        let values = [
            (any_in::UID, uid),
            (create_mkey_in::MKEY_UMEM_VALID, 1),
            (create_mkey_in::MKEY_UMEM_ID, umem),
        ];
        let context = [(mkc::ACCESS_MODE_1_0, 1), (mkc::PD, pd), (mkc::LEN, length)];
        command(
            opcode::CREATE_MKEY,
            &values,
            create_mkey_in::MEMORY_KEY_MKEY_ENTRY,
            &context,
        )
    };
    guest.expect_failure(0, &key(other, PAGE), Status::NoSuchObject);
    guest.expect_failure(0, &key(owner, PAGE + 1), Status::BadParameter);
    let key = guest.run(0, &key(owner, PAGE)).unwrap();
    guest.expect_failure(0, &command_on(opcode::DESTROY_UMEM, umem), Status::InUse);
    guest
        .run(0, &command_on(opcode::DESTROY_MKEY, key))
        .unwrap();
    guest
        .run(0, &command_on(opcode::DESTROY_UMEM, umem))
        .unwrap();
}

/// A repeatable source of numbers: xorshift.
struct Random(u64);

impl Random {
    fn next(&mut self) -> u64 {
        self.0 ^= self.0 << 13;
        self.0 ^= self.0 >> 7;
        self.0 ^= self.0 << 17;
        self.0
    }

    fn below(&mut self, limit: usize) -> usize {
        usize::try_from(self.next() % limit as u64).unwrap()
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// A random run of bits within `size` bytes, and a value for it that is often an extreme.
    fn change(&mut self, size: usize) -> (Field, u64) {
        let (field, value) = (
            Field::new(self.below(8 * size), 1 + self.below(64)),
            self.next(),
        );
        (field, self.pick(&[0, u64::MAX, value]))
    }
}

/// Each round spoils a little of a working guest, so that its requests get past the first checks.
#[test]
fn spoiled_commands_keys_and_wqes_cause_no_panic() {
    let mut random = Random(1);
    for _ in 0..1000 {
        let mut guest = Guest::new(&[(qpc::ST, random.pick(&[0, 0, 1, 2])), (qpc::RLKY, 1)]);
        for _ in 0..4 {
            let card = random.below(2);
            let side = &guest.sides[card];
            let (pd, records, rings) = (side.pd, side.records, side.rings);
            let number = random.pick(&[side.qp, side.cq.number, side.eq.number, side.key >> 8]);
            let kind =
                random.pick(&[0x200, 0x300, 0x400, 0x500, 0x800, 0x90c, 0xa04]) + random.next() % 8;
            let queue = [
                (wq::PD, pd),
                (wq::DBR_ADDR, records),
                (page_of(wq::PAS, 0), rings),
            ];
            let mut spoiled = command(
                kind,
                &[(any_in::QPN, number)],
                rmpc::WQ.within(create_rmp_in::CTX),
                &queue,
            );
            fill(
                &mut spoiled[2..],
                &[random.change(0x120), random.change(0x120)],
            );
            let _ = guest.run(card, &spoiled[..16 + random.below(0x1f0)]);

            let field =
                random.pick(&[mkc::START_ADDR, mkc::LEN, mkc::LENGTH64, mkc::LOG_PAGE_SIZE]);
            guest.sides[card].key = guest.register(card, &[(field, random.change(1).1)]);
            let operations = [
                operation::SEND,
                operation::WRITE_IMMEDIATE,
                operation::READ,
                operation::FETCH_ADD,
                operation::UMR,
            ];
            let mut segments = vec![data_segment(guest.part(0, 0, 8)); random.below(12)];
            segments.insert(0, remote_segment(guest.part(1, 0, 8)));
            let size = 16 * segments.len();
            fill(segments.as_flattened_mut(), &[random.change(size)]);
            guest.post_receive(1, guest.part(1, 0, PAGE));
            guest.post(random.pick(&operations), &[random.change(64)], &segments);
            guest.store(
                card,
                random.next() % (16 * PAGE) / 32 * 32,
                &random.next().to_be_bytes(),
            );
            guest.wait(Duration::from_secs(1));
        }
    }
}
