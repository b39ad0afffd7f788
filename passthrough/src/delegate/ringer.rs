//! Turns a delegate into a ringer: a task that the application itself wakes to ring a soft device's doorbell.
//!
//! A ringer is not stopped at its system calls, and runs whatever code the tenant likes. It is held by a
//! seccomp filter instead, which lets it sleep, exit, and send one of the requests in its sealed window.

use abi::verbs::RDMA_VERBS_IOCTL;
use libc::{BPF_JEQ, BPF_JGE, BPF_JSET, BPF_SUB};
use proxycore::doorbells::{self, COUNT, STRIDE, Start};
use proxycore::schema::Driver;
use proxycore::{Errno, Failure};
use rustix::thread::{sched_getaffinity, sched_setaffinity};
use zerocopy::IntoBytes;

use super::{Delegate, Shared};
use crate::bpf::{
    ALLOW, ARCHITECTURE, ARGUMENTS, DENY, NUMBER, Step, compute, load, require, when,
};
use crate::sys::calls::shorten_slice;
use crate::thread::{Thread, pid};

impl Delegate {
    /// Returns its number for the file, and the address of the requests. It takes no more calls.
    pub(super) fn become_ringer(
        &mut self,
        caller: &Thread,
        file: &Shared,
        driver: &Driver,
        start: Start,
    ) -> Result<(i32, u64), Failure> {
        let task = self.tracer.watched(Some(caller));
        let descriptor = self.table.keep(task, file)?;
        let requests = self.window.address();
        let steps = filter(descriptor, requests).ok_or(Errno::EAGAIN)?;
        self.window
            .put_first(&doorbells::requests(driver, requests));

        // The steps, and then a `struct sock_fprog`.
        let program = self.window.boundary() - 16;
        let header = [steps.len() as u64, program - steps.as_bytes().len() as u64];
        self.window
            .put_sealed(&[steps.as_bytes(), header.as_bytes()].concat());
        let no_new_privs = [libc::PR_SET_NO_NEW_PRIVS as u64, 1];
        let install = [
            libc::SECCOMP_SET_MODE_FILTER.into(),
            libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW,
            program,
        ];
        task.must(
            libc::SYS_set_tid_address,
            &[start.state],
            "announce its end",
        )?;
        task.must(libc::SYS_prctl, &no_new_privs, "give up privileges")?;
        task.must(libc::SYS_seccomp, &install, "install its filter")?;
        // On the one CPU of a rank that polls, it would wait for its turn. The sandbox's cpuset still holds.
        let _ = task.with_pid(|own| {
            Ok(sched_setaffinity(
                Some(pid(own)?),
                &sched_getaffinity(None)?,
            )?)
        });
        // It works without, and then waits longer behind a program that polls.
        let _ = task.with_pid(shorten_slice);
        task.release(start)?;
        Ok((descriptor, requests))
    }
}

/// `None` if the requests cross a multiple of 4 GiB, since a filter reckons in 32 bits.
fn filter(descriptor: i32, requests: u64) -> Option<Vec<Step>> {
    const LEN: u32 = (COUNT * STRIDE) as u32;
    let wait = (libc::FUTEX_WAIT | libc::FUTEX_PRIVATE_FLAG) as u32;
    let only_to_wait = [require(ARGUMENTS[1], wait), vec![ALLOW]].concat();

    (requests as u32).checked_add(LEN)?;
    let parts = [
        require(ARCHITECTURE, abi::arch::AUDIT_ARCH),
        vec![load(NUMBER)],
        when(BPF_JEQ, libc::SYS_exit as u32, &[ALLOW]),
        when(BPF_JEQ, libc::SYS_futex as u32, &only_to_wait),
        require(NUMBER, libc::SYS_ioctl as u32),
        // The kernel takes the low half of these two.
        require(ARGUMENTS[0], descriptor as u32),
        require(ARGUMENTS[1], RDMA_VERBS_IOCTL),
        require(ARGUMENTS[2] + 4, (requests >> 32) as u32),
        vec![load(ARGUMENTS[2]), compute(BPF_SUB, requests as u32)],
        when(BPF_JGE, LEN, &[DENY]),
        when(BPF_JSET, STRIDE as u32 - 1, &[DENY]),
        vec![ALLOW],
    ];
    Some(parts.concat())
}
