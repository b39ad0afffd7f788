//! Asks the kernel what an open file holds. The answers land in the worker's own memory.

use abi::cast::to_usize;

use crate::schema::{Driver, MAX_LEN, ObjectType, Role, methods};
use crate::{Arg, Call, Caller, Errno, Failure, HostFile};

#[derive(Clone, Copy)]
pub(crate) struct KernelFile<'a> {
    pub driver: &'static Driver,
    pub file: &'a dyn HostFile,
    pub caller: Caller,
}

impl KernelFile<'_> {
    pub fn call(&self, call: &mut Call) -> Result<(), Failure> {
        self.file.call(self.caller, call)
    }

    /// Every handle of one type, or `None` if the kernel will not say or one answer cannot hold them.
    pub fn handles(&self, object: ObjectType) -> Option<Vec<u32>> {
        const CAPACITY: usize = MAX_LEN / 4;
        let [id, total, list] = methods::INFO_HANDLES.attrs else {
            return None;
        };
        let args = vec![
            Arg::with_value(id, object.id.into()),
            Arg::with_value(total, 0),
            Arg::new(list, vec![0; 4 * CAPACITY]),
        ];
        let mut call = Call::new(self.driver, &methods::INFO_HANDLES, args);
        self.call(&mut call).ok()?;
        let total = to_usize(call.arg(total)?.value());
        let (handles, _) = call.bytes(list).as_chunks();
        (total < CAPACITY).then(|| {
            handles[..total]
                .iter()
                .copied()
                .map(u32::from_le_bytes)
                .collect()
        })
    }

    /// Deregisters a memory region.
    pub fn deregister(&self, handle: u32) -> Result<(), Failure> {
        const DEREG_MR: u32 = 13;
        let command = self.driver.command(DEREG_MR).ok_or(Errno::EOPNOTSUPP)?;
        let mut call = Call::of_command(self.driver, command, handle.to_le_bytes().into());
        self.call(&mut call)
    }

    /// The length and the I/O address of a memory region.
    pub fn extent(&self, handle: u32) -> Option<(u64, u64)> {
        let args = methods::QUERY_MR
            .attrs
            .iter()
            .map(|attr| Arg::with_value(attr, handle.into()))
            .collect();
        let mut call = Call::new(self.driver, &methods::QUERY_MR, args);
        self.call(&mut call).ok()?;
        call.value(Role::RegionLength)
            .zip(call.value(Role::RegionIova))
    }
}
