//! Tests of what a delegate in its sealed loop does, and of what it cannot be made to do.

use std::fs::File;
use std::os::fd::AsFd;
use std::sync::Arc;

use broker::command;
use broker::message::Request;
use common::task::{Task, pid};
use proxycore::{Errno, Failure, Need};
use rustix::process::{Signal, kill_process};
use test_support::{report_skip, wait_until};

use super::{Started, new_table, start_delegate};
use crate::delegate::fd_table::FdTable;
use crate::delegate::sealed_loop::SealedLoop;
use crate::delegate::{DelegatedFile, Window, WindowGuard};
use crate::has_mseal;

/// Starts a delegate with a window, and asks for its loop with the code at the address that `code` picks.
fn start_with(code: impl FnOnce(&Window) -> u64) -> Option<(Started, FdTable)> {
    if !has_mseal() {
        report_skip("this kernel has no mseal");
        return None;
    }
    let mut started = start_delegate()?;
    let task = started.task.remote(None);
    let (mut table, command) = new_table(task);
    let window = Window::new(
        task,
        &mut started.maps,
        &mut table,
        command,
        WindowGuard::Mseal,
    )
    .unwrap();
    let scratch = window.boundary();
    SealedLoop::prepare(&window.commands, scratch);
    let request = Request::StartLoop {
        code: code(&window),
        command,
        scratch,
    };
    if let Some(sealed_loop) = SealedLoop::new(
        Arc::clone(&window.commands),
        command,
        task.ask(request, None).unwrap(),
    ) {
        started.task.sealed_loop.get_or_init(|| sealed_loop);
        table.add_loop();
    }
    Some((started, table))
}

fn start_loop() -> Option<(Started, FdTable)> {
    start_with(|_| 0).inspect(|(started, _)| assert!(started.task.remote(None).runs_loop()))
}

/// Makes a request that stands for a system call. On a busy machine a loop can be found asleep, and so be taken as
/// frozen.
fn syscall(started: &Started, request: Request) -> Result<u64, Errno> {
    loop {
        match started.task.remote(None).syscall(request) {
            Err(Failure::Needs(Need::Later)) => {}
            result => return result.unwrap(),
        }
    }
}

fn lend_null(started: &Started, table: &mut FdTable) -> u32 {
    (table.lend(
        started.task.remote(None),
        File::open("/dev/null").unwrap().as_fd(),
    ))
    .unwrap()
}

fn is_open(started: &Started, number: u32) -> bool {
    std::fs::read_link(format!("/proc/{}/fd/{number}", started.pid)).is_ok()
}

fn stop(started: &Started) {
    let task = Task::open(test_support::procfs(), started.pid).unwrap();
    kill_process(pid(started.pid).unwrap(), Signal::STOP).unwrap();
    wait_until("the task stops", || {
        task.status("State").unwrap().starts_with('t')
    });
}

#[test]
fn the_loop_takes_descriptors_and_reports_each_result() {
    let Some((started, mut table)) = start_loop() else {
        return;
    };
    let number = lend_null(&started, &mut table);
    assert_eq!(number, command::DONE + 1);
    let verbs = |number| {
        syscall(
            &started,
            Request::Verbs {
                task: 0,
                number,
                request: 0,
            },
        )
    };
    for _ in 0..300 {
        assert_eq!(verbs(number), Err(Errno(libc::ENOTTY)));
        assert_eq!(verbs(99), Err(Errno::EBADF));
    }
    assert_eq!(syscall(&started, Request::Close { number }), Ok(0));
    assert!(!is_open(&started, number));
}

#[test]
fn no_command_closes_the_loops_own_descriptors_or_maps_code() {
    let Some((started, _)) = start_loop() else {
        return;
    };
    for number in 0..=command::DONE {
        assert_eq!(
            syscall(&started, Request::Close { number }),
            Err(Errno::EBADF)
        );
        assert!(is_open(&started, number));
    }
    let request = Request::Map {
        task: 0,
        address: 0,
        len: 1,
        protection: u32::MAX,
        flags: (libc::MAP_SHARED | libc::MAP_ANONYMOUS).cast_unsigned(),
        number: u32::MAX,
        offset: 0,
    };
    let start = format!("{:x}-", syscall(&started, request).unwrap());
    let maps = std::fs::read_to_string(format!("/proc/{}/maps", started.pid)).unwrap();
    assert!(
        maps.lines()
            .any(|line| line.starts_with(&start) && line.contains(" rw-s ")),
        "{maps}"
    );
}

#[test]
fn a_descriptor_under_a_number_that_was_taken_ends_the_task() {
    let Some((started, mut table)) = start_loop() else {
        return;
    };
    let request = Request::Give {
        scratch: 0,
        number: lend_null(&started, &mut table),
    };
    let given =
        (started.task.remote(None)).ask(request, Some(File::open("/dev/zero").unwrap().as_fd()));
    assert!(matches!(given, Err(Failure::Refused(refusal)) if refusal.errno == Errno::EPERM));
    wait_until("the task dies", || started.task.is_dead());
}

#[test]
fn the_broker_steps_no_task_that_runs_its_loop() {
    let Some((started, _)) = start_loop() else {
        return;
    };
    let stepped = started
        .task
        .remote(None)
        .syscall(Request::Seal { address: 0, len: 0 });
    assert!(matches!(stepped, Err(Failure::Refused(refusal)) if refusal.errno == Errno::EINVAL));
}

#[test]
fn other_memory_does_not_pass_for_the_code() {
    for place in [Window::address, Window::boundary] {
        let Some((started, mut table)) = start_with(place) else {
            return;
        };
        assert!(!started.task.remote(None).runs_loop());
        assert_eq!(lend_null(&started, &mut table), command::SOCKET + 1);
    }
}

#[test]
fn a_command_for_a_stopped_loop_is_withdrawn_and_never_made() {
    let Some((started, mut table)) = start_loop() else {
        return;
    };
    let number = lend_null(&started, &mut table);
    stop(&started);
    let closed = started.task.remote(None).syscall(Request::Close { number });
    assert_eq!(closed, Err(Failure::Needs(Need::Later)));
    assert_eq!(
        syscall(&started, Request::Close { number: 99 }),
        Err(Errno::EBADF)
    );
    assert!(is_open(&started, number));
}

#[test]
fn a_file_for_a_stopped_loop_gets_the_same_number_later() {
    let Some((started, mut table)) = start_loop() else {
        return;
    };
    let (task, file) = (
        started.task.remote(None),
        DelegatedFile::new(File::open("/dev/null").unwrap().into()),
    );
    stop(&started);
    assert_eq!(table.keep(task, &file), Err(Failure::Needs(Need::Later)));
    assert_eq!(table.keep(task, &file), Ok(command::DONE + 1));
}

#[test]
fn a_command_for_a_killed_loop_is_left_to_another() {
    let Some((started, _)) = start_loop() else {
        return;
    };
    kill_process(pid(started.pid).unwrap(), Signal::KILL).unwrap();
    let closed = started
        .task
        .remote(None)
        .syscall(Request::Close { number: 9 });
    assert_eq!(closed, Err(Failure::Needs(Need::Delegate)));
}
