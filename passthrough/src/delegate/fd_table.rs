//! Gives descriptors to a delegate, and tracks their numbers there.
//!
//! A delegate is a task in the application's address space that makes system calls for the worker, the host process
//! that serves the sandbox. The descriptor numbers that the kernel reports to it pass through memory that the untrusted
//! application can write, so they are never read. They are predicted instead: the delegate's table is private and
//! starts empty, the kernel gives out the lowest free number, and `kcmp` confirms each descriptor that the worker
//! sends.

use std::io;
use std::mem::{MaybeUninit, offset_of};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use abi::cast::low_u32;
use proxycore::{Failure, Need};
use rustix::net::{RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, recv, sendmsg};
use rustix::process::{PidfdGetfdFlags, pidfd_getfd};
use zerocopy::IntoBytes;

use super::file::{DelegatedFile, FileClaim};
use super::tracer::RemoteTask;
use crate::error::cannot;
use crate::remote_memory;
use crate::sys::calls::holds_file;
use crate::sys::word;

/// A delegate's `RLIMIT_NOFILE`. It is above the most files that a sandbox can have open.
pub const NOFILE_LIMIT: u64 = 1 << 17;

/// The size of a control message for 16 descriptors, which is more than any verbs method takes.
const CONTROL_LEN: usize = rustix::cmsg_space!(ScmRights(16));

/// The delegate's number for its end of the socket pair, on which all other descriptors arrive.
const DELEGATE_END: i32 = 0;
/// The delegate's number for the worker's end, until the worker has taken that.
const WORKER_END: i32 = 1;

/// What one descriptor number of the delegate refers to.
enum FdSlot {
    Free,
    /// The delegate's end of the socket pair.
    Socket,
    /// A descriptor that is needed for one call only.
    Lent,
    /// An open file of the host's device, which the delegate keeps until the application closes it.
    Kept {
        claim: FileClaim,
        /// Whether this delegate has registered an on-demand-paging region in the file. Such a region's page
        /// faults fail once the task that registered it has gone.
        has_paging_regions: bool,
    },
}

impl FdSlot {
    /// Whether the descriptor should be closed.
    fn is_stale(&self) -> bool {
        match self {
            FdSlot::Lent => true,
            FdSlot::Kept { claim, .. } => claim.is_closed(),
            FdSlot::Free | FdSlot::Socket => false,
        }
    }

    fn keeps(&self, file: &DelegatedFile) -> bool {
        matches!(self, FdSlot::Kept { claim, .. } if claim.is_on(file))
    }
}

/// The worker's model of one delegate's descriptor table.
pub struct FdTable {
    /// The descriptors, indexed by number.
    slots: Vec<FdSlot>,
    /// The worker's end of the socket pair.
    socket: OwnedFd,
    /// The address of writable memory in the delegate, for the structs that `recvmsg` needs.
    scratch: u64,
}

impl FdTable {
    /// Has a task whose table is empty make a socket pair, and takes one end. The result has nothing stale.
    pub fn new(task: RemoteTask<'_>, scratch: u64) -> Result<FdTable, Failure> {
        let arguments = [word(libc::AF_UNIX), word(libc::SOCK_SEQPACKET), 0, scratch];
        task.require(libc::SYS_socketpair, &arguments, "make a socket pair")?;
        let mut table = FdTable {
            slots: vec![FdSlot::Socket, FdSlot::Lent],
            socket: copy_from(task, WORKER_END)?,
            scratch,
        };
        // This cannot be left for later. A delegate that becomes a ringer can close nothing, and the pool ends a ringer
        // that has a stale descriptor, taking it for a sign that the application has closed the device.
        table.close_stale(task)?;
        Ok(table)
    }

    /// Returns the delegate's number for `file`, after sending it the file if it does not have it yet.
    pub fn keep(&mut self, task: RemoteTask<'_>, file: &DelegatedFile) -> Result<i32, Failure> {
        if let Some(index) = self.slots.iter().position(|slot| slot.keeps(file)) {
            return Ok(number_of(index));
        }
        let index = self.send(task, &[file.as_fd()])?[0];
        self.slots[index] = FdSlot::Kept {
            claim: file.claim(),
            has_paging_regions: false,
        };
        Ok(number_of(index))
    }

