//! The host's libibverbs, loaded at run time so that the binary needs it for nothing else.
//!
//! Each object borrows what it was made from, so it is destroyed first, and every pointer that is passed
//! on is live. Registered memory is atomic, because the device writes it.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int};
use std::io;
use std::marker::PhantomData;
use std::os::fd::BorrowedFd;
use std::ptr::null_mut;
use std::sync::atomic::AtomicU8;

use super::abi::{self, Pointer};

const MISSING: &str = "selftest needs rdma-core's libibverbs and its drivers on this host: install \
    libibverbs1 and ibverbs-providers (Debian, Ubuntu) or libibverbs (Fedora, RHEL)";

type Destroy = unsafe extern "C" fn(Pointer) -> c_int;

macro_rules! library {
    ($($name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        pub struct Library {
            $($name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl Library {
            pub fn load() -> anyhow::Result<Library> {
                // SAFETY: its constructors have no conditions. It is never unloaded.
                let handle = found(unsafe { libc::dlopen(c"libibverbs.so.1".as_ptr(), libc::RTLD_NOW) })?;
                Ok(Library {
                    // SAFETY: the name ends in a zero, and the function has the type that verbs.h gives it.
                    $($name: unsafe {
                        let symbol = libc::dlsym(handle, concat!(stringify!($name), "\0").as_ptr().cast());
                        std::mem::transmute::<Pointer, unsafe extern "C" fn($($argument),*) $(-> $result)?>(found(symbol)?)
                    },)*
                })
            }
        }
    };
}

library! {
    ibv_get_device_list(*mut c_int) -> *mut Pointer;
    ibv_get_device_name(Pointer) -> *const c_char;
    ibv_open_device(Pointer) -> Pointer;
    ibv_close_device(Pointer) -> c_int;
    ibv_query_device(Pointer, &mut abi::DeviceAttr) -> c_int;
    ibv_query_port(Pointer, u8, &mut abi::PortAttr) -> c_int;
    ibv_query_gid(Pointer, u8, c_int, &mut [u64; 2]) -> c_int;
    ibv_alloc_pd(Pointer) -> Pointer;
    ibv_dealloc_pd(Pointer) -> c_int;
    ibv_reg_mr_iova2(Pointer, *const AtomicU8, usize, u64, u32) -> Pointer;
    ibv_reg_dmabuf_mr(Pointer, u64, usize, u64, c_int, c_int) -> Pointer;
    ibv_dereg_mr(Pointer) -> c_int;
    ibv_create_comp_channel(Pointer) -> Pointer;
    ibv_destroy_comp_channel(Pointer) -> c_int;
    ibv_create_cq(Pointer, c_int, Pointer, Pointer, c_int) -> Pointer;
    ibv_resize_cq(Pointer, c_int) -> c_int;
    ibv_destroy_cq(Pointer) -> c_int;
    ibv_get_cq_event(Pointer, &mut Pointer, &mut Pointer) -> c_int;
    ibv_ack_cq_events(Pointer, u32);
    ibv_create_qp(Pointer, &mut abi::QpInitAttr) -> Pointer;
    ibv_modify_qp(Pointer, &mut abi::QpAttr, c_int) -> c_int;
    ibv_destroy_qp(Pointer) -> c_int;
    ibv_create_srq(Pointer, &mut abi::SrqInitAttr) -> Pointer;
    ibv_destroy_srq(Pointer) -> c_int;
    ibv_create_ah(Pointer, &mut abi::AddressAttr) -> Pointer;
    ibv_destroy_ah(Pointer) -> c_int;
}

fn found(pointer: Pointer) -> anyhow::Result<Pointer> {
    if !pointer.is_null() {
        return Ok(pointer);
    }
    // SAFETY: the loader has just failed, so it has a message, and no other thread calls it.
    let cause = unsafe { CStr::from_ptr(libc::dlerror()) };
    anyhow::bail!("{}\n{MISSING}", cause.to_string_lossy())
}

/// The library returns an error number, or -1 and sets `errno`.
fn status(code: c_int) -> io::Result<()> {
    match code {
        0 => Ok(()),
        1.. => Err(io::Error::from_raw_os_error(code)),
        _ => Err(io::Error::last_os_error()),
    }
}

pub struct Object<'a> {
    pointer: Pointer,
    destroy: Destroy,
    parents: PhantomData<&'a ()>,
}

impl Object<'_> {
    fn new(pointer: Pointer, destroy: Destroy) -> io::Result<Self> {
        if pointer.is_null() {
            return Err(io::Error::last_os_error());
        }
        Ok(Object {
            pointer,
            destroy,
            parents: PhantomData,
        })
    }
}

impl Drop for Object<'_> {
    fn drop(&mut self) {
        // SAFETY: whatever was made from it is gone.
        unsafe { (self.destroy)(self.pointer) };
    }
}

