//! What the kernel keeps for one open uverbs file, and what it asks of a driver.

use std::collections::BTreeMap;
use std::io::Write;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use passthrough::{Processes, Shared};
use proxycore::{Caller, Errno, Failure, Mapping, ProcessAccess};
use rustix::fs::{MemfdFlags, SeekFrom, fstat, fstatfs, ftruncate, memfd_create, seek};

use crate::request::{Request, Result, ensure, field, record};

pub const PAGE: u64 = 4096;

/// `enum uverbs_default_objects`
pub mod kind {
    pub const DEVICE: u16 = 0;
    pub const PD: u16 = 1;
    pub const COMP_CHANNEL: u16 = 2;
    pub const CQ: u16 = 3;
    pub const QP: u16 = 4;
    pub const SRQ: u16 = 5;
    pub const AH: u16 = 6;
    pub const MR: u16 = 7;
    pub const DM: u16 = 14;
    pub const ASYNC_EVENT: u16 = 16;
    pub const DMAH: u16 = 17;
    pub const DMABUF: u16 = 18;
    pub const COMP_CNTR: u16 = 19;
}

pub const QPT_RC: u64 = 2;
pub const QPT_UD: u64 = 4;

#[derive(Default)]
pub struct Object {
    pub kind: u16,
    /// The handles that cannot be destroyed before it.
    pub uses: Vec<u32>,
    /// The device's name for it: a QP number, a key.
    pub number: u64,
    pub detail: Detail,
}

#[derive(Default)]
pub enum Detail {
    #[default]
    None,
    Region {
        length: u64,
        iova: u64,
    },
    Qp(Qp),
    Counter([u64; 2]),
}

#[derive(Default)]
pub struct Qp {
    pub qp_type: u64,
    pub state: u64,
    pub user_handle: u64,
    pub has_srq: bool,
    pub events: u64,
    /// The mapping offset of its doorbell page.
    pub doorbell: u64,
    /// The send queue's address in the caller, its entries, and the address of the doorbell record.
    pub rings: Option<(u64, u64, u64)>,
}

/// Something that may be mapped.
pub struct Entry {
    pub offset: u64,
    pub length: u64,
    pub is_writable: bool,
    /// The handle with which it goes.
    pub owner: Option<u32>,
}

