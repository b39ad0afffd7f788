//! The libFuzzer target for the CUSE server.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    fuzz_harness::cuse(input);
});
