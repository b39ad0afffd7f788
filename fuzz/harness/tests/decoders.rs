//! Runs each fuzz target on a few thousand seeded inputs, so that every test run covers them.

use std::cell::Cell;

use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRunner};

/// Runs `target` on `cases` inputs, and asserts that more than a quarter get a request accepted.
fn run_seeded(cases: u32, target: fn(&[u8]) -> usize) {
    let mut runner = TestRunner::new(ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        ..ProptestConfig::default()
    });
    // A zero is always the well-formed choice.
    let inputs = prop::collection::vec(prop_oneof![Just(0), any::<u8>()], 0..400);
    let accepted = Cell::new(0);
    let outcome = runner.run(&inputs, |input| {
        accepted.set(accepted.get() + u32::from(target(&input) > 0));
        Ok(())
    });
    outcome.unwrap();
    let accepted = accepted.get();
    assert!(
        accepted > cases / 4,
        "only {accepted} of {cases} inputs got a request through"
    );
}

#[test]
fn ioctl() {
    run_seeded(5000, fuzz_harness::ioctl);
}

#[test]
fn write() {
    run_seeded(5000, fuzz_harness::write);
}

#[test]
fn tunnel() {
    run_seeded(5000, fuzz_harness::tunnel);
}

#[test]
fn cuse() {
    run_seeded(1000, fuzz_harness::cuse);
}

#[test]
fn rdma_cm() {
    run_seeded(5000, fuzz_harness::rdma_cm);
}

#[test]
fn broker() {
    run_seeded(2000, fuzz_harness::broker);
}

#[test]
fn mailbox() {
    run_seeded(2000, fuzz_harness::mailbox);
}