pub trait Driver: Send {
    /// `vendor_id`, `vendor_part_id` and `link_layer`.
    fn identity(&self) -> (u64, u64, u64);
    fn context(&mut self, file: &mut File, request: &mut Request<'_>) -> Result;
    fn query_device(&self, request: &mut Request<'_>) -> Result;
    fn alloc_pd(&self, request: &mut Request<'_>, number: u64) -> Result;
    fn create_ah(&self, request: &mut Request<'_>, number: u64) -> Result;
    /// Gives the real number of entries.
    fn create_cq(&self, file: &mut File, request: &mut Request<'_>, entries: u64) -> Result<u64>;
    fn create_qp(&self, file: &mut File, request: &mut Request<'_>, qp: &mut Qp) -> Result;
    /// Says what the device would have found behind the QP's doorbell.
    fn report_doorbell(&self, file: &File, caller: Caller, number: u64, qp: &Qp) -> Result;
    /// The methods that not every driver has.
    fn method(&mut self, file: &mut File, request: &mut Request<'_>) -> Result;

    fn resize_cq(&self, _: &File, _: &Request<'_>, _entries: u64) -> Result<u64> {
        Err(Errno::EOPNOTSUPP)
    }

    fn create_srq(&self, _: &File, _: &mut Request<'_>, _entries: u64) -> Result {
        Err(Errno::EOPNOTSUPP)
    }

    fn modify_qp(&self, _: &mut Request<'_>) -> Result {
        Ok(())
    }

    /// The driver's own flags for a dma-buf region.
    fn dma_buf_flags(&self, _: &Request<'_>) -> Result<u64> {
        Ok(0)
    }
}

pub struct File {
    pub has_context: bool,
    pub objects: BTreeMap<u32, Object>,
    /// The device's number for the next object.
    pub next_number: u64,
    /// The type, the inode of the end that was handed out, and our end.
    event_files: Vec<(u16, u64, UnixStream)>,
    /// Each with its place in `memory`.
    entries: Vec<(Entry, u64)>,
    /// Stands for the device's pages.
    memory: Shared,
    memory_used: u64,
    processes: Arc<Processes>,
}

fn errno(error: rustix::io::Errno) -> Errno {
    Errno(error.raw_os_error())
}

impl File {
    pub fn new(processes: &Arc<Processes>) -> Result<File> {
        let memory = memfd_create("device", MemfdFlags::CLOEXEC).map_err(errno)?;
        ftruncate(&memory, 64 << 20).map_err(errno)?;
        Ok(File {
            has_context: false,
            objects: BTreeMap::new(),
            next_number: 0x100,
            event_files: Vec::new(),
            entries: Vec::new(),
            memory: processes.share(memory),
            memory_used: 0,
            processes: Arc::clone(processes),
        })
    }

    /// The handle that the next object will get: the lowest that is free.
    pub fn next_handle(&self) -> u32 {
        (0..)
            .find(|handle| !self.objects.contains_key(handle))
            .unwrap_or_default()
    }

    pub fn create(
        &mut self,
        request: &Request<'_>,
        kind: u16,
        uses: Vec<u32>,
        detail: Detail,
    ) -> Result<u32> {
        request.in_callers_task()?;
        let handle = self.next_handle();
        self.objects.insert(
            handle,
            Object {
                kind,
                uses,
                number: self.next_number,
                detail,
            },
        );
        self.next_number += 1;
        Ok(handle)
    }

    /// Creates an object, and stores its handle in attribute `id`.
    pub fn create_in(
        &mut self,
        request: &mut Request<'_>,
        id: u16,
        kind: u16,
        uses: Vec<u32>,
        detail: Detail,
    ) -> Result {
        let handle = self.create(request, kind, uses, detail)?;
        request.put_word(id, handle)
    }

    pub fn lookup(&self, handle: u64, kind: u16) -> Result<u32> {
        let object = u32::try_from(handle)
            .ok()
            .and_then(|handle| self.objects.get(&handle));
        ensure(object.ok_or(Errno::ENOENT)?.kind == kind, Errno::EINVAL).map(|()| handle as u32)
    }

    /// The handle in attribute `id`.
    pub fn handle(&self, request: &Request<'_>, id: u16, kind: u16) -> Result<u32> {
        self.lookup(request.number(id, 0)?, kind)
    }

    pub fn detail(&mut self, handle: u32) -> &mut Detail {
        &mut self
            .objects
            .get_mut(&handle)
            .expect("the handle was looked up")
            .detail
    }

    /// Destroys the object of the method's own type whose handle is in attribute `id`.
    pub fn destroy(&mut self, request: &Request<'_>, id: u16) -> Result<Object> {
        let handle = self.handle(request, id, request.object)?;
        ensure(
            self.objects
                .values()
                .all(|other| !other.uses.contains(&handle)),
            Errno::EBUSY,
        )?;
        self.entries
            .retain(|(entry, _)| entry.owner != Some(handle));
        self.objects.remove(&handle).ok_or(Errno::ENOENT)
    }

    pub fn new_event_file(&mut self, request: &mut Request<'_>, kind: u16) -> Result {
        let (ours, theirs) = UnixStream::pair()?;
        self.event_files
            .push((kind, fstat(&theirs).map_err(errno)?.st_ino, ours));
        request.created = Some(theirs.into());
        Ok(())
    }

    /// The event file in attribute `id`, which must be of this type and of this uverbs file.
    pub fn event_file(
        &self,
        request: &Request<'_>,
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

    pub fn raise(&self, user_handle: u64, event: u64) -> Result {
        let first = self
            .event_files
            .iter()
            .find(|file| file.0 == kind::ASYNC_EVENT);
        let mut stream = &first.ok_or(Errno::EINVAL)?.2;
        Ok(stream.write_all(&record(16, &[(0, 8, user_handle), (8, 4, event)]))?)
    }

    pub fn offer(&mut self, entry: Entry) {
        let place = self.memory_used;
        self.memory_used += entry.length;
        self.entries.push((entry, place));
    }

    fn entry(&self, offset: u64) -> Result<&(Entry, u64)> {
        self.entries
            .iter()
            .find(|(entry, _)| entry.offset == offset)
            .ok_or(Errno::EINVAL)
    }

    pub fn map(&self, caller: Caller, mapping: Mapping) -> std::result::Result<u64, Failure> {
        let (entry, place) = self.entry(mapping.offset)?;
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
            Mapping {
                offset: *place,
                ..mapping
            },
        )
    }

    /// The first page of what is mapped at this offset, as the device sees it.
    pub fn page(&self, offset: u64) -> Result<Vec<u8>> {
        let mut page = vec![0; PAGE as usize];
        rustix::io::pread(self.memory.as_fd(), &mut page[..], self.entry(offset)?.1)
            .map_err(errno)?;
        Ok(page)
    }

    pub fn read_caller<const LEN: usize>(&self, caller: Caller, address: u64) -> Result<[u8; LEN]> {
        let mut bytes = [0; LEN];
        self.processes
            .read(caller, &mut [(address, &mut bytes)])
            .map_err(|_| Errno::EFAULT)?;
        Ok(bytes)
    }

    /// `ib_umem_get`, as far as that every page must be there.
    pub fn pin(&self, request: &Request<'_>, address: u64, length: u64) -> Result {
        request.in_callers_task()?;
        let end = address
            .checked_add(length)
            .filter(|_| length > 0)
            .ok_or(Errno::EINVAL)?;
        let mut pages = (address - address % PAGE..end).step_by(PAGE as usize);
        pages.try_for_each(|page| self.read_caller::<1>(request.caller, page).map(drop))
    }

    /// Pins what the `ib_uverbs_buffer_desc` in attribute `id` names, or without one, the address.
    pub fn pin_buffer(&self, request: &Request<'_>, id: u16, address: u64, length: u64) -> Result {
        if !request.has(id) {
            return self.pin(request, address, length);
        }
        let buffer = request.bytes(id, 32)?;
        ensure(field(&buffer, 24, 8) >= length, Errno::EINVAL)?;
        match field(&buffer, 0, 4) {
            0 => attach(
                request.descriptor(field(&buffer, 4, 4))?,
                field(&buffer, 16, 8),
                length,
            ),
            _ => self.pin(request, field(&buffer, 16, 8), length),
        }
    }
}

/// `ib_umem_dmabuf_get`: it must be a real dma-buf, and long enough.
pub fn attach(descriptor: BorrowedFd<'_>, offset: u64, length: u64) -> Result {
    const DMA_BUF_MAGIC: u64 = 0x444d_4142;
    ensure(
        fstatfs(descriptor).map_err(errno)?.f_type as u64 == DMA_BUF_MAGIC,
        Errno::EINVAL,
    )?;
    let size = seek(descriptor, SeekFrom::End(0)).map_err(errno)?;
    ensure(
        length > 0 && offset.saturating_add(length) <= size,
        Errno::EINVAL,
    )
}

impl Drop for File {
    fn drop(&mut self) {
        let left: Vec<_> = self.objects.values().map(|object| object.kind).collect();
        note!("closed with {left:?}");
    }
}
