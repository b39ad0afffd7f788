//! What a driver adds to the core's allow-list.

use super::{
    Attr, CallArgs, Check, Field, FirmwareRule, Method, Payload, Role, Verb, WriteCommand,
    commands, methods,
};
use crate::policy::Features;
use crate::{Failure, MmapArgs};

/// A driver's request and response (`UHW_IN`, `UHW_OUT`) for one verb. Drivers read and write without
/// looking at the lengths, so the minimums here are what keeps them inside the buffers.
#[derive(Clone, Copy, Debug)]
pub struct DriverData {
    pub verb: Verb,
    pub input: Payload,
    pub output: Payload,
    pub check: Option<Check>,
    /// Works out which memory the driver pins for the addresses in `input`.
    pub buffers: Option<Buffers>,
}

/// Returns the address and length of each buffer, with the queue's own first.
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

    /// For a verb whose request has no part of the driver's.
    pub(super) const fn response_only(verb: Verb, output: Payload) -> DriverData {
        DriverData::new(verb, Payload::NONE, output)
    }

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
    pub method: &'static Method,
    pub attrs: &'static [Attr],
}

pub type MapCheck = fn(&MmapArgs, &Features) -> Result<(), Failure>;

#[derive(Clone, Copy, Debug)]
pub struct Driver {
    pub name: &'static str,
    /// `enum rdma_driver_id`
    pub id: u32,
    /// A verb that is not listed takes no driver input but zeros.
    pub data: &'static [DriverData],
    pub methods: &'static [Method],
    pub extensions: &'static [Extension],
    /// The data-path commands that it switches on.
    pub commands: &'static [WriteCommand],
    /// For drivers with methods that pass commands on to the firmware.
    pub firmware: &'static [FirmwareRule],
    /// For drivers whose offsets are commands. Others hand out an offset for each thing to be mapped.
    pub map_check: Option<MapCheck>,
    /// Whether the sizes of its buffers depend on the chip, so that the schema knows only upper bounds.
    pub overstates_buffers: bool,
}

impl Driver {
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

    /// The core's methods, then the driver's.
    pub fn all_methods(&self) -> impl Iterator<Item = &'static Method> {
        methods::CORE.iter().chain(self.methods)
    }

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

    pub fn method(&self, object: u16, id: u16) -> Option<&'static Method> {
        self.all_methods()
            .find(|method| (method.object.id, method.id) == (object, id))
    }

    pub fn command(&self, number: u32) -> Option<&'static WriteCommand> {
        self.all_commands().find(|command| command.number == number)
    }

    /// Whether the schema says exactly how much memory the driver pins for every address that it takes.
    pub fn sizes_its_buffers(&self) -> bool {
        let is_address = |field: &Field| field.role == Role::Address;
        !self.overstates_buffers
            && (self.data.iter())
                .all(|data| data.buffers.is_some() || !data.input.fields.iter().any(is_address))
    }

    pub fn data_for(&self, verb: Verb) -> DriverData {
        let listed = self.data.iter().find(|data| data.verb == verb);
        listed
            .copied()
            .unwrap_or(DriverData::new(verb, Payload::NONE, Payload::NONE))
    }
}