    /// Gives the delegate descriptors until the next [`FdTable::close_stale`], and returns its numbers for them.
    pub fn lend(
        &mut self,
        task: RemoteTask<'_>,
        descriptors: &[BorrowedFd<'_>],
    ) -> Result<Vec<i32>, Failure> {
        if descriptors.is_empty() {
            return Ok(Vec::new());
        }
        let indexes = self.send(task, descriptors)?;
        Ok(indexes.into_iter().map(number_of).collect())
    }

    /// Passes descriptors over the socket pair, and returns the indexes of their slots, which are marked lent.
    fn send(
        &mut self,
        task: RemoteTask<'_>,
        descriptors: &[BorrowedFd<'_>],
    ) -> Result<Vec<usize>, Failure> {
        // A `msghdr` with no name and no data. The control message goes right after it.
        const HEADER: usize = size_of::<libc::msghdr>();
        let mut header = [0u64; HEADER / 8];
        header[offset_of!(libc::msghdr, msg_control) / 8] = self.scratch + HEADER as u64;
        header[offset_of!(libc::msghdr, msg_controllen) / 8] = CONTROL_LEN as u64;
        let parts = [(self.scratch, header.as_bytes())];
        task.with_pid(|pid| remote_memory::write(pid, &parts).map_err(io::Error::from))
            .map_err(|_| task.kill_as_tampered("the window"))?;
        send_descriptors(self.socket.as_fd(), descriptors)
            .map_err(cannot("send a descriptor to a delegate"))?;
        let arguments = [word(DELEGATE_END), self.scratch, word(libc::MSG_DONTWAIT)];
        let received = task.require(libc::SYS_recvmsg, &arguments, "receive a descriptor");
        if received == Err(Failure::Needs(Need::Later)) {
            // The delegate is frozen. The worker discards the message, or the next call would receive it.
            let socket = copy_from(task, DELEGATE_END)?;
            let _ = recv(socket, &mut [0; 0], RecvFlags::DONTWAIT);
        }
        received?;
        let confirm = |descriptor: &BorrowedFd<'_>| {
            let index = self.occupy_lowest_free();
            match task.with_pid(|pid| Ok(holds_file(pid, number_of(index), *descriptor))) {
                Ok(true) => Ok(index),
                _ => Err(task.kill_as_tampered("a descriptor on its way to the delegate")),
            }
        };
        descriptors.iter().map(confirm).collect()
    }

    /// Copies the one descriptor that the delegate's last call made. The delegate's own copy becomes stale.
    pub fn take_new(&mut self, task: RemoteTask<'_>) -> Result<OwnedFd, Failure> {
        copy_from(task, number_of(self.occupy_lowest_free()))
    }

    /// Records that the delegate is registering an on-demand-paging region in `file`, which it keeps.
    pub fn mark_paging(&mut self, file: &DelegatedFile) {
        if let Some(FdSlot::Kept {
            has_paging_regions, ..
        }) = self.slots.iter_mut().find(|slot| slot.keeps(file))
        {
            *has_paging_regions = true;
        }
    }

    /// Whether the delegate has registered an on-demand-paging region in a file that is still open.
    pub fn has_paging_regions(&self) -> bool {
        self.slots.iter().any(|slot| match slot {
            FdSlot::Kept {
                claim,
                has_paging_regions,
            } => *has_paging_regions && !claim.is_closed(),
            _ => false,
        })
    }

    /// Whether [`FdTable::close_stale`] has anything to close.
    pub fn has_stale(&self) -> bool {
        self.slots.iter().any(FdSlot::is_stale)
    }

    /// Has the delegate close what it was lent, and the files that the application has closed.
    pub fn close_stale(&mut self, task: RemoteTask<'_>) -> Result<(), Failure> {
        for (number, slot) in self.slots.iter_mut().enumerate() {
            if slot.is_stale() {
                // Even a `close` that fails frees the number.
                let _ = task.syscall(libc::SYS_close, &[number as u64])?;
                *slot = FdSlot::Free;
            }
        }
        Ok(())
    }

    /// Marks the lowest free slot as lent, and returns its index: the number that the kernel has just given out.
    fn occupy_lowest_free(&mut self) -> usize {
        let free = (self.slots.iter()).position(|slot| matches!(slot, FdSlot::Free));
        let index = free.unwrap_or_else(|| {
            self.slots.push(FdSlot::Free);
            self.slots.len() - 1
        });
        self.slots[index] = FdSlot::Lent;
        index
    }
}

/// Converts a slot's index to a descriptor number. [`NOFILE_LIMIT`] keeps it in range.
fn number_of(index: usize) -> i32 {
    low_u32(index as u64).cast_signed()
}

/// Copies one of the delegate's descriptors into the worker. The delegate is killed if that fails.
fn copy_from(task: RemoteTask<'_>, number: i32) -> Result<OwnedFd, Failure> {
    pidfd_getfd(task.pidfd(), number, PidfdGetfdFlags::empty()).map_err(|error| {
        task.kill();
        cannot("take a delegate's descriptor")(error)
    })
}

/// Sends a message that holds only descriptors, without blocking.
pub fn send_descriptors(
    socket: BorrowedFd<'_>,
    descriptors: &[BorrowedFd<'_>],
) -> rustix::io::Result<()> {
    let mut space = [MaybeUninit::uninit(); CONTROL_LEN];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !control.push(SendAncillaryMessage::ScmRights(descriptors)) {
        return Err(rustix::io::Errno::TOOMANYREFS);
    }
    let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
    sendmsg(socket, &[], &mut control, flags).map(drop)
}
