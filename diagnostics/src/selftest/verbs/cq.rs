//! A completion queue (`ibv_cq`), and the channel on which it can signal events.

use std::ffi::c_int;
use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::null_mut;

use super::context::DeviceContext;
use super::ffi;
use super::library::status;
use super::owned::OwnedObject;

/// A completion queue, with or without a completion channel of its own.
pub struct Cq<'a> {
    context: &'a DeviceContext<'a>,
    /// The `ibv_cq`. It is declared before the channel because it must be destroyed first.
    pub(super) object: OwnedObject<'a>,
    channel: Option<OwnedObject<'a>>,
}

impl<'a> Cq<'a> {
    /// Creates a small queue. `with_channel` gives it a channel, so that it can signal events.
    pub fn new(context: &'a DeviceContext<'a>, with_channel: bool) -> io::Result<Self> {
        const ENTRIES: c_int = 16;
        /// The completion vector (interrupt) that signals the queue's events.
        const VECTOR: c_int = 0;
        let (library, device) = (context.library, context.object.pointer);
        // SAFETY: the context is open, and the result borrows it.
        let channel = with_channel.then(|| unsafe {
            let channel = (library.ibv_create_comp_channel)(device);
            OwnedObject::new(channel, library.ibv_destroy_comp_channel)
        });
        let channel = channel.transpose()?;
        let events = channel.as_ref().map_or(null_mut(), |owned| owned.pointer);
        // SAFETY: the result borrows the context, and drops the channel after the queue.
        let object = unsafe {
            let cq = (library.ibv_create_cq)(device, ENTRIES, null_mut(), events, VECTOR);
            OwnedObject::new(cq, library.ibv_destroy_cq)
        }?;
        Ok(Self {
            context,
            object,
            channel,
        })
    }

    /// Resizes the queue to hold at least `entries` completions.
    pub fn resize(&self, entries: c_int) -> io::Result<()> {
        // SAFETY: the queue is live.
        status(unsafe { (self.context.library.ibv_resize_cq)(self.object.pointer, entries) })
    }

    /// Takes the next completion, if there is one, and returns its `ibv_wc_status`.
    pub fn poll(&self) -> io::Result<Option<u32>> {
        let mut completion = ffi::Completion::default();
        // SAFETY: the queue is live, and there is room for the one completion that is asked for.
        match unsafe { (self.context.ops().poll_cq)(self.object.pointer, 1, &mut completion) } {
            ..0 => Err(io::Error::other("the queue cannot be polled")),
            count => Ok((count > 0).then_some(completion.status)),
        }
    }

    /// Requests an event for the next completion, and returns the channel's descriptor, which will then become
    /// readable. Fails if the queue has no channel.
    pub fn arm(&self) -> io::Result<BorrowedFd<'_>> {
        /// The value of `solicited_only` with which every completion raises the event.
        const ANY_COMPLETION: c_int = 0;
        let channel = self.channel.as_ref().ok_or(io::ErrorKind::Unsupported)?;
        // SAFETY: the queue is live.
        status(unsafe { (self.context.ops().req_notify_cq)(self.object.pointer, ANY_COMPLETION) })?;
        let channel = channel.pointer.cast::<ffi::CompChannelPrefix>();
        // SAFETY: an `ibv_comp_channel` starts with these fields, and keeps its descriptor open.
        Ok(unsafe { BorrowedFd::borrow_raw((*channel).fd) })
    }

    /// Waits, with no time limit, for an event on the channel, and acknowledges it.
    pub fn take_event(&self) -> io::Result<()> {
        let channel = self.channel.as_ref().ok_or(io::ErrorKind::Unsupported)?;
        let library = self.context.library;
        // SAFETY: the channel is live.
        status(unsafe {
            (library.ibv_get_cq_event)(channel.pointer, &mut null_mut(), &mut null_mut())
        })?;
        // SAFETY: the event was this queue's, since the channel has no other.
        unsafe { (library.ibv_ack_cq_events)(self.object.pointer, 1) };
        Ok(())
    }
}
