//! Tracks which programs are attached to an open file: those in which the worker, the host process that serves the
//! node, follows pointers inside a `write`.
//!
//! A `write` does not prove that its caller meant to use the node: a set-uid program can be given the descriptor as
//! its standard error. An ioctl does, so a program attaches by sending one.

use std::collections::VecDeque;

use abi::Identify;
use parking_lot::Mutex;
use proxycore::{Caller, Failure, Image, Need, ProcessAccess};

/// The programs that are attached to one open file, newest first. A program is known by its [`Image`], which changes at
/// `exec`. A fork has its parent's, and so counts as attached.
#[derive(Default)]
pub struct Attachments(Mutex<VecDeque<Image>>);

impl Attachments {
    /// The most programs that are remembered. One that is pushed out attaches again when it is next refused.
    const KEPT: usize = 16;

    /// Attaches the caller's program.
    pub fn attach(&self, sandbox: &dyn ProcessAccess, caller: Caller) -> Result<(), Failure> {
        self.add(sandbox.image(caller)?);
        Ok(())
    }

    /// Attaches a program whose image is already known.
    pub fn add(&self, image: Image) {
        let mut images = self.0.lock();
        if !images.contains(&image) {
            images.truncate(Attachments::KEPT - 1);
            images.push_front(image);
        }
    }

    pub fn contains(&self, image: &Image) -> bool {
        self.0.lock().contains(image)
    }

    pub fn is_empty(&self) -> bool {
        self.0.lock().is_empty()
    }

    /// Succeeds if the caller's program is attached, and otherwise asks the preload, our library in that program, to
    /// attach.
    pub fn require(&self, sandbox: &dyn ProcessAccess, caller: Caller) -> Result<(), Failure> {
        if self.contains(&sandbox.image(caller)?) {
            Ok(())
        } else {
            Err(Failure::Needs(Need::Attachment))
        }
    }

    /// Answers an [`Identify`] with the host's device number, and attaches the caller's program if it asks for that.
    pub fn identify(
        &self,
        sandbox: &dyn ProcessAccess,
        caller: Caller,
        asked: Identify,
        host_device: u64,
    ) -> Result<Identify, Failure> {
        if asked.attach != 0 {
            self.attach(sandbox, caller.with_nonce(asked.nonce))?;
        }
        Ok(Identify {
            host_device,
            ..asked
        })
    }
}
