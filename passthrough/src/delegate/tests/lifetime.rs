//! Tests that the broker cleans up however a delegate ends.

use broker::message::Request;
use common::task::pid;
use proxycore::{Failure, Need};
use rustix::process::{Signal, kill_process};
use test_support::wait_until;

use super::start_delegate;

#[test]
fn an_idle_task_ends_with_its_application() {
    let Some(started) = start_delegate() else {
        return;
    };
    started.application.kill();
    wait_until("the task dies", || started.task.is_dead());
}

#[test]
fn a_call_to_a_task_that_was_killed_is_left_to_another() {
    let Some(started) = start_delegate() else {
        return;
    };
    kill_process(pid(started.pid).unwrap(), Signal::KILL).unwrap();
    wait_until("the task dies", || started.task.is_dead());
    let closed = started
        .task
        .remote(None)
        .syscall(Request::Close { number: 9 });
    assert_eq!(closed, Err(Failure::Needs(Need::Delegate)));
    assert!(started.task.has_ended());
}

#[test]
fn no_zombie_is_left_although_the_application_never_waits_for_the_task() {
    let Some(started) = start_delegate() else {
        return;
    };
    let application = &started.application.task;
    wait_until("the seed is reaped", || {
        application.children() == [started.pid]
    });
    started.task.kill();
    assert!(started.task.is_dead());
    wait_until("the task is reaped", || application.children().is_empty());
    wait_until("the application sleeps again, untraced", || {
        let status = |field| application.status(field).unwrap();
        status("TracerPid") == "0" && status("State").starts_with('S')
    });
}
