//! The node `/dev/infiniband/uverbsN`, for a sandbox whose programs are ordinary processes on this host.
//!
//! It passes verbs ioctls and legacy writes to a `proxycore` session. It also answers the messages with which the
//! preload (our library in the sandbox) makes up for what CUSE lacks.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use abi::cast::low_u32;
use abi::verbs::{IoctlHeader, RDMA_VERBS_IOCTL};
use abi::{Adopt, EmptyGids, Identify, Map, Message, OpenMailbox, Packed, Ring};
use parking_lot::Mutex;
use proxycore::doorbells::{self, RingerStart};
use proxycore::{
    Caller, CallerAccess, Errno, Failure, Handover, MmapArgs, Need, ProcessAccess, ProxiedDevice,
    UverbsSession,
};
use zerocopy::FromBytes;

use crate::access::{DirectAccess, wrapped_write};
use crate::attachments::Attachments;
use crate::mailbox::Mailbox;
use crate::packed::{PackedAccess, PackedCall};
use crate::reply::{errno_of, exchange};
use crate::{CuseNode, Ioctl, Reply, Write};

/// The explanation for a program that opens the node without the preload.
pub const NO_PRELOAD: &str = "the program has not loaded rdmaproxy's preload, without which libibverbs cannot use the \
    device; keep LD_PRELOAD or /etc/ld.so.preload as the sandbox was given them, also in a nested root, and link \
    the program dynamically";

/// The node of one device that the sandbox was granted.
pub struct UverbsNode {
    /// The device, with the sandbox's policy and the counts of what it uses.
    pub device: Arc<ProxiedDevice>,
    /// The way to the memory and descriptors of the sandbox's processes.
    pub sandbox: Arc<dyn ProcessAccess>,
    /// The host node's `st_rdev`.
    pub host_device: u64,
}

/// One open of a [`UverbsNode`].
pub struct UverbsFile {
    session: UverbsSession,
    attachments: Attachments,
    /// Whether a preload has identified itself on this file, or the lack of one has been reported.
    is_preload_checked: AtomicBool,
    mailbox: Mutex<Option<Arc<Mailbox>>>,
}

impl CuseNode for UverbsNode {
    type File = UverbsFile;

    const REPLIES_LAST: bool = true;

    fn open(&self, caller: Caller) -> Result<UverbsFile, Errno> {
        let session =
            UverbsSession::open(&self.device, caller).map_err(|failure| errno_of(&failure))?;
        Ok(UverbsFile {
            session,
            attachments: Attachments::default(),
            is_preload_checked: AtomicBool::new(false),
            mailbox: Mutex::default(),
        })
    }

    /// Reports a missing preload: without one, libibverbs sees a device number that is not the host's, and closes the
    /// node at once.
    fn closed_unused(&self, opener: Caller) {
        self.report_no_preload(opener);
    }

