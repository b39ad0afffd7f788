//! `/dev/infiniband/uverbsN`

use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use abi::verbs::{IoctlHeader, RDMA_VERBS_IOCTL};
use abi::{Adopt, EmptyGids, Identify, Map, Message, Packed, Receive, Ring};
use proxycore::doorbells::{self, Start};
use proxycore::{Caller, CallerAccess, Device, Errno, Failure, Mapping, ProcessAccess, Session};
use zerocopy::FromBytes;

use crate::access::DirectAccess;
use crate::greeting::{Attachments, NO_PRELOAD, errno_of, exchange};
use crate::packed::PackedAccess;
use crate::{Ioctl, Node, Reply, Write};

/// No command that makes a descriptor is longer.
const MAX_WRAPPED_WRITE: u64 = 4096;

pub struct UverbsNode {
    pub device: Arc<Device>,
    pub sandbox: Arc<dyn ProcessAccess>,
    /// The host node's `st_rdev`.
    pub host_device: u64,
}

pub struct UverbsFile {
    session: Session,
    attachments: Attachments,
    /// Whether a preload has spoken on it, or the lack of one has been reported.
    is_greeted: AtomicBool,
}

impl Node for UverbsNode {
    type File = UverbsFile;

    const REPLIES_LAST: bool = true;

    fn open(&self, caller: Caller) -> Result<UverbsFile, Errno> {
        let session = Session::open(&self.device, caller).map_err(|failure| errno_of(&failure))?;
        Ok(UverbsFile {
            session,
            attachments: Attachments::default(),
            is_greeted: AtomicBool::new(false),
        })
    }

    /// libibverbs closes a node whose number is not the host's.
    fn closed_unused(&self, opener: Caller) {
        self.report_no_preload(opener);
    }

    fn ioctl(
        &self,
        file: &Arc<UverbsFile>,
        Ioctl {
            caller,
            request,
            address,
            input,
        }: Ioctl<'_>,
        reply: Reply,
    ) {
        let sandbox = &*self.sandbox;
        let access = DirectAccess::of_ioctl(sandbox, caller);
        match request {
            RDMA_VERBS_IOCTL => {
                let result = self.attach_first(file, caller).and_then(|()| {
                    let header = IoctlHeader::read_from_bytes(input).map_err(|_| Errno::EINVAL)?;
                    file.session.ioctl(&access, address, &header)
                });
                if matches!(result, Err(Failure::Needs(_)))
                    && !file.is_greeted.swap(true, Ordering::Relaxed)
                {
                    self.report_no_preload(caller);
                }
                reply.ioctl(
                    result
                        .map(|_| &[][..])
                        .map_err(|failure| errno_of(&failure)),
                );
            }
            Packed::REQUEST => exchange(input, reply, |mut packed: Packed| {
                let address = packed.argument;
                let access = PackedAccess::new(&access, &mut packed);
                let result = (self.attach_first(file, caller))
                    .and_then(|()| file.session.ioctl_at(&access, address));
                packed.errno = result.map_or_else(|failure| errno_of(&failure).0, |_| 0);
                Ok(packed)
            }),
            Identify::REQUEST => {
                file.is_greeted.store(true, Ordering::Relaxed);
                exchange(input, reply, |asked| {
                    file.attachments
                        .identify(sandbox, caller, asked, self.host_device)
                });
            }
            Adopt::REQUEST => exchange(input, reply, |Adopt { pid }| {
                let adopted = self.reported(caller, "delegate", sandbox.adopt(caller, pid));
                adopted.map(|pid| Adopt { pid })
            }),
            Ring::REQUEST => exchange(input, reply, |ring| start_ringer(file, caller, ring)),
            Map::REQUEST => exchange(input, reply, |asked| map(&file.session, &access, asked)),
            Receive::REQUEST => exchange(input, reply, |wrapped| {
                self.receive(file, access.with_fd_socket(), wrapped)
            }),
            EmptyGids::REQUEST => exchange(input, reply, |asked| {
                self.empty_gids(&file.session, caller, asked)
            }),
            _ => reply.ioctl(Err(Errno::ENOTTY)),
        }
    }

    fn write(&self, file: &Arc<UverbsFile>, Write { caller, bytes, .. }: Write<'_>, reply: Reply) {
        let access = DirectAccess::of_write(&*self.sandbox, caller, &file.attachments);
        match file.session.write(&access, bytes) {
            Ok(_) => reply.written(bytes.len()),
            Err(failure) => reply.error(errno_of(&failure)),
        }
    }
}

impl UverbsNode {
    /// Answers an [`EmptyGids`].
    pub(crate) fn empty_gids(
        &self,
        session: &Session,
        caller: Caller,
        mut asked: EmptyGids,
    ) -> Result<EmptyGids, Failure> {
        session.mark_empty_gids(caller, asked.port, &mut asked.slots)?;
        let name = self.device.name.bytes().chain(std::iter::repeat(0));
        (asked.device.as_flattened_mut().iter_mut().zip(name))
            .for_each(|(place, byte)| *place = byte);
        Ok(asked)
    }

    pub(crate) fn report_no_preload(&self, caller: Caller) {
        let failure = Failure::refused(Errno::ENOENT, NO_PRELOAD);
        self.device
            .grant
            .report(caller, &self.device.name, "open", &failure);
        self.sandbox.tell(caller, NO_PRELOAD);
    }

    /// A program with no preload sends no `Identify`.
    fn attach_first(&self, file: &UverbsFile, caller: Caller) -> Result<(), Failure> {
        if !file.attachments.is_empty() {
            return Ok(());
        }
        let attached = file.attachments.attach(&*self.sandbox, caller);
        self.reported(caller, "ioctl", attached)
    }

    fn receive(
        &self,
        file: &UverbsFile,
        access: DirectAccess<'_>,
        wrapped: Receive,
    ) -> Result<Receive, Failure> {
        let caller = access.caller();
        let fd_socket = self.reported(
            caller,
            "mailbox",
            self.sandbox.fd_socket(caller, wrapped.fd_socket as i32),
        )?;
        let handover = match wrapped.length {
            0 => file.session.ioctl_at(&access, wrapped.address)?,
            1..=MAX_WRAPPED_WRITE => {
                let mut bytes = vec![0; wrapped.length as usize];
                access.read(&mut [(wrapped.address, &mut bytes)])?;
                file.session.write(&access, &bytes)?
            }
            _ => return Err(Errno::EINVAL.into()),
        };
        let Some(handover) = handover else {
            return Ok(Receive {
                length: 0,
                ..wrapped
            });
        };
        self.sandbox
            .post(fd_socket.as_fd(), handover.descriptor.as_fd())?;
        Ok(Receive {
            address: handover.address,
            length: handover.width as u64,
            ..wrapped
        })
    }

    fn reported<T>(
        &self,
        caller: Caller,
        operation: &'static str,
        result: Result<T, Failure>,
    ) -> Result<T, Failure> {
        result.inspect_err(|failure| {
            self.device
                .grant
                .report(caller, &self.device.name, operation, failure)
        })
    }
}

/// Answers a [`Map`].
pub(crate) fn map(session: &Session, access: &dyn CallerAccess, map: Map) -> Result<Map, Failure> {
    let mapping = Mapping {
        address: map.address,
        length: map.length,
        protection: map.protection,
        flags: map.flags,
        offset: map.offset,
    };
    let address = session.map(access, mapping)?;
    Ok(Map { address, ..map })
}

fn start_ringer(file: &UverbsFile, caller: Caller, ring: Ring) -> Result<Ring, Failure> {
    let start = Start {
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
