//! The libFuzzer target for a node's mailbox.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    fuzz_harness::mailbox(input);
});