    fn ioctl(&self, file: &UverbsFile, ioctl: Ioctl<'_>, reply: Reply) {
        let (caller, input) = (ioctl.caller, ioctl.input);
        let sandbox = &*self.sandbox;
        let access = |nonce| DirectAccess::of_ioctl(sandbox, caller.with_nonce(nonce));
        match ioctl.request {
            RDMA_VERBS_IOCTL => {
                let result = self.attach_first(file, caller).and_then(|()| {
                    let header = IoctlHeader::read_from_bytes(input).map_err(|_| Errno::EINVAL)?;
                    file.session.ioctl(&access(0), ioctl.address, &header)
                });
                if matches!(result, Err(Failure::Needs(_)))
                    && !file.is_preload_checked.swap(true, Ordering::Relaxed)
                {
                    self.report_no_preload(caller);
                }
                let result = result.map_err(|failure| errno_of(&failure));
                reply.ioctl(result.map(|_| &[][..]));
            }
            request if Packed::is_request(request) => match PackedCall::parse(input) {
                Some(mut packed) => {
                    let result = self.serve_packed(file, access(packed.head.nonce), &mut packed);
                    reply.ioctl(Ok(packed.answer(number_of(result))));
                }
                None => reply.ioctl(Err(Errno::EINVAL)),
            },
            Identify::REQUEST => {
                file.is_preload_checked.store(true, Ordering::Relaxed);
                exchange(input, reply, |asked| {
                    file.attachments
                        .identify(sandbox, caller, asked, self.host_device)
                });
            }
            Adopt::REQUEST => exchange(input, reply, |Adopt { pid }| {
                let adopted = sandbox.adopt(caller, pid).map(|pid| Adopt { pid });
                adopted.inspect_err(|failure| self.report(caller, "delegate", failure))
            }),
            Ring::REQUEST => exchange(input, reply, |ring| start_ringer(file, caller, ring)),
            Map::REQUEST => exchange(input, reply, |asked: Map| {
                map(&file.session, &access(asked.nonce), asked)
            }),
            OpenMailbox::REQUEST => exchange(input, reply, |asked: OpenMailbox| {
                let fd_socket = self.fd_socket(caller, asked.fd_socket)?;
                let memory = sandbox.share(fd_socket.as_fd(), abi::mailbox::SIZE)?;
                *file.mailbox.lock() = Some(Arc::new(Mailbox::new(memory, caller)));
                Ok(asked)
            }),
            EmptyGids::REQUEST => exchange(input, reply, |asked| {
                self.empty_gids(&file.session, caller, asked)
            }),
            _ => reply.ioctl(Err(Errno::ENOTTY)),
        }
    }

    fn mailbox(&self, file: &UverbsFile) -> Option<Arc<Mailbox>> {
        file.mailbox.lock().clone()
    }

    fn posted(&self, file: &UverbsFile, message: &[u8], mailbox: &Mailbox) {
        let Some(mut packed) = PackedCall::parse(message) else {
            return mailbox.turn_away();
        };
        let result = match needs_attachment(&packed.head) {
            true => Err(Failure::Needs(Need::Caller)),
            false => call_packed(&file.session, mailbox, &mut packed).map(drop),
        };
        mailbox.put(packed.answer(number_of(result)));
    }

    fn write(&self, file: &UverbsFile, Write { caller, bytes, .. }: Write<'_>, reply: Reply) {
        let access = DirectAccess::of_write(&*self.sandbox, caller, &file.attachments);
        match file.session.write(&access, bytes) {
            Ok(_) => reply.written(bytes.len()),
            Err(failure) => reply.error(errno_of(&failure)),
        }
    }
}

impl UverbsNode {
    /// Answers an [`EmptyGids`] with the port's empty slots and the device's name.
    pub(crate) fn empty_gids(
        &self,
        session: &UverbsSession,
        caller: Caller,
        mut asked: EmptyGids,
    ) -> Result<EmptyGids, Failure> {
        session.mark_empty_gids(caller, asked.port, &mut asked.slots)?;
        let name = self.device.name.bytes().chain(std::iter::repeat(0));
        (asked.device.as_flattened_mut().iter_mut().zip(name))
            .for_each(|(place, byte)| *place = byte);
        Ok(asked)
    }

    /// Logs that the caller has no preload, and tells it so on its standard error.
    pub(crate) fn report_no_preload(&self, caller: Caller) {
        let failure = Failure::refused(Errno::ENOENT, NO_PRELOAD);
        self.report(caller, "open", &failure);
        self.sandbox.tell_no_preload(caller);
    }

    /// Attaches the caller's program if none is attached yet, so that pointers in its writes are followed. A program
    /// with no preload sends no [`Identify`], so its first verbs ioctl attaches it.
    fn attach_first(&self, file: &UverbsFile, caller: Caller) -> Result<(), Failure> {
        if !file.attachments.is_empty() {
            return Ok(());
        }
        let attached = file.attachments.attach(&*self.sandbox, caller);
        attached.inspect_err(|failure| self.report(caller, "ioctl", failure))
    }