impl Library {
    /// The list is never freed, so the devices stay valid.
    fn devices(&self) -> impl Iterator<Item = (String, Pointer)> {
        let mut count = 0;
        // SAFETY: it stores the list's length, or leaves the zero.
        let list = unsafe { (self.ibv_get_device_list)(&mut count) };
        // SAFETY: the index is within the list, and every device has a name.
        (0..count as usize).map(move |index| unsafe {
            let device = *list.add(index);
            (
                CStr::from_ptr((self.ibv_get_device_name)(device))
                    .to_string_lossy()
                    .into_owned(),
                device,
            )
        })
    }

    pub fn device_names(&self) -> Vec<String> {
        self.devices().map(|(name, _)| name).collect()
    }

    pub fn open(&self, name: &str) -> io::Result<Context<'_>> {
        let (_, device) = self
            .devices()
            .find(|(listed, _)| listed == name)
            .ok_or_else(|| io::Error::other("libibverbs does not list it"))?;
        // SAFETY: the device is from the list.
        let object = Object::new(
            unsafe { (self.ibv_open_device)(device) },
            self.ibv_close_device,
        )?;
        Ok(Context {
            library: self,
            object,
        })
    }
}

pub struct Context<'a> {
    library: &'a Library,
    object: Object<'a>,
}

impl Context<'_> {
    fn table(&self) -> &abi::Context {
        // SAFETY: an `ibv_context` starts so, and its table does not change once it is open.
        unsafe { &*self.object.pointer.cast() }
    }

    pub fn device(&self) -> io::Result<abi::DeviceAttr> {
        let mut attr = abi::DeviceAttr::default();
        // SAFETY: see the top of the file.
        status(unsafe { (self.library.ibv_query_device)(self.object.pointer, &mut attr) })
            .map(|()| attr)
    }

    pub fn port(&self, port: u8) -> io::Result<abi::PortAttr> {
        let mut attr = abi::PortAttr::default();
        // SAFETY: see the top of the file.
        status(unsafe { (self.library.ibv_query_port)(self.object.pointer, port, &mut attr) })
            .map(|()| attr)
    }

    pub fn gid(&self, port: u8, index: u8) -> io::Result<[u8; 16]> {
        let mut halves = [0; 2];
        // SAFETY: see the top of the file.
        status(unsafe {
            (self.library.ibv_query_gid)(self.object.pointer, port, index.into(), &mut halves)
        })?;
        Ok(std::array::from_fn(|index| {
            halves[index / 8].to_ne_bytes()[index % 8]
        }))
    }

    pub fn pd(&self) -> io::Result<Pd<'_>> {
        // SAFETY: see the top of the file.
        let pointer = unsafe { (self.library.ibv_alloc_pd)(self.object.pointer) };
        Ok(Pd {
            context: self,
            object: Object::new(pointer, self.library.ibv_dealloc_pd)?,
        })
    }

    pub fn cq(&self, with_channel: bool) -> io::Result<Cq<'_>> {
        let library = self.library;
        // SAFETY: see the top of the file.
        let channel = || unsafe { (library.ibv_create_comp_channel)(self.object.pointer) };
        let channel = with_channel
            .then(|| Object::new(channel(), library.ibv_destroy_comp_channel))
            .transpose()?;
        let events = channel
            .as_ref()
            .map_or(null_mut(), |channel| channel.pointer);
        // SAFETY: see the top of the file.
        let pointer =
            unsafe { (library.ibv_create_cq)(self.object.pointer, 16, null_mut(), events, 0) };
        Ok(Cq {
            context: self,
            object: Object::new(pointer, library.ibv_destroy_cq)?,
            channel,
        })
    }
}

