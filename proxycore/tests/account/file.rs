//! A session on the fake kernel, with a method for each verbs call that the tests make.

use std::cell::RefCell;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use proxycore::policy::{Policy, Resource};
use proxycore::schema::{drivers, objects};
use proxycore::{
    Caller, CallerAccess, Failure, GrantState, OnLoss, ProxiedDevice, Refusal, Reporter, TraceLine,
    UverbsSession, Watch,
};

use crate::kernel::{FakeKernel, PAGE};
use crate::request::{FlatMemory, RequestBuilder};
use crate::sentry::FakeSentry;

// Values of `enum rdma_driver_id`.
const RXE: u32 = 14;
pub const MLX5: u32 = 1;
pub const BNXT_RE: u32 = 6;

/// Makes a grant. `limits` is the body of the policy's `[limits]`.
pub fn grant(limits: &str) -> Arc<GrantState> {
    let policy = Policy::from_toml(&format!("[limits]\n{limits}")).unwrap();
    GrantState::new(&policy, Arc::new(NullReporter), PAGE)
}

/// One open uverbs file, and the fake kernel behind it.
pub struct TestFile {
    pub kernel: FakeKernel,
    grant: Arc<GrantState>,
    session: UverbsSession,
    /// The fake of gVisor's kernel, if the tenant is a gVisor program.
    pub sentry: Option<FakeSentry>,
}

/// The arguments of a registration.
#[derive(Clone, Copy, Debug)]
pub struct Registration {
    pub start: u64,
    pub length: u64,
    pub access: u64,
}

impl TestFile {
    pub fn open(grant: &Arc<GrantState>) -> Result<TestFile, Failure> {
        TestFile::with_driver(grant, RXE)
    }

    pub fn with_driver(grant: &Arc<GrantState>, id: u32) -> Result<TestFile, Failure> {
        let kernel = FakeKernel::default();
        let device = Arc::new(ProxiedDevice {
            name: "rxe0".to_owned(),
            driver: drivers::by_id(id).unwrap(),
            grant: grant.clone(),
            host: Box::new(kernel.clone()),
            filters: Vec::new(),
        });
        Ok(TestFile {
            session: UverbsSession::open(&device, Caller::default())?,
            grant: grant.clone(),
            kernel,
            sentry: None,
        })
    }

    pub fn used(&self, resource: Resource) -> u64 {
        self.grant.budget.used(resource)
    }

    /// Asserts that the charges equal what the kernel holds. The grant must have no other file.
    #[track_caller]
    pub fn assert_exact(&self) {
        let count =
            |object: proxycore::schema::ObjectType| self.kernel.handles(object.id).len() as u64;
        let charged = [Resource::PinnedBytes, Resource::Mrs, Resource::Pds].map(|it| self.used(it));
        assert_eq!(
            charged,
            [self.kernel.pinned(), count(objects::MR), count(objects::PD)]
        );
    }

    /// Writes a plain legacy command, and returns its response.
    fn command(&self, number: u32, request: &[u8], response_len: u16) -> Result<Vec<u8>, Failure> {
        let words = [
            2 + u16::try_from(request.len()).unwrap() / 4,
            response_len / 4,
        ]
        .map(u16::to_le_bytes);
        let bytes = [&number.to_le_bytes(), words.as_flattened(), request].concat();
        let response = FakeCaller(RefCell::default(), self.sentry.clone());
        self.session.write(&response, &bytes)?;
        Ok(response.0.into_inner())
    }

    /// Writes a command made of 64-bit words, and returns the first 32 bits of its response, where
    /// a new handle is.
    fn handle_from(&self, number: u32, request: &[u64], response_len: u16) -> Result<u32, Failure> {
        let request: Vec<_> = request.iter().flat_map(|it| it.to_le_bytes()).collect();
        let response = self.command(number, &request, response_len)?;
        Ok(response
            .first_chunk()
            .map_or(0, |it| u32::from_le_bytes(*it)))
    }

    pub fn query_device(&self) -> Vec<u8> {
        self.command(1, &[0; 8], 176).unwrap()
    }

    pub fn alloc_pd(&self) -> Result<u32, Failure> {
        self.handle_from(3, &[0], 4)
    }

