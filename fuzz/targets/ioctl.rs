//! The libFuzzer target for verbs requests sent by `ioctl`.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    fuzz_harness::ioctl(input);
});
