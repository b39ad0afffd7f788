//! Tests when a new queue's file for asynchronous events is passed on to the kernel.

use proxycore::decode;
use proxycore::policy::Policy;

use crate::request::{FlatMemory, RequestBuilder, driver};

#[test]
fn the_file_is_left_out_only_while_the_context_has_no_other() {
    for method in ["METHOD_CQ_CREATE", "METHOD_SRQ_CREATE"] {
        let (header, memory) = RequestBuilder::named("rxe", method)
            .number("EVENT_FD", 7)
            .lay_out();
        let (memory, features) = (FlatMemory(memory), Policy::default().features);
        for has_one in [false, true] {
            let call =
                decode::ioctl(driver("rxe"), &features, &memory, 0, &header, has_one).unwrap();
            assert_eq!(
                call.args.iter().any(|arg| arg.attr.is_event_file),
                !has_one,
                "{method}"
            );
        }
    }
}
