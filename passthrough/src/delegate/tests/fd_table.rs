//! Tests that the parser's model of a delegate's descriptors agrees with the kernel's table.

use std::os::fd::AsFd;
use std::path::Path;

use broker::message::Request;
use proxycore::{Errno, Failure};

use super::{new_table, start_delegate};
use crate::delegate::DelegatedFile;

fn new_file() -> DelegatedFile {
    DelegatedFile::new(std::fs::File::open("/dev/null").unwrap().into())
}

/// The pool takes a stale descriptor in a ringer to mean that its file was closed. It then kills the ringer, and
/// rings no pending doorbell. A ringer that reuses a window makes no other step that would close one.
#[test]
fn a_new_table_is_not_stale_until_its_file_is_closed() {
    let Some(started) = start_delegate() else {
        return;
    };
    let task = started.task.remote(None);
    let ((mut table, _), mut file) = (new_table(task), new_file());
    let number = table.keep(task, &file).unwrap();
    let link = format!("/proc/{}/fd/{number}", started.pid);
    let is_in_task = || std::fs::read_link(&link).is_ok_and(|path| path == Path::new("/dev/null"));
    assert!(!table.has_stale());
    assert_eq!(table.keep(task, &file), Ok(number));
    table.mark_paging(&file);
    assert!(is_in_task() && file.is_held_by_a_delegate() && table.has_paging_regions());

    file.mark_closed();
    assert!(table.has_stale() && !table.has_paging_regions());
    table.close_stale(task).unwrap();
    assert!(!is_in_task() && !file.is_held_by_a_delegate() && !table.has_stale());
}

#[test]
fn a_descriptor_that_arrives_under_another_number_ends_the_task() {
    let Some(started) = start_delegate() else {
        return;
    };
    let task = started.task.remote(None);
    let (mut table, scratch) = new_table(task);
    // This takes the number that the table expects next.
    task.ask(
        Request::Give { scratch, number: 1 },
        Some(new_file().as_fd()),
    )
    .unwrap();
    let result = table.keep(task, &new_file());
    assert!(matches!(result, Err(Failure::Refused(refusal)) if refusal.errno == Errno::EPERM));
    test_support::wait_until("the task dies", || started.task.is_dead());
}
