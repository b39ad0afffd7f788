//! What every node of ours does for the preload: say which host node it stands for, and attach programs.

use std::collections::VecDeque;

use abi::{Identify, need};
use parking_lot::Mutex;
use proxycore::{Caller, Errno, Failure, Image, Need, ProcessAccess};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::Reply;

/// Why a program that opens a node may get no further.
pub const NO_PRELOAD: &str = "the program has not loaded rdmaproxy's preload, without which libibverbs cannot use the \
    device; keep LD_PRELOAD or /etc/ld.so.preload as the sandbox was given them, also in a nested root, and link \
    the program dynamically";

/// The programs in which pointers inside a `write` are followed.
///
/// A `write` is not proof of intent: a set-uid program can be given the descriptor as its standard
/// error. An ioctl is. Forks of an attached program count as attached.
#[derive(Default)]
pub struct Attachments(Mutex<VecDeque<Image>>);

impl Attachments {
    /// One that is pushed out attaches again when it is next refused.
    const KEPT: usize = 16;

    pub fn attach(&self, sandbox: &dyn ProcessAccess, caller: Caller) -> Result<(), Failure> {
        self.add(sandbox.image(caller)?);
        Ok(())
    }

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

    pub fn require(&self, sandbox: &dyn ProcessAccess, caller: Caller) -> Result<(), Failure> {
        if self.contains(&sandbox.image(caller)?) {
            Ok(())
        } else {
            Err(Failure::Needs(Need::Attachment))
        }
    }

    /// Answers an [`Identify`].
    pub fn identify(
        &self,
        sandbox: &dyn ProcessAccess,
        caller: Caller,
        asked: Identify,
        host_device: u64,
    ) -> Result<Identify, Failure> {
        if asked.attach != 0 {
            self.attach(sandbox, caller)?;
        }
        Ok(Identify {
            host_device,
            ..asked
        })
    }
}

/// Answers an ioctl whose argument is a message.
pub fn exchange<M: FromBytes + IntoBytes + Immutable>(
    input: &[u8],
    reply: Reply,
    answer: impl FnOnce(M) -> Result<M, Failure>,
) {
    match M::read_from_bytes(input)
        .map_err(|_| Errno::EINVAL.into())
        .and_then(answer)
    {
        Ok(message) => reply.ioctl(Ok(message.as_bytes())),
        Err(failure) => reply.ioctl(Err(errno_of(&failure))),
    }
}

pub fn errno_of(failure: &Failure) -> Errno {
    match failure {
        Failure::Kernel(errno) => *errno,
        Failure::Explained(refusal) | Failure::Refused(refusal) | Failure::Lost(refusal) => {
            refusal.errno
        }
        Failure::Needs(Need::Delegate) => Errno(need::DELEGATE),
        Failure::Needs(Need::FdSocket) => Errno(need::FD_SOCKET),
        Failure::Needs(Need::Attachment) => Errno(need::ATTACHMENT),
        Failure::Needs(Need::Memory) => Errno(need::MEMORY),
        Failure::Needs(Need::Later) => Errno(need::LATER),
    }
}
