//! Tests what happens when no descriptor is free. That affects the whole process, so this file has one test.

use grants::holders::Process;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

#[test]
fn a_process_that_cannot_be_watched_has_not_ended() {
    let process = Process::of(std::process::id()).unwrap();
    let limit = getrlimit(Resource::Nofile);
    let none_free = Rlimit {
        current: Some(0),
        ..limit
    };
    setrlimit(Resource::Nofile, none_free).unwrap();
    let is_running = process.is_running();
    setrlimit(Resource::Nofile, limit).unwrap();
    assert!(is_running);
}
