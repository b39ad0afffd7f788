//! Tests of what the application can and cannot do to a window.

use std::fs::OpenOptions;
use std::os::unix::fs::FileExt;

use broker::Error;
use broker::message::Request;
use proxycore::Errno;
use test_support::report_skip;

use super::{Started, new_table, start_delegate};
use crate::delegate::{Window, WindowGuard};
use crate::has_mseal;

const READ_WRITE: u32 = (libc::PROT_READ | libc::PROT_WRITE).cast_unsigned();

/// Maps a window in the task.
fn new_window(started: &mut Started, guard: WindowGuard) -> Window {
    let task = started.task.remote(None);
    let (mut table, address) = new_table(task);
    Window::new(task, &mut started.maps, &mut table, address, guard).unwrap()
}

/// Has the task map one anonymous page over `address`.
fn replace_page(started: &Started, address: u64) -> Result<u64, Errno> {
    let flags = (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED).cast_unsigned();
    let request = Request::Map {
        task: 0,
        address,
        len: 1,
        protection: READ_WRITE,
        flags,
        number: u32::MAX,
        offset: 0,
    };
    started.task.remote(None).syscall(request).unwrap()
}

#[test]
fn the_application_can_read_the_inputs_but_not_write_them() {
    let Some(mut started) = start_delegate() else {
        return;
    };
    let (mut window, task) = (
        new_window(&mut started, WindowGuard::None),
        started.application.task.tid,
    );
    let address = window.write_sealed_end(b"checked");

    let by_the_kernel =
        started
            .broker
            .ask_with(Request::WriteMemory { task, address }, b"changed", None);
    assert_eq!(by_the_kernel.err(), Some(Error::Kernel(libc::EFAULT)));
    let memory = OpenOptions::new()
        .write(true)
        .open(format!("/proc/{task}/mem"));
    assert!(memory.unwrap().write_at(b"changed", address).is_err());
    // `mprotect` can add only the rights that these flags allow, and `mw` stands for writing.
    let details = std::fs::read_to_string(format!("/proc/{task}/smaps")).unwrap();
    // The process is a fork of this one, and so may also have this side of other tests' windows.
    let (_, after) = details
        .split_once(&format!("\n{:x}-", window.address()))
        .unwrap();
    let flags = after
        .lines()
        .find(|line| line.starts_with("VmFlags"))
        .unwrap();
    assert!(flags.contains(" mr") && !flags.contains(" mw"), "{flags}");

    let seen = started.broker.ask(Request::ReadMemory {
        task,
        address,
        len: 7,
    });
    assert_eq!(seen.unwrap().bytes, b"checked");
}

#[test]
fn outputs_come_back_and_their_unwritten_tail_is_intact() {
    let Some(mut started) = start_delegate() else {
        return;
    };
    let (mut window, task) = (
        new_window(&mut started, WindowGuard::None),
        started.application.task.tid,
    );
    window.write_outputs(b"before");
    let request = Request::WriteMemory {
        task,
        address: window.boundary(),
    };
    started.broker.ask_with(request, b"/\0", None).unwrap();
    let mut outputs = [0; 6];
    window.read_outputs(&mut outputs);
    assert_eq!(&outputs, b"/\0fore");
}

#[test]
fn a_replaced_page_in_either_half_is_noticed() {
    for half in [Window::address, Window::boundary] {
        let Some(mut started) = start_delegate() else {
            return;
        };
        let window = new_window(&mut started, WindowGuard::None);
        assert!(window.is_in_place(
            started.task.remote(None),
            &mut started.maps,
            WindowGuard::None
        ));
        replace_page(&started, half(&window)).unwrap();
        assert!(!window.is_in_place(
            started.task.remote(None),
            &mut started.maps,
            WindowGuard::None
        ));
    }
}

#[test]
fn mseal_keeps_both_halves_from_being_replaced() {
    if !has_mseal() {
        return report_skip("this kernel has no mseal");
    }
    let Some(mut started) = start_delegate() else {
        return;
    };
    let window = new_window(&mut started, WindowGuard::Mseal);
    for address in [window.address(), window.boundary()] {
        assert_eq!(replace_page(&started, address), Err(Errno::EPERM));
    }
    assert!(window.is_in_place(
        started.task.remote(None),
        &mut started.maps,
        WindowGuard::Mseal
    ));
}
