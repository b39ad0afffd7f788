//! The libFuzzer target for verbs commands sent by `write`.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    fuzz_harness::write(input);
});
