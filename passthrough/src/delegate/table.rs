//! A delegate's descriptor table.
//!
//! The numbers that the kernel reports pass through the tenant's memory, so they are never read. The table
//! starts empty and is private, the kernel gives out the lowest free number, and `kcmp` confirms each one.

use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Weak};

use nix::sys::uio::{RemoteIoVec, process_vm_writev};
use proxycore::{Failure, Need};
use rustix::net::{RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, recv, sendmsg};
use rustix::process::{PidfdGetfdFlags, pidfd_getfd};
use zerocopy::IntoBytes;

use super::{Shared, Watched};
use crate::sys::calls::holds_file;
use crate::trouble;

/// The delegate's `RLIMIT_NOFILE`. It is above the most files that a grant can have open.
pub const LIMIT: u64 = 1 << 17;

/// More than any method has descriptor attributes.
const MOST_AT_ONCE: usize = 16;

/// The delegate's end of the socket pair, on which all others arrive.
const SOCKET: u64 = 0;

enum Slot {
    Free,
    Socket,
    /// To be closed after the call.
    Lent,
    Kept {
        life: Weak<()>,
        /// Counts the delegates that have the file.
        _holder: Arc<()>,
        /// On-demand paging faults fail once the task that registered the region is gone.
        is_paging: bool,
    },
}

impl Slot {
    fn is_stale(&self) -> bool {
        match self {
            Slot::Lent => true,
            Slot::Kept { life, .. } => life.strong_count() == 0,
            Slot::Free | Slot::Socket => false,
        }
    }
}

pub struct Table {
    slots: Vec<Slot>,
    socket: OwnedFd,
    /// Writable memory in the delegate, for what `recvmsg` needs.
    scratch: u64,
}

impl Table {
    /// The task's table must be empty.
    pub fn new(task: Watched<'_>, scratch: u64) -> Result<Table, Failure> {
        let (family, kind) = (libc::AF_UNIX as u64, libc::SOCK_SEQPACKET as u64);
        task.must(
            libc::SYS_socketpair,
            &[family, kind, 0, scratch],
            "make a socket pair",
        )?;
        let socket = take(task, 1)?;
        let mut table = Table {
            slots: vec![Slot::Socket, Slot::Lent],
            socket,
            scratch,
        };
        table.tidy(task)?;
        Ok(table)
    }

    /// The delegate's number for a file, which it gets now unless it has it.
    pub fn keep(&mut self, task: Watched<'_>, file: &Shared) -> Result<i32, Failure> {
        let life = file.life();
        let is_it =
            |slot: &Slot| matches!(slot, Slot::Kept { life: kept, .. } if kept.ptr_eq(&life));
        if let Some(number) = self.slots.iter().position(is_it) {
            return Ok(number as i32);
        }
        let number = self.lend(task, &[file.as_fd()])?[0];
        self.slots[number as usize] = Slot::Kept {
            life,
            _holder: Arc::clone(&file.holders),
            is_paging: false,
        };
        Ok(number)
    }

    /// Gives the delegate descriptors until the next [`Table::tidy`], and returns its numbers for them.
    pub fn lend(
        &mut self,
        task: Watched<'_>,
        descriptors: &[BorrowedFd<'_>],
    ) -> Result<Vec<i32>, Failure> {
        const HEADER: u64 = size_of::<libc::msghdr>() as u64;
        if descriptors.is_empty() {
            return Ok(Vec::new());
        }
        // A `msghdr` with no name and no data, and room for the control message after it.
        let header = [
            0,
            0,
            0,
            0,
            self.scratch + HEADER,
            rustix::cmsg_space!(ScmRights(MOST_AT_ONCE)) as u64,
            0,
        ];
        let place = RemoteIoVec {
            base: self.scratch as usize,
            len: size_of_val(&header),
        };
        let write = |pid| {
            let pid = nix::unistd::Pid::from_raw(pid as i32);
            Ok(process_vm_writev(
                pid,
                &[IoSlice::new(header.as_bytes())],
                &[place],
            )?)
        };
        task.with_pid(write)
            .map_err(|_| task.distrust("the window"))?;
        send_descriptors(self.socket.as_fd(), descriptors)
            .map_err(trouble("send a descriptor to a delegate"))?;
        let arguments = [SOCKET, self.scratch, libc::MSG_DONTWAIT as u64];
        let received = task.must(libc::SYS_recvmsg, &arguments, "receive a descriptor");
        if received == Err(Failure::Needs(Need::Later)) {
            // The message must not wait there for the next call.
            let _ = recv(take(task, SOCKET as i32)?, &mut [0; 0], RecvFlags::DONTWAIT);
        }
        received?;
        let confirmed = |descriptor: &BorrowedFd<'_>| {
            let number = self.occupy();
            let arrived = task.with_pid(|pid| Ok(holds_file(pid, number, *descriptor)));
            arrived
                .unwrap_or(false)
                .then_some(number)
                .ok_or_else(|| task.distrust("a descriptor on its way to the delegate"))
        };
        descriptors.iter().map(confirmed).collect()
    }

    /// Takes the one descriptor that the last call made.
    pub fn take_new(&mut self, task: Watched<'_>) -> Result<OwnedFd, Failure> {
        take(task, self.occupy())
    }

    pub fn mark_paging(&mut self, number: i32) {
        if let Slot::Kept { is_paging, .. } = &mut self.slots[number as usize] {
            *is_paging = true;
        }
    }

    pub fn is_paging(&self) -> bool {
        self.slots.iter().any(|slot| {
            matches!(
                slot,
                Slot::Kept {
                    is_paging: true,
                    ..
                }
            ) && !slot.is_stale()
        })
    }

    pub fn is_tidy(&self) -> bool {
        !self.slots.iter().any(Slot::is_stale)
    }

    /// Closes what was lent, and what the application has closed.
    pub fn tidy(&mut self, task: Watched<'_>) -> Result<(), Failure> {
        for (number, slot) in self
            .slots
            .iter_mut()
            .enumerate()
            .filter(|(_, slot)| slot.is_stale())
        {
            // Even a `close` that fails frees the number.
            let _ = task.syscall(libc::SYS_close, &[number as u64])?;
            *slot = Slot::Free;
        }
        Ok(())
    }

    /// Books the number that the kernel gave last.
    fn occupy(&mut self) -> i32 {
        let number = self
            .slots
            .iter()
            .position(|slot| matches!(slot, Slot::Free))
            .unwrap_or_else(|| {
                self.slots.push(Slot::Free);
                self.slots.len() - 1
            });
        self.slots[number] = Slot::Lent;
        number as i32
    }
}

fn take(task: Watched<'_>, number: i32) -> Result<OwnedFd, Failure> {
    pidfd_getfd(task.pidfd(), number, PidfdGetfdFlags::empty()).map_err(|error| {
        task.kill();
        trouble("take a delegate's descriptor")(error)
    })
}

/// Sends a message that holds only descriptors. It never waits.
pub fn send_descriptors(
    socket: BorrowedFd<'_>,
    descriptors: &[BorrowedFd<'_>],
) -> rustix::io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_AT_ONCE))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !control.push(SendAncillaryMessage::ScmRights(descriptors)) {
        return Err(rustix::io::Errno::TOOMANYREFS);
    }
    sendmsg(
        socket,
        &[],
        &mut control,
        SendFlags::DONTWAIT | SendFlags::NOSIGNAL,
    )
    .map(drop)
}
