//! The libFuzzer target for the frames that carry requests out of a gVisor sandbox.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    fuzz_harness::tunnel(input);
});