pub struct Pd<'a> {
    context: &'a Context<'a>,
    object: Object<'a>,
}

impl Pd<'_> {
    pub fn register<'b>(&'b self, memory: &'b [AtomicU8], access: u32) -> io::Result<Region<'b>> {
        let (library, start) = (self.context.library, memory.as_ptr());
        // SAFETY: the memory outlives the region.
        let pointer = unsafe {
            (library.ibv_reg_mr_iova2)(
                self.object.pointer,
                start,
                memory.len(),
                start as u64,
                access,
            )
        };
        Ok(Region {
            object: Object::new(pointer, library.ibv_dereg_mr)?,
            memory,
        })
    }

    /// Asks as NCCL and UCX do, to read the answer from the error.
    pub fn probe_dma_buf(&self) -> io::Result<Object<'_>> {
        let library = self.context.library;
        // SAFETY: see the top of the file.
        Object::new(
            unsafe { (library.ibv_reg_dmabuf_mr)(self.object.pointer, 0, 0, 0, -1, 0) },
            library.ibv_dereg_mr,
        )
    }

    pub fn srq(&self) -> io::Result<Object<'_>> {
        let library = self.context.library;
        let mut attr = abi::SrqInitAttr {
            srq_context: 0,
            max_wr: 16,
            max_sge: 1,
            srq_limit: 0,
        };
        // SAFETY: see the top of the file.
        Object::new(
            unsafe { (library.ibv_create_srq)(self.object.pointer, &mut attr) },
            library.ibv_destroy_srq,
        )
    }

    pub fn address(&self, mut attr: abi::AddressAttr) -> io::Result<Address<'_>> {
        let library = self.context.library;
        // SAFETY: see the top of the file.
        let pointer = unsafe { (library.ibv_create_ah)(self.object.pointer, &mut attr) };
        Object::new(pointer, library.ibv_destroy_ah).map(Address)
    }

    pub fn qp<'b>(&'b self, qp_type: u32, cq: &'b Cq<'b>) -> io::Result<Qp<'b>> {
        let (library, cq) = (self.context.library, cq.object.pointer);
        let mut attr = abi::QpInitAttr {
            qp_context: 0,
            send_cq: cq,
            recv_cq: cq,
            srq: 0,
            cap: [4, 4, 1, 1, 0],
            qp_type,
            sq_sig_all: 1,
        };
        // SAFETY: see the top of the file.
        let pointer = unsafe { (library.ibv_create_qp)(self.object.pointer, &mut attr) };
        Ok(Qp {
            context: self.context,
            object: Object::new(pointer, library.ibv_destroy_qp)?,
        })
    }
}

pub struct Address<'a>(Object<'a>);

pub struct Region<'a> {
    object: Object<'a>,
    pub memory: &'a [AtomicU8],
}

impl Region<'_> {
    fn keys(&self) -> &abi::Mr {
        // SAFETY: an `ibv_mr` starts so.
        unsafe { &*self.object.pointer.cast() }
    }

    fn whole(&self) -> abi::Sge {
        abi::Sge {
            addr: self.memory.as_ptr() as u64,
            length: self.memory.len() as u32,
            lkey: self.keys().lkey,
        }
    }
}

pub struct Cq<'a> {
    context: &'a Context<'a>,
    // In this order: the queue goes before its channel.
    object: Object<'a>,
    channel: Option<Object<'a>>,
}

