//! Tests of what a task in the application's address space can and cannot do to a window.

use std::fs::OpenOptions;
use std::os::unix::fs::FileExt;

use proxycore::Errno;

use super::{new_table, start_delegate};
use crate::delegate::tracer::RemoteTask;
use crate::delegate::{WINDOW_SIZE, Window, WindowGuard};
use crate::remote_memory;
use crate::sys::calls::has_mseal;
use crate::sys::word;
use crate::test_support::report_skip;
use crate::thread::Thread;

const READ_WRITE: u64 = (libc::PROT_READ | libc::PROT_WRITE) as u64;

/// Maps a window in the task. Also returns the task's `/proc` directory.
fn new_window(task: RemoteTask<'_>, guard: WindowGuard) -> (Window, Thread) {
    let own = task.with_pid(Thread::open).unwrap();
    let (mut table, address) = new_table(task);
    let window = Window::new(task, &own, &mut table, address, guard);
    (window.unwrap(), own)
}

/// Has the task map one anonymous page over `address`.
fn replace_page(task: RemoteTask<'_>, address: u64) -> Result<u64, Errno> {
    let flags = word(libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED);
    let arguments = [address, 1, READ_WRITE, flags, word(-1), 0];
    task.syscall(libc::SYS_mmap, &arguments).unwrap()
}

#[test]
fn the_application_can_read_the_inputs_but_not_write_them() {
    let Some((application, tracer)) = start_delegate() else {
        return;
    };
    let (task, pid) = (tracer.remote(None), application.process.pid);
    let (mut window, _) = new_window(task, WindowGuard::None);
    let input = window.write_sealed_end(b"checked");

    let by_the_kernel = task.syscall(libc::SYS_getrandom, &[input, 7]);
    assert_eq!(by_the_kernel, Ok(Err(Errno::EFAULT)));
    let unprotect = [window.address(), WINDOW_SIZE / 2, READ_WRITE];
    let unprotected = task.syscall(libc::SYS_mprotect, &unprotect);
    assert_eq!(unprotected, Ok(Err(Errno::EACCES)));
    assert!(remote_memory::write(pid, &[(input, b"changed")]).is_err());
    let memory = OpenOptions::new()
        .write(true)
        .open(format!("/proc/{pid}/mem"));
    assert!(memory.unwrap().write_at(b"changed", input).is_err());

    let mut seen = [0; 7];
    remote_memory::read(pid, &mut [(input, &mut seen)]).unwrap();
    assert_eq!(&seen, b"checked");
}

#[test]
fn outputs_come_back_and_their_unwritten_tail_is_intact() {
    let Some((_application, tracer)) = start_delegate() else {
        return;
    };
    let task = tracer.remote(None);
    let (mut window, _) = new_window(task, WindowGuard::None);
    let root = window.write_sealed_end(b"/\0");
    window.write_outputs(b"before");
    assert_eq!(task.syscall(libc::SYS_chdir, &[root]), Ok(Ok(0)));
    let length = task.syscall(libc::SYS_getcwd, &[window.boundary(), 6]);
    assert_eq!(length, Ok(Ok(2)));
    let mut outputs = [0; 6];
    window.read_outputs(&mut outputs);
    assert_eq!(&outputs, b"/\0fore");
}

#[test]
fn a_replaced_page_in_either_half_is_noticed() {
    for half in [Window::address, Window::boundary] {
        let Some((_application, tracer)) = start_delegate() else {
            return;
        };
        let task = tracer.remote(None);
        let (window, own) = new_window(task, WindowGuard::None);
        assert!(window.is_in_place(task, &own, WindowGuard::None));
        replace_page(task, half(&window)).unwrap();
        assert!(!window.is_in_place(task, &own, WindowGuard::None));
    }
}

#[test]
fn mseal_keeps_both_halves_from_being_replaced() {
    if !has_mseal() {
        return report_skip("this kernel has no mseal");
    }
    let Some((_application, tracer)) = start_delegate() else {
        return;
    };
    let task = tracer.remote(None);
    let (window, own) = new_window(task, WindowGuard::Mseal);
    for address in [window.address(), window.boundary()] {
        assert_eq!(replace_page(task, address), Err(Errno::EPERM));
    }
    assert!(window.is_in_place(task, &own, WindowGuard::Mseal));
}
