//! An open uverbs file of the host, with the queries that the proxy makes on it for itself.
//!
//! The answers land in the proxy's own memory, so the sandbox cannot forge them, as it can the
//! outputs of its own calls.

use abi::cast::to_usize;

use crate::schema::{Driver, MAX_LEN, Method, ObjectType, Role, methods, probes};
use crate::{Arg, Call, Caller, Errno, Failure, HostFile};

/// The real device's open file, together with what a call on it takes.
#[derive(Clone, Copy)]
pub(crate) struct KernelFile<'a> {
    /// The allow-list of calls for the device's driver.
    pub driver: &'static Driver,
    pub file: &'a dyn HostFile,
    /// The thread on whose behalf calls are made.
    pub caller: Caller,
}

impl KernelFile<'_> {
    /// Makes a call on the file.
    pub fn call(&self, call: &mut Call) -> Result<(), Failure> {
        self.file.call(self.caller, call)
    }

    /// Calls a method for the proxy itself, and returns the call with its outputs.
    pub fn query(&self, method: &'static Method, args: Vec<Arg>) -> Result<Call, Failure> {
        let mut call = Call::new(self.driver, method, args);
        self.call(&mut call).map(|()| call)
    }

    /// Lists the handle of every object of one type. Returns `None` if the query fails, or if there
    /// are too many for one answer.
    pub fn handles(&self, object: ObjectType) -> Option<Vec<u32>> {
        /// How many 4-byte handles fit in the longest attribute.
        const CAPACITY: usize = MAX_LEN / 4;
        let [id, total, list] = methods::INFO_HANDLES.attrs else {
            return None;
        };
        let args = vec![
            Arg::with_value(id, object.id.into()),
            Arg::with_value(total, 0),
            Arg::new(list, vec![0; 4 * CAPACITY]),
        ];
        let call = self.query(&methods::INFO_HANDLES, args).ok()?;
        let total = to_usize(call.arg(total)?.value());
        let (handles, _) = call.bytes(list).as_chunks();
        let handles = handles.iter().take(total).copied().map(u32::from_le_bytes);
        (total < CAPACITY).then(|| handles.collect())
    }

    /// Whether the kernel confirms that the handle names an object of this type. Unlike a listing, this
    /// takes the same time however many there are. It is false for a type that has no [probe](probes).
    pub fn confirms(&self, object: ObjectType, handle: u32) -> bool {
        let Some(probe) = probes::of(object) else {
            return false;
        };
        let fails_with = |handle: u32, errno| {
            let with_handle = |attr| Arg::with_value(attr, handle.into());
            let args = probe.attrs.iter().map(with_handle).collect();
            self.query(probe, args).err() == Some(Failure::Kernel(errno))
        };
        // A kernel that lacks the method gives the first error too, but then does so for any handle.
        fails_with(handle, Errno::EPROTONOSUPPORT) && fails_with(u32::MAX, Errno::ENOENT)
    }

    /// Deregisters a memory region.
    pub fn deregister(&self, handle: u32) -> Result<(), Failure> {
        const DEREG_MR: u32 = 13;
        let command = self.driver.command(DEREG_MR).ok_or(Errno::EOPNOTSUPP)?;
        let mut call = Call::of_command(self.driver, command, handle.to_le_bytes().into());
        self.call(&mut call)
    }

    /// Returns the length and the I/O address of a memory region, or `None` if the query fails.
    pub fn extent(&self, handle: u32) -> Option<(u64, u64)> {
        let attrs = methods::QUERY_MR.attrs.iter();
        // The first attribute is the handle. The rest are outputs, whose first value does not
        // matter.
        let args = attrs.map(|attr| Arg::with_value(attr, handle.into()));
        let call = self.query(&methods::QUERY_MR, args.collect()).ok()?;
        call.value(Role::RegionLength)
            .zip(call.value(Role::RegionIova))
    }
}
