#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    drive::rdma_cm(input);
});