impl Cq<'_> {
    pub fn resize(&self, entries: c_int) -> io::Result<()> {
        // SAFETY: see the top of the file.
        status(unsafe { (self.context.library.ibv_resize_cq)(self.object.pointer, entries) })
    }

    /// The status of the next completion, if there is one.
    pub fn poll(&self) -> io::Result<Option<u32>> {
        let mut completion = abi::Completion::default();
        // SAFETY: there is room for one.
        match unsafe { (self.context.table().poll_cq)(self.object.pointer, 1, &mut completion) } {
            ..0 => Err(io::Error::other("the queue cannot be polled")),
            count => Ok((count > 0).then_some(completion.status)),
        }
    }

    /// Asks for an event, and gives the descriptor that will become readable.
    pub fn arm(&self) -> io::Result<BorrowedFd<'_>> {
        let channel = self.channel.as_ref().ok_or(io::ErrorKind::Unsupported)?;
        // SAFETY: see the top of the file.
        status(unsafe { (self.context.table().req_notify_cq)(self.object.pointer, 0) })?;
        // SAFETY: an `ibv_comp_channel` starts so, and keeps its descriptor open.
        Ok(unsafe { BorrowedFd::borrow_raw((*channel.pointer.cast::<abi::Channel>()).fd) })
    }

    pub fn take_event(&self) -> io::Result<()> {
        let channel = self.channel.as_ref().ok_or(io::ErrorKind::Unsupported)?;
        let library = self.context.library;
        // SAFETY: see the top of the file.
        status(unsafe {
            (library.ibv_get_cq_event)(channel.pointer, &mut null_mut(), &mut null_mut())
        })?;
        // SAFETY: the channel has no other queue.
        unsafe { (library.ibv_ack_cq_events)(self.object.pointer, 1) };
        Ok(())
    }
}

/// Where a work request goes.
pub enum Target<'a> {
    Peer,
    Memory(&'a Region<'a>),
    Datagram {
        address: &'a Address<'a>,
        qp: u32,
        qkey: u32,
    },
}

pub struct Qp<'a> {
    context: &'a Context<'a>,
    object: Object<'a>,
}

impl Qp<'_> {
    pub fn number(&self) -> u32 {
        // SAFETY: an `ibv_qp` starts so.
        unsafe { (*self.object.pointer.cast::<abi::Qp>()).qp_num }
    }

    pub fn modify(&self, attr: &mut abi::QpAttr, changes: c_int) -> io::Result<()> {
        // SAFETY: see the top of the file.
        status(unsafe { (self.context.library.ibv_modify_qp)(self.object.pointer, attr, changes) })
    }

    pub fn receive(&self, into: &Region<'_>) -> io::Result<()> {
        let sge = into.whole();
        let request = abi::ReceiveRequest {
            sg_list: &raw const sge as usize,
            num_sge: 1,
            ..Default::default()
        };
        // SAFETY: the library copies the request. Once the region is gone, the device refuses its key.
        status(unsafe {
            (self.context.table().post_recv)(self.object.pointer, &request, &mut null_mut())
        })
    }

    pub fn send(&self, opcode: u32, local: &Region<'_>, target: Target<'_>) -> io::Result<()> {
        let sge = local.whole();
        let (remote_addr_or_ah, rkey_or_remote_qpn, remote_qkey) = match target {
            Target::Peer => (0, 0, 0),
            Target::Memory(region) => (region.whole().addr, region.keys().rkey, 0),
            Target::Datagram { address, qp, qkey } => (address.0.pointer as u64, qp, qkey),
        };
        let request = abi::SendRequest {
            sg_list: &raw const sge as usize,
            num_sge: 1,
            opcode,
            remote_addr_or_ah,
            rkey_or_remote_qpn,
            remote_qkey,
            ..Default::default()
        };
        // SAFETY: as for receiving.
        status(unsafe {
            (self.context.table().post_send)(self.object.pointer, &request, &mut null_mut())
        })
    }
}
