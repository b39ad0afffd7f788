//! Registers and admin commands.

use super::driver::{Driver, PAGE, entry};
use crate::bus::Cards;
use crate::efa::bars::{CONTROL, READ_ADDRESS, READ_REQUEST, STATUS};
use crate::efa::errors::Status;
use crate::efa::formats::{command, object, opcode, reg_mr, register_read};
use crate::efa::layout::{DOORBELL_BAR, REGISTER_BAR, SEND_QUEUE_BAR, SEND_QUEUE_SIZE, UAR_SIZE};
use crate::efa::qp::SRD;

const BAD_PARAMETER: Result<Vec<u8>, u64> = Err(Status::BadParameter as u64);

#[test]
fn a_reset_shows_in_the_status_and_destroys_every_object() {
    let mut driver = Driver::new();
    let (endpoint, response) = (driver.endpoint(0, SRD, 0), driver.page());
    driver.store(0, REGISTER_BAR, READ_ADDRESS, response);
    for (control, status) in [(1, 0b1001), (0, 0b0001)] {
        driver.store(0, REGISTER_BAR, CONTROL, control);
        driver.store(0, REGISTER_BAR, READ_REQUEST, STATUS << 16 | 77);
        let response = driver.memory.read(response, 8).unwrap();
        assert_eq!(
            (response[0], register_read::VALUE.get(&response)),
            (77, status)
        );
    }
    assert!(driver.network.cards[0].qps.get(endpoint.qpn).is_err());
}

#[test]
fn a_command_interrupts_only_its_own_card() {
    let mut driver = Driver::new();
    assert_eq!(
        driver.try_command(1, 0x7f, entry(&[])),
        Err(Status::Unsupported as u64)
    );
    assert_eq!(
        [0, 1, 1].map(|card| driver.network.take_interrupts(card)),
        [0, 1, 0]
    );
}

#[test]
fn an_address_has_one_handle_until_its_last_user_is_gone() {
    let mut driver = Driver::new();
    let (one, other) = (driver.endpoint(0, SRD, 0), driver.endpoint(0, SRD, 0));
    let ah = driver.address_handle(&one, 1);
    assert_eq!(driver.address_handle(&one, 1), ah);
    assert_ne!(driver.address_handle(&other, 1), ah);
    let mut destroy = || {
        driver
            .try_command(0, opcode::DESTROY_AH, entry(&[(object::SHORT_IN, ah)]))
            .is_ok()
    };
    assert_eq!([destroy(), destroy(), destroy()], [true, true, false]);
}

#[test]
fn a_region_needs_its_pd_and_all_of_its_pages() {
    let mut driver = Driver::new();
    let pd = driver.create(0, opcode::ALLOC_PD, &[]);
    let mut register = |pd, pages, is_indirect| {
        let values = [
            (reg_mr::PD, pd),
            (reg_mr::LENGTH, pages * PAGE),
            (reg_mr::LOG_PAGE, 12),
            (command::IS_INDIRECT, is_indirect),
        ];
        driver.try_command(0, opcode::REG_MR, entry(&values))
    };
    assert!(register(pd, 4, 0).is_ok());
    assert_eq!(
        [
            register(pd + 1, 4, 0),
            register(pd, 5, 0),
            register(pd, 5, 1)
        ],
        [BAD_PARAMETER; 3]
    );
}

#[test]
fn random_commands_and_stores_cause_no_panic() {
    let mut state = 1_u64;
    let mut random = || {
        state = state
            .wrapping_mul(6_364_136_223_846_793_005)
            .wrapping_add(1);
        state >> 33
    };
    for _ in 0..2 {
        let mut driver = Driver::new();
        driver.endpoint(0, SRD, 0);
        for _ in 0..200 {
            // Mostly zeros and ones, which name real objects.
            let command = [(); 64].map(|()| {
                [0, 0, 0, 0, 1, random().to_le_bytes()[0]][usize::try_from(random() % 6).unwrap()]
            });
            driver.store(
                0,
                SEND_QUEUE_BAR,
                SEND_QUEUE_SIZE + random() % 300,
                random(),
            );
            driver.store(
                0,
                DOORBELL_BAR,
                random() % UAR_SIZE / 1024 * 1024 + 4,
                random() % 8,
            );
            let _ = driver.try_command(0, random() % 21, command);
        }
        for _ in 0..200 {
            driver.store(0, REGISTER_BAR, random() % 40 * 4, random() % 64);
        }
    }
}