    pub fn dealloc_pd(&self, handle: u32) -> Result<(), Failure> {
        self.command(4, &handle.to_le_bytes(), 0).map(drop)
    }

    /// Registers a region. Every region has the I/O address 0, so the kernel tells them apart by
    /// length alone.
    pub fn register(&self, memory: Registration) -> Result<u32, Failure> {
        self.handle_from(
            9,
            &[0, memory.start, memory.length, 0, memory.access << 32],
            12,
        )
    }

    pub fn reregister(
        &self,
        handle: u32,
        changes: u64,
        memory: Registration,
    ) -> Result<(), Failure> {
        let subject = u64::from(handle) | changes << 32;
        let request = [
            0,
            subject,
            memory.start,
            memory.length,
            0,
            memory.access << 32,
        ];
        self.handle_from(11, &request, 8).map(drop)
    }

    /// Sends an ioctl.
    pub fn method(&self, request: &RequestBuilder) -> Result<(), Failure> {
        let (header, memory) = request.lay_out();
        let access = FakeCaller(memory.into(), None);
        self.session.ioctl(&access, 0, &header).map(drop)
    }

    /// Registers a DEVX UMEM at address 0.
    pub fn register_umem(&self, length: u64) -> Result<(), Failure> {
        self.method(&RequestBuilder::named("mlx5", "DEVX_UMEM_REG").number("UMEM_REG_LEN", length))
    }

    pub fn deregister_umem(&self, handle: u32) -> Result<(), Failure> {
        self.method(
            &RequestBuilder::named("mlx5", "DEVX_UMEM_DEREG").number("HANDLE", handle.into()),
        )
    }

    pub fn register_dma_buf(&self, length: u64) -> Result<(), Failure> {
        self.method(&RequestBuilder::named("rxe", "REG_DMABUF_MR").number("LENGTH", length))
    }

    /// Makes a CQ with mlx5's request, and entries of 64 bytes. bnxt_re reads its buffer's address
    /// from the same offset.
    pub fn create_cq(&self, entries: u64, buffer: u64, doorbell: u64) -> Result<u32, Failure> {
        let no_channel = u64::from(u32::MAX);
        self.handle_from(18, &[0, 0, entries, no_channel, buffer, doorbell, 64], 16)
    }

    pub fn resize_cq(&self, handle: u32, entries: u64, buffer: u64) -> Result<(), Failure> {
        self.handle_from(19, &[0, u64::from(handle) | entries << 32, buffer, 64], 8)
            .map(drop)
    }

    pub fn destroy_cq(&self, handle: u32) -> Result<(), Failure> {
        self.handle_from(20, &[0, handle.into()], 8).map(drop)
    }

    pub fn deregister(&self, handle: u32) -> Result<(), Failure> {
        self.command(13, &handle.to_le_bytes(), 0).map(drop)
    }
}

/// A caller whose memory is one buffer: first the request of an ioctl, if any, and then the last
/// thing written to it.
struct FakeCaller(RefCell<Vec<u8>>, Option<FakeSentry>);

impl CallerAccess for FakeCaller {
    fn caller(&self) -> Caller {
        Caller {
            program: self.1.as_ref().map(|_| 1),
            ..Caller::default()
        }
    }

    fn watch(&self, pages: Range<u64>, on_loss: OnLoss) -> Result<Option<Watch>, Failure> {
        Ok(self.1.as_ref().map(|sentry| sentry.watch(pages, on_loss)))
    }

    fn read(&self, parts: &mut [(u64, &mut [u8])]) -> Result<(), Failure> {
        let memory = self.0.borrow();
        if memory.is_empty() {
            return Ok(());
        }
        FlatMemory(memory.clone()).read(parts)
    }

    fn write(&self, parts: &[(u64, &[u8])]) -> Result<(), Failure> {
        self.0.replace(parts[0].1.to_vec());
        Ok(())
    }

    fn descriptor(&self, _: i32) -> Result<Option<OwnedFd>, Failure> {
        Ok(None)
    }

    fn has_fd_socket(&self) -> bool {
        false
    }
}

struct NullReporter;

impl Reporter for NullReporter {
    fn refused(&self, _: Caller, _: &str, _: &'static str, _: &Refusal) {}

    fn traces(&self) -> bool {
        false
    }

    fn trace(&self, _: &TraceLine<'_>) {}
}
