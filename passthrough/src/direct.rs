//! Verbs calls that the parser, the unprivileged host process that checks a sandbox's requests, makes itself, on memory
//! that the sandbox cannot reach. A call that needs the caller's memory, cgroup or capabilities goes instead to a
//! delegate, a task in the caller's address space.

use std::cell::RefCell;
use std::os::fd::BorrowedFd;

use proxycore::{Call, Errno, Failure, IoctlFrame};

use crate::error::cannot;
use crate::sys::memory::MappedMemory;
use crate::sys::rdma::verbs_call;

thread_local! {
    /// The memory in which this thread lays out its calls. It is mapped at the first call.
    static STAGING: RefCell<Option<MappedMemory>> = const { RefCell::new(None) };
}

/// Makes `call` on an open uverbs file of the host, and stores the outputs in it even if it fails.
pub fn call(file: BorrowedFd<'_>, call: &mut Call) -> Result<(), Failure> {
    STAGING.with_borrow_mut(|staging| {
        let staging = match staging {
            Some(staging) => staging,
            None => {
                let memory = MappedMemory::guarded(2 * IoctlFrame::HALF);
                staging.insert(memory.map_err(cannot("map a staging area"))?)
            }
        };
        verbs_call(file, call, staging).map_err(|error| Errno::from(error).into())
    })
}
