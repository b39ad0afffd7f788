//! The libFuzzer target for the commands of the connection manager.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    fuzz_harness::rdma_cm(input);
});
