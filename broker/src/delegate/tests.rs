//! Tests that a tracee makes the dictated system calls, with real ptrace on a forked process.

use std::io::{PipeWriter, Write};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use common::task::Task;
use rustix::process::{PidfdGetfdFlags, Signal, pidfd_getfd, pidfd_send_signal};
use test_support::{TestProcess, may_hold_delegates, wait_until};

use super::tracee::Tracee;
use super::{Origin, ZombieReaper};
use crate::channel::Channel;
use crate::sys::calls::share_memory;
use crate::sys::ticker::{Ticker, handle_ticks};
use crate::sys::word;
use crate::{Error, remote_memory};

/// Runs `test` with a task that was cloned in a new process, that process, and the parser's end of the channel.
fn with_tracee(test: impl FnOnce(&mut Tracee<'_>, &TestProcess, &OwnedFd)) {
    if !may_hold_delegates() {
        return;
    }
    handle_ticks().unwrap();
    let (config, mut ticker) = (
        Arc::new(test_support::broker_config!(crate)),
        Ticker::new().unwrap(),
    );
    let ((ours, parsers), reaper) = (common::packet::pair().unwrap(), ZombieReaper::new(&config));
    let channel = Channel(ours);
    ticker.run(true);
    loop {
        let process = TestProcess::start();
        let origin = Origin::seed(&config, &process.task, process.seed).unwrap();
        match origin.clone_task(&config, &reaper, &channel) {
            // On a busy machine a seed can be found asleep, and so be taken as frozen.
            Err(Error::Frozen) => {}
            cloned => return test(&mut cloned.unwrap().0, &process, &parsers),
        }
    }
}

/// Has the task read a byte from an empty pipe. Once it blocks, `disturb` runs with the pipe's other end.
fn disturbed_read(
    tracee: &mut Tracee<'_>,
    disturb: impl FnOnce(&Task, &OwnedFd, &PipeWriter) + Send,
) -> Result<i64, Error> {
    let (protection, flags) = (
        libc::PROT_READ | libc::PROT_WRITE,
        libc::MAP_PRIVATE | libc::MAP_ANONYMOUS,
    );
    let buffer = word(
        tracee
            .syscall(
                libc::SYS_mmap,
                &[0, 1, word(protection), word(flags), word(-1)],
            )
            .unwrap(),
    );
    // A name that is not UTF-8, and that imitates the state field, must not hide that the task sleeps.
    remote_memory::write(tracee.task.tid, buffer, b"\xff\nState: R\0").unwrap();
    assert_eq!(
        tracee.syscall(libc::SYS_prctl, &[word(libc::PR_SET_NAME), buffer]),
        Ok(0)
    );
    assert_eq!(
        tracee.syscall(libc::SYS_close_range, &[0, u32::MAX.into()]),
        Ok(0)
    );
    assert_eq!(tracee.syscall(libc::SYS_pipe2, &[buffer]), Ok(0));
    let writer =
        PipeWriter::from(pidfd_getfd(&*tracee.pidfd, 1, PidfdGetfdFlags::empty()).unwrap());
    assert_eq!(tracee.syscall(libc::SYS_close, &[1]), Ok(0));
    let (task, pidfd) = (
        Task::open(test_support::procfs(), tracee.task.tid).unwrap(),
        Arc::clone(&tracee.pidfd),
    );
    std::thread::scope(|threads| {
        // If this thread panics it closes the pipe, which ends the read.
        let helper = threads.spawn(move || {
            wait_until("the task blocks", || is_asleep(&task));
            disturb(&task, &pidfd, &writer);
            writer
        });
        let result = tracee.syscall(libc::SYS_read, &[0, buffer, 1]);
        helper.join().unwrap();
        result
    })
}

fn is_asleep(task: &Task) -> bool {
    task.status("State").unwrap().starts_with('S')
}

#[test]
fn the_task_makes_the_dictated_calls_and_returns_their_results() {
    with_tracee(|tracee, process, _| {
        let (own, parent) = (tracee.task.tid, process.task.tid);
        assert_ne!(own, process.seed);
        // Left to itself, the task would exit at its second system call.
        for _ in 0..10 {
            assert_eq!(tracee.syscall(libc::SYS_getpid, &[]), Ok(own.into()));
            assert_eq!(tracee.syscall(libc::SYS_getppid, &[]), Ok(parent.into()));
            assert_eq!(
                tracee.syscall(libc::SYS_close, &[999]),
                Ok((-libc::EBADF).into())
            );
        }
        assert!(share_memory(parent, own));
    });
}

#[test]
fn a_stop_signal_in_mid_call_does_not_change_the_result() {
    with_tracee(|tracee, _, _| {
        let result = disturbed_read(tracee, |task, pidfd, mut pipe| {
            let is_pending = || {
                !task
                    .status("ShdPnd")
                    .unwrap()
                    .bytes()
                    .all(|digit| digit == b'0')
            };
            pidfd_send_signal(pidfd, Signal::STOP).unwrap();
            wait_until("the task has taken the signal, and blocks again", || {
                !is_pending() && is_asleep(task)
            });
            pipe.write_all(b"x").unwrap();
        });
        assert_eq!(result, Ok(1));
    });
}

#[test]
fn a_call_is_lost_if_the_task_is_killed_during_it() {
    with_tracee(|tracee, _, _| {
        let result = disturbed_read(tracee, |_, pidfd, _| {
            pidfd_send_signal(pidfd, Signal::KILL).unwrap()
        });
        assert_eq!(result, Err(Error::Lost));
        assert_eq!(tracee.syscall(libc::SYS_getpid, &[]), Err(Error::Lost));
    });
}

#[test]
fn a_blocked_call_is_given_up_when_the_parser_shuts_its_channel() {
    with_tracee(|tracee, _, parsers| {
        let shut = || rustix::net::shutdown(parsers, rustix::net::Shutdown::Write).unwrap();
        assert_eq!(disturbed_read(tracee, |_, _, _| shut()), Err(Error::Lost));
    });
}
