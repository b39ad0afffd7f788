//! The libFuzzer target for the broker's decoder.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    fuzz_harness::broker(input);
});
