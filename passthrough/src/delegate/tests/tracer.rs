//! Tests that a tracer dictates its task's system calls, and cleans up however the task ends.

use std::io::{PipeWriter, Write};
use std::os::fd::AsFd;

use proxycore::{Errno, Failure};
use rustix::process::{Signal, pidfd_send_signal};

use super::{Application, TRY_AGAIN, new_table, start_delegate};
use crate::delegate::task_handle::{Phase, TaskHandle};
use crate::delegate::{Tracer, not_a_seed};
use crate::remote_memory;
use crate::sys::calls::share_memory;
use crate::sys::word;
use crate::test_support::wait_until;
use crate::thread::Thread;

/// Has the task read a byte from an empty pipe. Once it blocks, `disturb` runs with the pipe's other end.
fn disturbed_read(
    application: &Application,
    tracer: &Tracer,
    disturb: impl FnOnce(&TaskHandle, &PipeWriter) + Send,
) -> Result<Result<u64, Errno>, Failure> {
    let (task, handle) = (tracer.remote(Some(&application.thread)), &tracer.handle);
    let (mut table, buffer) = new_table(task);
    // A name that is not UTF-8, and that imitates the state field, must not hide that the task sleeps.
    remote_memory::write(handle.pid, &[(buffer, b"\xff) R (\0")]).unwrap();
    let rename = [word(libc::PR_SET_NAME), buffer];
    assert_eq!(task.syscall(libc::SYS_prctl, &rename), Ok(Ok(0)));
    let (reader, writer) = std::io::pipe().unwrap();
    let number = table.lend(task, &[reader.as_fd()]).unwrap()[0];
    std::thread::scope(|threads| {
        // If this thread panics it closes the pipe, which ends the read.
        let helper = threads.spawn(move || {
            wait_until("the task blocks", || is_blocked_in_call(handle));
            disturb(handle, &writer);
            writer
        });
        let result = task.syscall(libc::SYS_read, &[word(number), buffer, 1]);
        helper.join().unwrap();
        result
    })
}

fn is_blocked_in_call(task: &TaskHandle) -> bool {
    task.phase() == Phase::InCall && task.is_asleep()
}

#[test]
fn the_task_makes_the_dictated_calls_and_returns_their_results() {
    let Some((application, tracer)) = start_delegate() else {
        return;
    };
    let task = tracer.remote(Some(&application.thread));
    let (own, parent) = (tracer.sandbox_pid, application.process.pid);
    assert_ne!(own, u64::from(application.seed));
    // Left to itself, the task would exit at its second system call.
    for _ in 0..10 {
        assert_eq!(task.syscall(libc::SYS_getpid, &[]), Ok(Ok(own)));
        assert_eq!(task.syscall(libc::SYS_getppid, &[]), Ok(Ok(parent.into())));
        assert_eq!(task.syscall(libc::SYS_close, &[999]), Ok(Err(Errno::EBADF)));
    }
    assert!(task.with_pid(|pid| Ok(share_memory(parent, pid))).unwrap());
    assert!(!tracer.has_ended() && !tracer.is_abandoned());
}

#[test]
fn a_stop_signal_in_mid_call_does_not_change_the_result() {
    let Some((application, tracer)) = start_delegate() else {
        return;
    };
    let result = disturbed_read(&application, &tracer, |handle, mut pipe| {
        let own = Thread::open(handle.pid).unwrap();
        let is_pending = || {
            !own.status("ShdPnd")
                .unwrap()
                .bytes()
                .all(|digit| digit == b'0')
        };
        pidfd_send_signal(&handle.pidfd, Signal::STOP).unwrap();
        wait_until("the task has taken the signal, and blocks again", || {
            !is_pending() && is_blocked_in_call(handle)
        });
        pipe.write_all(b"x").unwrap();
    });
    assert_eq!(result, Ok(Ok(1)));
}

#[test]
fn a_call_is_lost_if_the_task_is_killed_during_it() {
    let Some((application, tracer)) = start_delegate() else {
        return;
    };
    let result = disturbed_read(&application, &tracer, |handle, _| {
        pidfd_send_signal(&handle.pidfd, Signal::KILL).unwrap();
    });
    assert!(matches!(result, Err(Failure::Lost(_))), "{result:?}");
    assert!(tracer.has_ended());
    let next = tracer.remote(None).syscall(libc::SYS_getpid, &[]);
    assert!(matches!(next, Err(Failure::Lost(_))), "{next:?}");
    application.wait_for_tracer();
}

#[test]
fn a_blocked_task_is_killed_if_its_caller_is() {
    let Some((application, tracer)) = start_delegate() else {
        return;
    };
    let result = disturbed_read(&application, &tracer, |_, _| application.process.kill());
    assert!(matches!(result, Err(Failure::Lost(_))), "{result:?}");
    application.wait_for_tracer();
}

#[test]
fn an_idle_task_ends_with_its_application() {
    let Some((application, tracer)) = start_delegate() else {
        return;
    };
    application.process.kill();
    application.wait_for_tracer();
    assert!(tracer.handle.is_dead());
}

#[test]
fn a_task_that_shares_no_memory_with_the_caller_is_refused_and_let_go() {
    let (failure, other) = loop {
        let (Some(caller), Some(other)) = (Application::start(), Application::start()) else {
            return;
        };
        let failure = caller.offer(other.seed).err();
        if failure != Some(TRY_AGAIN) {
            break (failure, other);
        }
    };
    assert_eq!(failure, Some(not_a_seed()));
    let seed = Thread::open(other.seed).unwrap();
    assert_eq!(seed.status("TracerPid").unwrap(), "0");
    assert!(!seed.is_dying());
}

#[test]
fn no_zombie_is_left_although_the_application_never_waits_for_the_task() {
    let Some((application, tracer)) = start_delegate() else {
        return;
    };
    let children = || application.thread.children().unwrap();
    wait_until("the seed is reaped", || children() == [tracer.handle.pid]);
    drop(tracer);
    wait_until("the task is reaped", || children().is_empty());
    wait_until("the application sleeps again, untraced", || {
        let status = |field| application.thread.status(field).unwrap();
        status("TracerPid") == "0" && status("State").starts_with('S')
    });
}

#[test]
fn the_pid_of_a_dead_task_is_never_used_again() {
    let Some((application, tracer)) = start_delegate() else {
        return;
    };
    let task = tracer.remote(None);
    assert_eq!(u64::from(task.with_pid(Ok).unwrap()), tracer.sandbox_pid);
    pidfd_send_signal(task.pidfd(), Signal::KILL).unwrap();
    application.wait_for_tracer();
    let error = task.with_pid(Ok).unwrap_err();
    assert_eq!(error.raw_os_error(), Some(libc::ESRCH));
}
