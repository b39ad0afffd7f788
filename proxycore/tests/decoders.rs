//! The fuzz targets, on a few thousand seeded inputs each.

#[path = "../../fuzz/src/lib.rs"]
mod drive;

use std::cell::Cell;

use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRunner};

fn survives(cases: u32, target: fn(&[u8]) -> usize) {
    let mut runner = TestRunner::new(ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        ..ProptestConfig::default()
    });
    // A zero is always the well-formed choice.
    let inputs = prop::collection::vec(prop_oneof![Just(0), any::<u8>()], 0..400);
    let fruitful = Cell::new(0);
    let outcome = runner.run(&inputs, |input| {
        fruitful.set(fruitful.get() + u32::from(target(&input) > 0));
        Ok(())
    });
    outcome.unwrap();
    let fruitful = fruitful.get();
    assert!(
        fruitful > cases / 4,
        "only {fruitful} of {cases} inputs got a request through"
    );
}

#[test]
fn ioctl() {
    survives(5000, drive::ioctl);
}

#[test]
fn write() {
    survives(5000, drive::write);
}

#[test]
fn tunnel() {
    survives(5000, drive::tunnel);
}

#[test]
fn cuse() {
    survives(1000, drive::cuse);
}

#[test]
fn rdma_cm() {
    survives(5000, drive::rdma_cm);
}