    /// Makes the call that a [`Packed`] stands for, and sends any descriptor that it creates on the caller's socket.
    fn serve_packed(
        &self,
        file: &UverbsFile,
        access: DirectAccess<'_>,
        packed: &mut PackedCall,
    ) -> Result<(), Failure> {
        let caller = access.caller();
        if needs_attachment(&packed.head) {
            file.attachments.require(&*self.sandbox, caller)?;
        }
        self.attach_first(file, caller)?;
        if packed.head.has_fd_socket == 0 {
            return call_packed(&file.session, &access, packed).map(drop);
        }
        let fd_socket = self.fd_socket(caller, packed.head.fd_socket)?;
        if let Some(handover) = call_packed(&file.session, &access.with_fd_socket(), packed)? {
            self.sandbox
                .post(fd_socket.as_fd(), handover.descriptor.as_fd())?;
            (packed.head.place, packed.head.width) =
                (handover.address, low_u32(handover.width as u64));
        }
        Ok(())
    }

    /// Copies the caller's descriptor socket.
    fn fd_socket(&self, caller: Caller, number: i32) -> Result<OwnedFd, Failure> {
        let copied = self.sandbox.fd_socket(caller, number);
        copied.inspect_err(|failure| self.report(caller, "descriptor", failure))
    }

    /// Logs and counts a failure that happened outside any call of a session.
    pub(crate) fn report(&self, caller: Caller, operation: &'static str, failure: &Failure) {
        let device = &self.device;
        device
            .grant
            .report(caller, &device.name, operation, failure);
    }
}

/// Whether a call is a `write` by a program that may not have meant to use the node. The preload adds a descriptor
/// socket only to one that has passed that check.
fn needs_attachment(packed: &Packed) -> bool {
    packed.count != 0 && packed.is_own_node == 0 && packed.has_fd_socket == 0
}

/// The number of the error that the caller sees, or 0.
fn number_of(result: Result<(), Failure>) -> i32 {
    result.map_or_else(|failure| errno_of(&failure).0, |()| 0)
}

/// Makes the verbs ioctl or the `write` in `packed`. Memory outside its copy is reached through `outer`.
fn call_packed(
    session: &UverbsSession,
    outer: &dyn CallerAccess,
    packed: &mut PackedCall,
) -> Result<Option<Handover>, Failure> {
    let Packed {
        argument, count, ..
    } = packed.head;
    let access = PackedAccess::new(outer, packed);
    match count {
        0 => session.ioctl_at(&access, argument),
        _ => session.write(&access, &wrapped_write(&access, argument, count.into())?),
    }
}

/// Answers a [`Map`]: has the session map the host's real device into the caller.
pub(crate) fn map(
    session: &UverbsSession,
    access: &dyn CallerAccess,
    map: Map,
) -> Result<Map, Failure> {
    let mapping = MmapArgs {
        address: map.address,
        length: map.length,
        protection: map.protection,
        flags: map.flags,
        offset: map.offset,
    };
    let address = session.map(access, mapping)?;
    Ok(Map { address, ..map })
}

/// Answers a [`Ring`]: starts a ringer, a task in the caller's address space that may only ring doorbells.
fn start_ringer(file: &UverbsFile, caller: Caller, ring: Ring) -> Result<Ring, Failure> {
    let start = RingerStart {
        seed: ring.pid,
        entry: ring.entry,
        stack: ring.stack,
        state: ring.state,
    };
    let ringer = file.session.ringer(caller, start)?;
    Ok(Ring {
        pid: ringer.pid,
        descriptor: ringer.descriptor.into(),
        requests: ringer.requests,
        stride: doorbells::STRIDE,
        count: doorbells::COUNT,
        ..ring
    })
}
