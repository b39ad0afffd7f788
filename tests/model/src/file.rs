//! The model of what the kernel keeps for one open uverbs file: its objects, its event files, and the device
//! pages that it may map.

use std::collections::BTreeMap;
use std::io::Write;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use abi::cast::to_usize;
use passthrough::{Processes, SharedFile};
use proxycore::{Caller, Errno, Failure, MmapArgs, ProcessAccess};
use rustix::fs::{MemfdFlags, fstat, ftruncate, memfd_create};

use crate::bytes::build_struct;
use crate::request::{IoctlRequest, Result, ensure, errno};

/// The modelled device's page size in bytes.
pub const PAGE: u64 = 4096;

/// The core's object types, from `enum uverbs_default_objects`.
pub mod kind {
    /// The device, which has methods and no instances.
    pub const DEVICE: u16 = 0;
    /// A protection domain.
    pub const PD: u16 = 1;
    /// A file for completion events.
    pub const COMP_CHANNEL: u16 = 2;
    /// A completion queue.
    pub const CQ: u16 = 3;
    /// A queue pair.
    pub const QP: u16 = 4;
    /// A shared receive queue.
    pub const SRQ: u16 = 5;
    /// An address handle.
    pub const AH: u16 = 6;
    /// A memory region.
    pub const MR: u16 = 7;
    /// A piece of the device's own memory.
    pub const DM: u16 = 14;
    /// A file for asynchronous events.
    pub const ASYNC_EVENT: u16 = 16;
    /// A DMA handle, which holds PCIe steering hints.
    pub const DMAH: u16 = 17;
    /// Device pages that are exported as a dma-buf.
    pub const DMABUF: u16 = 18;
    /// A completion counter.
    pub const COMP_CNTR: u16 = 19;
}

/// The type of a reliably connected queue pair.
pub const QPT_RC: u64 = 2;
/// The type of a queue pair for unreliable datagrams.
pub const QPT_UD: u64 = 4;

/// An object that has a handle, like the kernel's `ib_uobject`.
#[derive(Default)]
pub struct Uobject {
    /// The object's type: one of [`kind`], or a driver's own.
    pub kind: u16,
    /// The handles of the objects that cannot be destroyed before this one.
    pub uses: Vec<u32>,
    /// The device's id for the object, such as a QP number or a memory key.
    pub number: u64,
    /// What else is kept for this type of object.
    pub state: ObjectState,
}

/// The state that only some types of object have.
#[derive(Default)]
pub enum ObjectState {
    /// The type has no state of its own.
    #[default]
    None,
    /// A memory region.
    Region {
        /// Its size in bytes.
        length: u64,
        /// The address by which the device knows its start.
        iova: u64,
    },
    /// A queue pair.
    Qp(Qp),
    /// A completion counter's two values, for successes and for errors.
    Counter([u64; 2]),
}

/// The state of a queue pair.
#[derive(Default)]
pub struct Qp {
    /// The transport, such as [`QPT_RC`].
    pub qp_type: u64,
    /// The `ib_qp_state`.
    pub state: u64,
    /// The library's cookie, which the QP's asynchronous events carry.
    pub user_handle: u64,
    /// Whether the QP receives through a shared receive queue.
    pub has_srq: bool,
    /// How many asynchronous events the QP has raised.
    pub events: u64,
    /// The mmap offset of the QP's doorbell page.
    pub doorbell: u64,
    /// For mlx5: the send queue's address in the caller, its number of entries, and the address of the
    /// doorbell record.
    pub rings: Option<(u64, u64, u64)>,
}

/// A range of device pages that the file may map, like the kernel's `rdma_user_mmap_entry`.
pub struct MmapEntry {
    /// The mmap offset that selects the range.
    pub offset: u64,
    /// The range's size in bytes, which a mapping must match.
    pub length: u64,
    /// Whether the range may be mapped for writing.
    pub is_writable: bool,
    /// The handle of the object whose destruction removes the entry, if any.
    pub owner: Option<u32>,
}

