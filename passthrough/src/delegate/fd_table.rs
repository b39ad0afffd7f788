//! Gives descriptors to a delegate, and tracks their numbers there.
//!
//! A delegate is a task in the application's address space that makes system calls for us. The descriptor numbers that
//! the kernel reports to it pass through memory that the untrusted application can write, so they are never read. They
//! are predicted instead: the delegate's table is private and starts empty, the kernel gives out the lowest free number,
//! and the broker, our privileged process, confirms that of each descriptor that it passes on.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use abi::cast::low_u32;
use broker::command;
use broker::message::Request;
use proxycore::Failure;

use super::file::{DelegatedFile, FileClaim};
use super::task::RemoteTask;
use crate::channel::descriptor_of;
use crate::error::cannot;

/// What one descriptor number of the delegate refers to.
enum FdSlot {
    Free,
    /// The socket on which the delegate is given all other descriptors, or one of the files of its sealed loop.
    Own,
    /// A descriptor that is needed for one call only.
    Lent,
    /// A descriptor that may or may not have arrived, because the delegate was frozen. No number can be predicted until
    /// it has been closed.
    Uncertain,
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
            FdSlot::Lent | FdSlot::Uncertain => true,
            FdSlot::Kept { claim, .. } => claim.is_closed(),
            FdSlot::Free | FdSlot::Own => false,
        }
    }

    fn keeps(&self, file: &DelegatedFile) -> bool {
        matches!(self, FdSlot::Kept { claim, .. } if claim.is_on(file))
    }
}

/// The parser's model of one delegate's descriptor table.
pub struct FdTable {
    /// The descriptors, indexed by number.
    slots: Vec<FdSlot>,
    /// The address of writable memory in the delegate, for the structs that `recvmsg` needs.
    scratch: u64,
}

impl FdTable {
    /// Has a task whose table is empty make its socket.
    pub fn new(task: RemoteTask<'_>, scratch: u64) -> Result<FdTable, Failure> {
        task.ask(Request::MakeSocket { scratch }, None)?;
        Ok(FdTable {
            slots: vec![FdSlot::Own],
            scratch,
        })
    }

    /// Records that the delegate has got the files of its sealed loop.
    pub fn add_loop(&mut self) {
        self.slots.clear();
        self.slots.extend((0..=command::DONE).map(|_| FdSlot::Own));
    }

    /// Returns the delegate's number for `file`, after sending it the file if it does not have it yet. Each call starts
    /// with this.
    pub fn keep(&mut self, task: RemoteTask<'_>, file: &DelegatedFile) -> Result<u32, Failure> {
        if self
            .slots
            .iter()
            .any(|slot| matches!(slot, FdSlot::Uncertain))
        {
            self.close_stale(task)?;
        }
        if let Some(index) = self.slots.iter().position(|slot| slot.keeps(file)) {
            return Ok(number_of(index));
        }
        let number = self.lend(task, file.as_fd())?;
        self.slots[number as usize] = FdSlot::Kept {
            claim: file.claim(),
            has_paging_regions: false,
        };
        Ok(number)
    }

    /// Gives the delegate a descriptor until the next [`FdTable::close_stale`], and returns its number for it.
    pub fn lend(
        &mut self,
        task: RemoteTask<'_>,
        descriptor: BorrowedFd<'_>,
    ) -> Result<u32, Failure> {
        let (scratch, number) = (self.scratch, self.lowest_free());
        self.slots[number as usize] = FdSlot::Uncertain;
        task.ask(Request::Give { scratch, number }, Some(descriptor))?;
        self.slots[number as usize] = FdSlot::Lent;
        Ok(number)
    }

    /// Copies the one descriptor that the delegate's last call made. The delegate's own copy becomes stale.
    pub fn take_new(&mut self, task: RemoteTask<'_>) -> Result<OwnedFd, Failure> {
        let number = self.lowest_free();
        self.slots[number as usize] = FdSlot::Lent;
        descriptor_of(task.ask(Request::Take { number }, None)?)
            .map_err(cannot("take a delegate's descriptor"))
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
                // After an `exec` the delegate keeps the old address space alive, and with it the file's mappings.
                if task.runs_loop()
                    && matches!(slot, FdSlot::Kept { claim, .. } if claim.was_mapped())
                {
                    task.ask(Request::StandIn { task: 0 }, None)?;
                }
                // Even a `close` that fails frees the number.
                let _ = task.syscall(Request::Close {
                    number: number_of(number),
                })?;
                *slot = FdSlot::Free;
            }
        }
        Ok(())
    }

    /// Returns the number that the kernel gives out next, whose slot then exists.
    fn lowest_free(&mut self) -> u32 {
        let free = (self.slots.iter()).position(|slot| matches!(slot, FdSlot::Free));
        number_of(free.unwrap_or_else(|| {
            self.slots.push(FdSlot::Free);
            self.slots.len() - 1
        }))
    }
}

/// Converts a slot's index to a descriptor number. The delegate's `RLIMIT_NOFILE` keeps it in range.
fn number_of(index: usize) -> u32 {
    low_u32(index as u64)
}
