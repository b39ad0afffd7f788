//! The interface between the model of the kernel's uverbs core and the model of a driver, like the kernel's
//! `ib_device_ops`.

use proxycore::{Caller, Errno};

use crate::file::{Qp, UverbsFile};
use crate::request::{IoctlRequest, Result};

/// A driver's part in each call on one open uverbs file. It reads its own input from the request's `UHW_IN`
/// attribute, and writes its response to `UHW_OUT`. A `number` is the device's id for the object concerned.
pub trait DriverModel: Send {
    /// Returns the device's `vendor_id` and `vendor_part_id`, and its port's `link_layer`.
    fn identity(&self) -> (u64, u64, u64);
    /// Sets up the file's context, which precedes every other call.
    fn alloc_context(&mut self, file: &mut UverbsFile, request: &mut IoctlRequest<'_>) -> Result;
    /// Writes the driver's part of the device's attributes.
    fn query_device(&self, request: &mut IoctlRequest<'_>) -> Result;
    /// Does the driver's part of allocating a protection domain.
    fn alloc_pd(&self, request: &mut IoctlRequest<'_>, number: u64) -> Result;
    /// Does the driver's part of creating an address handle.
    fn create_ah(&self, request: &mut IoctlRequest<'_>, number: u64) -> Result;
    /// Sets up a completion queue of at least `entries`, and returns its real number of entries.
    fn create_cq(
        &self,
        file: &mut UverbsFile,
        request: &mut IoctlRequest<'_>,
        entries: u64,
    ) -> Result<u64>;
    /// Sets up a queue pair's buffers, and records in `qp` where its doorbell is.
    fn create_qp(
        &self,
        file: &mut UverbsFile,
        request: &mut IoctlRequest<'_>,
        qp: &mut Qp,
    ) -> Result;
    /// Logs what a real device would have found at the QP's doorbell, so that a test can see that a post
    /// arrived. It is called when the QP is destroyed.
    fn report_doorbell(&self, file: &UverbsFile, caller: Caller, number: u64, qp: &Qp) -> Result;
    /// Handles an ioctl method that the core does not, since not every driver has it.
    fn method(&mut self, file: &mut UverbsFile, request: &mut IoctlRequest<'_>) -> Result;

    /// Resizes a completion queue, and returns its real number of entries.
    fn resize_cq(&self, _: &UverbsFile, _: &IoctlRequest<'_>, _entries: u64) -> Result<u64> {
        Err(Errno::EOPNOTSUPP)
    }

    /// Sets up a shared receive queue.
    fn create_srq(&self, _: &UverbsFile, _: &mut IoctlRequest<'_>, _entries: u64) -> Result {
        Err(Errno::EOPNOTSUPP)
    }

    /// Does the driver's part of a QP's modification, after the core has checked the transition.
    fn modify_qp(&self, _: &mut IoctlRequest<'_>) -> Result {
        Ok(())
    }

    /// Returns the driver's own flags in a request to register a dma-buf.
    fn dma_buf_flags(&self, _: &IoctlRequest<'_>) -> Result<u64> {
        Ok(0)
    }
}