/// One open uverbs file. When it is dropped, it logs the types of the objects that were left.
pub struct UverbsFile {
    /// Whether `GET_CONTEXT` has succeeded.
    pub has_context: bool,
    /// The live objects, by handle.
    pub objects: BTreeMap<u32, Uobject>,
    /// The [`Uobject::number`] that the next object will get.
    pub next_number: u64,
    /// The event files, each of which is a socket pair: its object type, the inode of the end that the caller
    /// got, and the model's end.
    event_files: Vec<(u16, u64, UnixStream)>,
    /// The ranges that may be mapped, each with its offset in `memory`.
    mmap_entries: Vec<(MmapEntry, u64)>,
    /// A memfd that stands for the device's pages.
    memory: SharedFile,
    /// How many bytes of `memory` have been given to entries. None is reused.
    memory_used: u64,
    /// The proxy's access to its callers' memory.
    processes: Arc<Processes>,
}

impl UverbsFile {
    /// Opens a file, which has no context yet.
    pub fn new(processes: &Arc<Processes>) -> Result<UverbsFile> {
        let memory = memfd_create("device", MemfdFlags::CLOEXEC).map_err(errno)?;
        ftruncate(&memory, 64 << 20).map_err(errno)?;
        Ok(UverbsFile {
            has_context: false,
            objects: BTreeMap::new(),
            next_number: 0x100,
            event_files: Vec::new(),
            mmap_entries: Vec::new(),
            memory: processes.share(memory),
            memory_used: 0,
            processes: Arc::clone(processes),
        })
    }

    /// Returns the handle that the next object will get: the lowest that is free.
    pub fn next_handle(&self) -> u32 {
        (0..)
            .find(|handle| !self.objects.contains_key(handle))
            .unwrap_or_default()
    }

    /// Creates an object, and returns its handle. The call must come from the caller's task, since the kernel
    /// charges that task's rdma cgroup.
    pub fn create(
        &mut self,
        request: &IoctlRequest<'_>,
        kind: u16,
        uses: Vec<u32>,
        state: ObjectState,
    ) -> Result<u32> {
        request.require_callers_task()?;
        let handle = self.next_handle();
        self.objects.insert(
            handle,
            Uobject {
                kind,
                uses,
                number: self.next_number,
                state,
            },
        );
        self.next_number += 1;
        Ok(handle)
    }

    /// Creates an object, and stores its handle in attribute `id`.
    pub fn create_in(
        &mut self,
        request: &mut IoctlRequest<'_>,
        id: u16,
        kind: u16,
        uses: Vec<u32>,
        state: ObjectState,
    ) -> Result {
        let handle = self.create(request, kind, uses, state)?;
        request.put_handle(id, handle)
    }

    /// Checks that `handle` names an object of the type `kind`, and returns it as a key of [`Self::objects`].
    pub fn lookup(&self, handle: u64, kind: u16) -> Result<u32> {
        let handle = u32::try_from(handle).map_err(|_| Errno::ENOENT)?;
        let object = self.objects.get(&handle).ok_or(Errno::ENOENT)?;
        ensure(object.kind == kind, Errno::EINVAL).map(|()| handle)
    }

    /// Reads the handle in attribute `id`, and checks it like [`Self::lookup`].
    pub fn handle(&self, request: &IoctlRequest<'_>, id: u16, kind: u16) -> Result<u32> {
        self.lookup(request.number(id, 0)?, kind)
    }

    /// Returns the state of the object `handle`, which must exist.
    pub fn state(&mut self, handle: u32) -> &mut ObjectState {
        &mut self
            .objects
            .get_mut(&handle)
            .expect("the handle was looked up")
            .state
    }

    /// Destroys the object whose handle is in attribute `id`, which must have the method's own type. Fails
    /// with EBUSY if another object uses it.
    pub fn destroy(&mut self, request: &IoctlRequest<'_>, id: u16) -> Result<Uobject> {
        let handle = self.handle(request, id, request.object)?;
        ensure(
            self.objects
                .values()
                .all(|other| !other.uses.contains(&handle)),
            Errno::EBUSY,
        )?;
        self.mmap_entries
            .retain(|(entry, _)| entry.owner != Some(handle));
        self.objects.remove(&handle).ok_or(Errno::ENOENT)
    }

