//! Turns a delegate, a traced task in an application's address space, into a ringer: a task that the application itself
//! wakes to ring a doorbell of Soft-RoCE, where telling the device of new work takes a system call.
//!
//! Unlike a delegate, a ringer is not stopped at its system calls, and runs whatever code the tenant (whoever controls
//! the sandbox) likes. A seccomp filter confines it instead. The filter lets it sleep, exit, and send one of the
//! requests that this process has written to the sealed half of its window, memory that the tenant cannot
//! change.

use abi::cast::low_u32;
use abi::verbs::RDMA_VERBS_IOCTL;
use broker::message::Request;
use common::task::Task;
use libc::{BPF_JEQ, BPF_JGE, BPF_JSET, BPF_SUB};
use linux_raw_sys::general::{__NR_exit, __NR_futex, __NR_ioctl, FUTEX_WAIT_PRIVATE};
use proxycore::doorbells::{self, COUNT, RingerStart, RunningRinger, STRIDE};
use proxycore::schema::Driver;
use proxycore::{Errno, Failure};
use zerocopy::IntoBytes;

use super::Delegate;
use super::file::DelegatedFile;
use crate::bpf::{
    ALLOW, ARCHITECTURE, DENY, Instruction, NUMBER, argument, compute, load, require, when,
};

impl Delegate {
    /// Gives the delegate `file` and its doorbell requests, confines it, and lets it run the tenant's code at
    /// `start`. It takes no more calls after this.
    pub fn become_ringer(
        &mut self,
        caller: &Task,
        file: &DelegatedFile,
        driver: &Driver,
        start: RingerStart,
    ) -> Result<RunningRinger, Failure> {
        let task = self.task.remote(Some(caller));
        let descriptor = self.table.keep(task, file)?.cast_signed();
        let requests = self.window.address();
        let filter = ringer_filter(descriptor, requests).ok_or(Errno::EAGAIN)?;
        (self.window).write_sealed_start(&doorbells::requests(driver, requests));

        // The sealed half ends with the instructions, and then a `struct sock_fprog`: their count and address.
        let program = self.window.boundary() - size_of::<libc::sock_fprog>() as u64;
        let header = [filter.len() as u64, program - size_of_val(&*filter) as u64];
        (self.window).write_sealed_end(&[filter.as_bytes(), header.as_bytes()].concat());
        let RingerStart {
            entry,
            stack,
            state,
            ..
        } = start;
        task.ask(
            Request::Release {
                filter: program,
                entry,
                stack,
                state,
            },
            None,
        )?;
        Ok(RunningRinger {
            pid: self.sandbox_pid,
            descriptor,
            requests,
        })
    }
}

/// Builds the filter that allows `exit`, a futex wait, and the verbs ioctl on `descriptor` with one of the
/// requests at `requests`. Returns `None` if the requests cross a multiple of 4 GiB, since BPF has only 32-bit
/// arithmetic.
fn ringer_filter(descriptor: i32, requests: u64) -> Option<Vec<Instruction>> {
    const LEN: u32 = low_u32(COUNT * STRIDE);
    let (low, high) = (low_u32(requests), low_u32(requests >> 32));
    low.checked_add(LEN)?;
    let only_to_wait = [require(argument(1), FUTEX_WAIT_PRIVATE), vec![ALLOW]].concat();
    let parts = [
        require(ARCHITECTURE, abi::arch::AUDIT_ARCH),
        vec![load(NUMBER)],
        when(BPF_JEQ, __NR_exit, &[ALLOW]),
        when(BPF_JEQ, __NR_futex, &only_to_wait),
        require(NUMBER, __NR_ioctl),
        // The kernel ignores the high halves of the descriptor and of the command.
        require(argument(0), descriptor.cast_unsigned()),
        require(argument(1), RDMA_VERBS_IOCTL),
        // The address must lie among the requests, and at the start of one.
        require(argument(2) + size_of::<u32>(), high),
        vec![load(argument(2)), compute(BPF_SUB, low)],
        when(BPF_JGE, LEN, &[DENY]),
        when(BPF_JSET, low_u32(STRIDE - 1), &[DENY]),
        vec![ALLOW],
    ];
    Some(parts.concat())
}
