//! Describes what one kernel driver adds to the allow-list of the core, the kernel's RDMA code that
//! all drivers share. A method is an ioctl call, a legacy command is a `write`, and a verb is the
//! operation that either performs.

use super::{
    Attr, CallArgs, Check, Field, FirmwareRule, Method, Payload, Role, Verb, WriteCommand,
    commands, methods,
};
use crate::policy::Features;
use crate::{Failure, MmapArgs};

/// A driver's own request and response for one verb, which travel in the attributes `UHW_IN` and
/// `UHW_OUT` beside the core's. Some drivers read and write these without looking at the lengths,
/// so the minimums here are what keeps them inside the buffers.
#[derive(Clone, Copy, Debug)]
pub struct DriverData {
    /// The operations that this applies to.
    pub verb: Verb,
    /// The layout of the request.
    pub input: Payload,
    /// The layout of the response.
    pub output: Payload,
    /// A further check of the request.
    pub check: Option<Check>,
    /// Works out which memory the driver pins for the addresses in `input`.
    pub buffers: Option<Buffers>,
}

/// A function that returns the address and length of each buffer that a call pins, with the queue's
/// ring first.
pub type Buffers = fn(CallArgs<'_>) -> Vec<(u64, u64)>;

impl DriverData {
    pub(super) const fn new(verb: Verb, input: Payload, output: Payload) -> DriverData {
        DriverData {
            verb,
            input,
            output,
            check: None,
            buffers: None,
        }
    }

    /// The data of a verb for which the driver has a response, but no request.
    pub(super) const fn response_only(verb: Verb, output: Payload) -> DriverData {
        DriverData::new(verb, Payload::NONE, output)
    }

    /// The data of a verb for which the driver has a request, but no response.
    pub(super) const fn request_only(verb: Verb, input: Payload) -> DriverData {
        DriverData::new(verb, input, Payload::NONE)
    }

    /// Sets the function that sizes the buffers that the driver pins.
    pub(super) const fn pinning(self, buffers: Buffers) -> DriverData {
        DriverData {
            buffers: Some(buffers),
            ..self
        }
    }

    pub(super) const fn checked(self, check: Check) -> DriverData {
        DriverData {
            check: Some(check),
            ..self
        }
    }
}

/// Attributes that a driver adds to a core method.
#[derive(Clone, Copy, Debug)]
pub struct Extension {
    /// The core's method.
    pub method: &'static Method,
    /// The driver's attributes.
    pub attrs: &'static [Attr],
}

/// A driver's check of an `mmap`.
pub type MapCheck = fn(&MmapArgs, &Features) -> Result<(), Failure>;

/// The allow-list for the devices of one kernel driver.
#[derive(Clone, Copy, Debug)]
pub struct Driver {
    /// The driver's name, such as `mlx5`.
    pub name: &'static str,
    /// Its value in `enum rdma_driver_id`.
    pub id: u32,
    /// Its own part of each verb. A verb that is not listed takes only zeros as driver input.
    pub data: &'static [DriverData],
    /// The methods that it has besides those of every driver.
    pub methods: &'static [Method],
    /// The attributes that it adds to the core's methods.
    pub extensions: &'static [Extension],
    /// The data-path commands that it enables, such as `POST_SEND`.
    pub commands: &'static [WriteCommand],
    /// The allow-list for the firmware commands that its methods carry, if any do.
    pub firmware: &'static [FirmwareRule],
    /// A check of `mmap`, for a driver that encodes a command in the offset. Others hand out an
    /// offset for each thing that may be mapped, and need none.
    pub map_check: Option<MapCheck>,
    /// Whether the sizes of its buffers depend on the chip, so that the schema knows only upper bounds.
    pub overstates_buffers: bool,
}

impl Driver {
    /// A driver that adds only its own requests and responses. `id` is its value in
    /// `enum rdma_driver_id`.
    pub(super) const fn new(name: &'static str, id: u32, data: &'static [DriverData]) -> Driver {
        Driver {
            name,
            id,
            data,
            methods: &[],
            extensions: &[],
            commands: &[],
            firmware: &[],
            map_check: None,
            overstates_buffers: false,
        }
    }

    /// Every allowed method: the core's, then the driver's.
    pub fn all_methods(&self) -> impl Iterator<Item = &'static Method> {
        methods::CORE.iter().chain(self.methods)
    }

    /// Every allowed legacy command: the driver's, then the core's.
    pub fn all_commands(&self) -> impl Iterator<Item = &'static WriteCommand> {
        self.commands.iter().chain(commands::core())
    }

    /// The method's own attributes, then those that the driver adds.
    pub fn attrs(&self, method: &'static Method) -> impl Iterator<Item = &'static Attr> {
        let added = self
            .extensions
            .iter()
            .filter(|extension| extension.method.is(method));
        method
            .attrs
            .iter()
            .chain(added.flat_map(|extension| extension.attrs))
    }

    /// Looks up an allowed method by the `object_id` and `method_id` of an ioctl.
    pub fn method(&self, object: u16, id: u16) -> Option<&'static Method> {
        self.all_methods()
            .find(|method| (method.object.id, method.id) == (object, id))
    }

    /// Looks up an allowed legacy command by its number.
    pub fn command(&self, number: u32) -> Option<&'static WriteCommand> {
        self.all_commands().find(|command| command.number == number)
    }

    /// Whether the schema says exactly how much memory the driver pins for every address that it
    /// takes. Under gVisor it must, since the proxy has to watch every pinned page.
    pub fn sizes_its_buffers(&self) -> bool {
        let is_address = |field: &Field| field.role == Role::Address;
        !self.overstates_buffers
            && (self.data.iter())
                .all(|data| data.buffers.is_some() || !data.input.fields.iter().any(is_address))
    }

    /// The driver's part of a verb. For one that is not listed, both payloads are
    /// [`Payload::NONE`].
    pub fn data_for(&self, verb: Verb) -> DriverData {
        let listed = self.data.iter().find(|data| data.verb == verb);
        listed
            .copied()
            .unwrap_or(DriverData::new(verb, Payload::NONE, Payload::NONE))
    }
}
