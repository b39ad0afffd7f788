//! Calls that the worker makes itself, on memory that only it can reach.

use std::cell::RefCell;
use std::os::fd::BorrowedFd;

use proxycore::{Call, Errno, Failure, Frame};

use crate::sys::calls::verbs_call;
use crate::sys::memory::Mapping;
use crate::trouble;

thread_local! {
    static STAGING: RefCell<Option<Mapping>> = const { RefCell::new(None) };
}

pub fn call(file: BorrowedFd<'_>, call: &mut Call) -> Result<(), Failure> {
    STAGING.with_borrow_mut(|staging| {
        let staging = match staging {
            Some(staging) => staging,
            None => staging
                .insert(Mapping::guarded(2 * Frame::HALF).map_err(trouble("map a staging area"))?),
        };
        verbs_call(file, call, staging).map_err(|error| Errno::from(error).into())
    })
}