    /// Creates an event file of the type `kind`, and makes it the descriptor that the call returns.
    pub fn new_event_file(&mut self, request: &mut IoctlRequest<'_>, kind: u16) -> Result {
        let (ours, theirs) = UnixStream::pair()?;
        self.event_files
            .push((kind, fstat(&theirs).map_err(errno)?.st_ino, ours));
        request.created = Some(theirs.into());
        Ok(())
    }

    /// Returns the model's end of the event file in attribute `id`, or `None` if the attribute is absent.
    /// Fails with EBADF unless it has the type `kind` and belongs to this uverbs file.
    pub fn event_file(
        &self,
        request: &IoctlRequest<'_>,
        id: u16,
        kind: u16,
    ) -> Result<Option<&UnixStream>> {
        let Some(number) = request.optional(id, 0)? else {
            return Ok(None);
        };
        let inode = fstat(request.descriptor(number)?).map_err(errno)?.st_ino;
        let found = self
            .event_files
            .iter()
            .find(|file| (file.0, file.1) == (kind, inode));
        found.map(|(_, _, ours)| Some(ours)).ok_or(Errno::EBADF)
    }

    /// Writes an `ib_uverbs_async_event_desc` to the first file for asynchronous events.
    pub fn send_async_event(&self, user_handle: u64, event: u64) -> Result {
        let first = self
            .event_files
            .iter()
            .find(|file| file.0 == kind::ASYNC_EVENT);
        let mut stream = &first.ok_or(Errno::EINVAL)?.2;
        Ok(stream.write_all(&build_struct(16, &[(0, 8, user_handle), (8, 4, event)]))?)
    }

    /// Allocates zeroed device pages, and lets the file map them.
    pub fn add_mmap_entry(&mut self, entry: MmapEntry) {
        let memory_offset = self.memory_used;
        self.memory_used += entry.length;
        self.mmap_entries.push((entry, memory_offset));
    }

    fn entry(&self, offset: u64) -> Result<&(MmapEntry, u64)> {
        self.mmap_entries
            .iter()
            .find(|(entry, _)| entry.offset == offset)
            .ok_or(Errno::EINVAL)
    }

    /// Handles `mmap`: maps one whole entry into the caller, and returns its address there.
    pub fn map(&self, caller: Caller, mapping: MmapArgs) -> std::result::Result<u64, Failure> {
        let (entry, memory_offset) = self.entry(mapping.offset)?;
        ensure(
            mapping.flags & libc::MAP_SHARED != 0
                && mapping.length.next_multiple_of(PAGE) == entry.length,
            Errno::EINVAL,
        )?;
        ensure(
            entry.is_writable || mapping.protection & libc::PROT_WRITE == 0,
            Errno::EPERM,
        )?;
        self.processes.map(
            caller,
            &self.memory,
            MmapArgs {
                offset: *memory_offset,
                ..mapping
            },
        )
    }

    /// Reads the first page of the entry with this mmap offset, as the device would see it.
    pub fn page(&self, offset: u64) -> Result<Vec<u8>> {
        let mut page = vec![0; to_usize(PAGE)];
        rustix::io::pread(self.memory.as_fd(), &mut page[..], self.entry(offset)?.1)
            .map_err(errno)?;
        Ok(page)
    }

    /// Reads `LEN` bytes of the caller's memory, as the device would by DMA.
    pub fn read_caller<const LEN: usize>(&self, caller: Caller, address: u64) -> Result<[u8; LEN]> {
        let mut bytes = [0; LEN];
        self.processes
            .read(caller, &mut [(address, &mut bytes)])
            .map_err(|_| Errno::EFAULT)?;
        Ok(bytes)
    }
}

impl Drop for UverbsFile {
    fn drop(&mut self) {
        let left: Vec<_> = self.objects.values().map(|object| object.kind).collect();
        note!("closed with {left:?}");
    }
}
