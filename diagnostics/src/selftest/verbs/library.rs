//! The host's libibverbs, loaded at run time so that no other command of the binary needs it.

use std::error::Error;
use std::ffi::{CStr, c_char, c_int};
use std::io;
use std::mem::ManuallyDrop;
use std::sync::atomic::AtomicU8;

use libloading::os::unix::{self as dl, RTLD_NOW};

use super::ffi::{self, Pointer};

const MISSING: &str = "selftest needs rdma-core's libibverbs and its drivers on this host: install \
    libibverbs1 and ibverbs-providers (Debian, Ubuntu) or libibverbs (Fedora, RHEL)";

/// Defines [`Library`] from a list of function signatures, which must be those of `infiniband/verbs.h`.
macro_rules! library {
    ($($name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        /// The functions of libibverbs, each in a field of its own name. The library is never unloaded.
        pub struct Library {
            $(pub(super) $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl Library {
            /// Loads the library and looks up every function. The error says what to install.
            pub fn load() -> anyhow::Result<Library> {
                // SAFETY: the library's constructors have no preconditions.
                let library = unsafe { dl::Library::open(Some("libibverbs.so.1"), RTLD_NOW) };
                let library = ManuallyDrop::new(library.map_err(load_error)?);
                Ok(Library {
                    // SAFETY: the field has the function's type, and the library stays loaded.
                    $($name: *unsafe { library.get(stringify!($name)) }.map_err(load_error)?,)*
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
    ibv_query_device(Pointer, &mut ffi::DeviceAttr) -> c_int;
    ibv_query_port(Pointer, u8, &mut ffi::PortAttr) -> c_int;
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
    ibv_create_qp(Pointer, &mut ffi::QpInitAttr) -> Pointer;
    ibv_modify_qp(Pointer, &mut ffi::QpAttr, c_int) -> c_int;
    ibv_destroy_qp(Pointer) -> c_int;
    ibv_create_srq(Pointer, &mut ffi::SrqInitAttr) -> Pointer;
    ibv_destroy_srq(Pointer) -> c_int;
    ibv_create_ah(Pointer, &mut ffi::AddressAttr) -> Pointer;
    ibv_destroy_ah(Pointer) -> c_int;
}

/// Returns the dynamic loader's own message, followed by what to install.
fn load_error(error: libloading::Error) -> anyhow::Error {
    anyhow::anyhow!("{}\n{MISSING}", error.source().unwrap_or(&error))
}

/// Converts the result of a libibverbs function, which is 0, an error number, or -1 with `errno` set.
pub(super) fn status(code: c_int) -> io::Result<()> {
    match code {
        0 => Ok(()),
        1.. => Err(io::Error::from_raw_os_error(code)),
        _ => Err(io::Error::last_os_error()),
    }
}

impl Library {
    /// Lists the name and the `ibv_device` of each device. The list is never freed, so the pointers stay valid. It
    /// is empty if libibverbs fails.
    pub(super) fn devices(&self) -> impl Iterator<Item = (String, Pointer)> {
        let mut count = 0;
        // SAFETY: the function stores the list's length in `count`, or fails and leaves the zero.
        let list = unsafe { (self.ibv_get_device_list)(&mut count) };
        // SAFETY: the index is within the list, and every device has a name.
        (0..usize::try_from(count).unwrap_or(0)).map(move |index| unsafe {
            let device = *list.add(index);
            let name = CStr::from_ptr((self.ibv_get_device_name)(device));
            (name.to_string_lossy().into_owned(), device)
        })
    }

    /// Lists the devices that libibverbs finds and has a user-space driver for.
    pub fn device_names(&self) -> Vec<String> {
        self.devices().map(|(name, _)| name).collect()
    }
}
