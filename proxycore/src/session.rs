//! One open of a uverbs node by the tenant, the sandbox's untrusted code.
//!
//! A request is decoded and checked, passes the device's filters, is counted against the limits of
//! the tenant's grant, and is made on the host's file, which is the real device's open uverbs file.
//! Then its outputs are copied back.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use zerocopy::IntoBytes;

use crate::account::{CallEnv, WatchOwner};
use crate::context::UverbsContext;
use crate::decode::{self, Rejected};
use crate::doorbells::{self, RingerStart, RunningRinger};
use crate::gids;
use crate::policy::{Features, Resource};
use crate::schema::{Driver, Role, Verb, methods};
use crate::trace::TraceSubject;
use crate::{Call, Caller, CallerAccess, Charge, Errno, Failure, MmapArgs, Need, ProxiedDevice};
use abi::verbs::IoctlHeader;

/// A descriptor that a call made, to be passed to the tenant.
#[derive(Debug)]
pub struct Handover {
    /// The proxy's copy of the descriptor.
    pub descriptor: OwnedFd,
    /// Where in the tenant's memory the descriptor's number belongs, once the tenant has one.
    pub address: u64,
    /// The size of that number, in bytes.
    pub width: usize,
}

/// One open of a uverbs node. Dropping it closes the host's file.
pub struct UverbsSession {
    device: Arc<ProxiedDevice>,
    context: Arc<UverbsContext>,
    /// The charge against `open_files`. The context shares it, so it lasts until both the tenant's
    /// file and the host's are closed.
    _open_file: Arc<Charge>,
    /// How many files for asynchronous events the context has made.
    event_files: AtomicU64,
}

impl Drop for UverbsSession {
    fn drop(&mut self) {
        self.context.close();
    }
}

impl UverbsSession {
    /// Opens the host's file, if the grant's limit on open files allows it.
    pub fn open(device: &Arc<ProxiedDevice>, caller: Caller) -> Result<UverbsSession, Failure> {
        let started = device.grant.start_trace();
        let charge = device.grant.budget.charge(Resource::OpenFiles, 1);
        let opened = charge.map(Arc::new).and_then(|charge| {
            Ok(UverbsSession {
                device: Arc::clone(device),
                context: UverbsContext::open(device, caller, &charge)?,
                _open_file: charge,
                event_files: AtomicU64::new(0),
            })
        });
        device.finish(caller, TraceSubject::Named("open"), started, opened)
    }

    /// Serves an `RDMA_VERBS_IOCTL`, whose `header` was copied from `address` in the tenant's
    /// memory. Returns the descriptor that the call made, if any.
    pub fn ioctl(
        &self,
        access: &dyn CallerAccess,
        address: u64,
        header: &IoctlHeader,
    ) -> Result<Option<Handover>, Failure> {
        self.serve(access, |driver, features| {
            let has_one_event_file = self.event_files.load(SeqCst) == 1;
            decode::ioctl(
                driver,
                features,
                access,
                address,
                header,
                has_one_event_file,
            )
        })
    }

    /// Serves an `RDMA_VERBS_IOCTL` whose header must first be read from `address`.
    pub fn ioctl_at(
        &self,
        access: &dyn CallerAccess,
        address: u64,
    ) -> Result<Option<Handover>, Failure> {
        let mut header = IoctlHeader::default();
        access.read(&mut [(address, header.as_mut_bytes())])?;
        self.ioctl(access, address, &header)
    }

    /// Serves a legacy command. Returns the descriptor that it made, if any.
    pub fn write(
        &self,
        access: &dyn CallerAccess,
        bytes: &[u8],
    ) -> Result<Option<Handover>, Failure> {
        self.serve(access, |driver, features| {
            decode::write(driver, features, access, bytes)
        })
    }

    /// Checks an `mmap` of the node, and makes it in the caller. Returns the address.
    pub fn map(&self, access: &dyn CallerAccess, mapping: MmapArgs) -> Result<u64, Failure> {
        let (device, caller) = (&*self.device, access.caller());
        let started = device.grant.start_trace();
        let mapped = self
            .check_mapping(&mapping)
            .and_then(|()| self.context.lock()?.file.map(caller, mapping));
        device.finish(caller, TraceSubject::Mmap(&mapping), started, mapped)
    }

    /// Sets a bit for each GID slot of the port that is empty on the host, so that the tenant's
    /// library need not query those.
    pub fn mark_empty_gids(
        &self,
        caller: Caller,
        port: u64,
        bits: &mut [u64],
    ) -> Result<(), Failure> {
        let started = self.device.grant.start_trace();
        let marked = gids::mark_empty(self.context.lock()?.kernel(caller), port, bits);
        // A trace has this one line in place of the queries that the library will not send.
        let count: u32 = bits.iter().map(|word| word.count_ones()).sum();
        let arguments = format_args!("port={port} empty={count}");
        let subject = TraceSubject::Other("EMPTY_GID_SLOTS", &arguments);
        self.device.finish(caller, subject, started, marked)
    }

    /// Starts a task that rings this file's [`doorbells`] without the proxy. Fails with EOPNOTSUPP
    /// if the driver has no suitable doorbell, and while tracing, since a trace must show every
    /// doorbell. No failure is logged, because the doorbells then simply go through the proxy.
    pub fn ringer(&self, caller: Caller, start: RingerStart) -> Result<RunningRinger, Failure> {
        let ProxiedDevice { driver, grant, .. } = &*self.device;
        if grant.reporter.traces() || !doorbells::supports_ringer(driver) {
            return Err(Errno::EOPNOTSUPP.into());
        }
        self.context.lock()?.file.ringer(caller, driver, start)
    }

    fn check_mapping(&self, mapping: &MmapArgs) -> Result<(), Failure> {
        mapping.check_flags()?;
        self.device
            .driver
            .map_check
            .map_or(Ok(()), |check| check(mapping, &self.device.grant.features))
    }

    /// Decodes a request, performs it, and reports how it ended.
    fn serve(
        &self,
        access: &dyn CallerAccess,
        decode: impl FnOnce(&'static Driver, &Features) -> Result<Call, Rejected>,
    ) -> Result<Option<Handover>, Failure> {
        let (device, caller) = (&*self.device, access.caller());
        let started = device.grant.start_trace();
        let decoded = decode(device.driver, &device.grant.features);
        // A refusal, like a line of a trace, must name its caller.
        let may_be_anonymous = |call| started.is_none() && self.is_same_for_all(call);
        if access.is_anonymous() && !decoded.as_ref().is_ok_and(may_be_anonymous) {
            return Err(Failure::Needs(Need::Caller));
        }
        match decoded {
            Ok(mut call) => {
                let result = self.perform(access, &mut call);
                device.finish(caller, TraceSubject::Call(&call), started, result)
            }
            Err(Rejected { operation, failure }) => {
                let subject = TraceSubject::Named(operation);
                device.finish(caller, subject, started, Err(failure))
            }
        }
    }

    /// Whether a call does the same whoever makes it.
    fn is_same_for_all(&self, call: &Call) -> bool {
        let is_unfiltered = self
            .device
            .filters
            .iter()
            .all(|filter| filter.ignores(call));
        is_unfiltered && !call.needs_caller() && !call.makes_descriptor()
    }

    /// Makes a checked call, between the device's filters, and copies its outputs back.
    fn perform(
        &self,
        access: &dyn CallerAccess,
        call: &mut Call,
    ) -> Result<Option<Handover>, Failure> {
        let caller = access.caller();
        if call.makes_descriptor() && !access.has_fd_socket() {
            return Err(Failure::Needs(Need::FdSocket));
        }
        // gVisor can pass the host no dma-buf. NCCL and UCX try descriptor -1 first, and would take
        // the kernel's EBADF to mean that a real one will work. This makes them use host memory.
        if caller.program.is_some() && call.method.is(&methods::REG_DMABUF_MR) {
            return Err(Errno::EOPNOTSUPP.into());
        }
        let open = self.context.lock()?;
        for filter in &self.device.filters {
            filter.before(caller, call, &*open.file)?;
        }
        let start_watch =
            |pages, owner: &WatchOwner| access.watch(pages, self.context.on_loss(caller, owner));
        let env = CallEnv {
            kernel: open.kernel(caller),
            start_watch: &start_watch,
        };
        let result = open.account.call(env, call);
        drop(open);
        let result = result.map_err(|failure| explain_fault(call, failure));
        if result.is_ok() {
            let makes_event_file = call.method.is(&methods::ASYNC_EVENT_ALLOC)
                || (call.routing().verb == Verb::GetContext && call.makes_descriptor());
            self.event_files.fetch_add(makes_event_file.into(), SeqCst);
            self.lower_maxima(call);
            for filter in &self.device.filters {
                filter.after(caller, call)?;
            }
        }
        let handover = take_handover(call);
        result.and(decode::copy_back(call, access))?;
        Ok(handover)
    }

    /// Lowers the maxima in a device query to the policy's limits, so that libraries size
    /// themselves to those.
    fn lower_maxima(&self, call: &mut Call) {
        for arg in &mut call.args {
            for field in arg.payload.fields {
                if let Role::Maximum(resource) = field.role
                    && let Some(limit) = self.device.grant.budget.limits().explicit(resource)
                {
                    let lowered = field.read(&arg.bytes).min(limit);
                    field.write(&mut arg.bytes, lowered);
                }
            }
        }
    }
}

/// Adds the likely cause to the kernel's EFAULT for a registration by address.
fn explain_fault(call: &Call, failure: Failure) -> Failure {
    let start = call.region_address();
    let Some(start) = start.filter(|_| failure == Failure::Kernel(Errno::EFAULT)) else {
        return failure;
    };
    let reason = format!(
        "the memory at {start:#x} cannot be pinned: it is unmapped, lacks the rights asked for, or is a GPU's; \
         nvidia-peermem does not work behind the proxy, so register GPU memory by dma-buf, which takes \
         NVIDIA's open kernel module and at least NCCL 2.13, UCX 1.14 or libfabric 2.0, and on EFA \
         aws-ofi-nccl 1.20 or libfabric 2.5; give perftest --use_cuda_dmabuf"
    );
    Failure::explained(Errno::EFAULT, reason)
}

/// Takes the descriptor that the call made. Its number in the output becomes -1, since it is not a
/// number in the tenant's table. If the tenant gave no place for the number, the descriptor is
/// closed.
fn take_handover(call: &mut Call) -> Option<Handover> {
    let descriptor = call.created.take()?;
    call.args
        .iter_mut()
        .find_map(|arg| {
            let field = arg.field(Role::NewDescriptor)?;
            field.write(&mut arg.bytes, u64::MAX);
            Some((
                decode::output_address(arg)?.wrapping_add(field.offset as u64),
                field.size,
            ))
        })
        .map(|(address, width)| Handover {
            descriptor,
            address,
            width,
        })
}
