//! Methods and legacy commands, and what they have in common.

use super::{Attr, Payload, UHW_IN};
use crate::policy::{Feature, Features, Resource};
use crate::{Call, Errno, Failure};

/// A type of kernel object.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Object {
    pub name: &'static str,
    pub id: u16,
    /// What one of them is counted against.
    pub resource: Resource,
}

impl Object {
    pub const fn new(name: &'static str, id: u16) -> Object {
        Object {
            name,
            id,
            resource: Resource::OtherObjects,
        }
    }

    pub const fn counted_as(self, resource: Resource) -> Object {
        Object { resource, ..self }
    }
}

/// Whose system call it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    Worker,
    /// The kernel consults the calling task for its memory, rdma cgroup or capabilities.
    Delegate,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    None,
    Creates(Object),
    Destroys(Object),
    Reregisters,
    /// Gives a queue a new buffer.
    Resizes(Object),
}

/// One name for the method and the commands that do the same thing. Driver data is listed by it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    GetContext,
    QueryDevice,
    QueryGidEntry,
    QueryGidTable,
    AllocPd,
    CreateAh,
    RegMr,
    ReregMr,
    AllocMw,
    CreateCq,
    ResizeCq,
    CreateQp,
    ModifyQp,
    CreateSrq,
    ModifySrq,
    CreateWq,
    ModifyWq,
    CreateIndirectionTable,
    CreateFlow,
    /// Takes no driver input, and no screen looks at it.
    Other,
}

/// A check that lengths and rules cannot express.
pub type Check = fn(&Call, &Features) -> Result<(), Failure>;

/// How an operation is routed, counted and gated.
#[derive(Clone, Copy, Debug)]
pub struct Routing {
    pub verb: Verb,
    pub place: Place,
    pub effect: Effect,
    /// The feature that it needs, and the answer without it.
    pub needs: Option<(Feature, Errno)>,
    pub check: Option<Check>,
}

impl Routing {
    pub const WORKER: Routing = Routing {
        verb: Verb::Other,
        place: Place::Worker,
        effect: Effect::None,
        needs: None,
        check: None,
    };

    pub const DELEGATE: Routing = Routing {
        place: Place::Delegate,
        ..Routing::WORKER
    };

    /// Every new handle is charged to the calling task's rdma cgroup, hence the delegate.
    pub const fn creates(object: Object) -> Routing {
        Routing {
            effect: Effect::Creates(object),
            ..Routing::DELEGATE
        }
    }

    pub const fn destroys(object: Object) -> Routing {
        Routing {
            effect: Effect::Destroys(object),
            ..Routing::WORKER
        }
    }

    /// An operation with a verb carries driver data, and is subject to the driver's check of it.
    pub const fn verb(self, verb: Verb) -> Routing {
        Routing {
            verb,
            ..self.checked(check_driver_data)
        }
    }

    pub const fn needs(self, feature: Feature) -> Routing {
        self.needs_or(feature, Errno::EOPNOTSUPP)
    }

    pub const fn needs_or(self, feature: Feature, errno: Errno) -> Routing {
        Routing {
            needs: Some((feature, errno)),
            ..self
        }
    }

    pub const fn checked(self, check: Check) -> Routing {
        assert!(self.check.is_none(), "an operation has one check");
        Routing {
            check: Some(check),
            ..self
        }
    }
}

fn check_driver_data(call: &Call, features: &Features) -> Result<(), Failure> {
    let data = call.driver.data_for(call.routing().verb);
    data.check.map_or(Ok(()), |check| check(call, features))
}

#[derive(Clone, Copy, Debug)]
pub struct Method {
    pub name: &'static str,
    pub object: Object,
    pub id: u16,
    pub routing: Routing,
    pub attrs: &'static [Attr],
}

impl Method {
    pub const fn new(
        name: &'static str,
        object: Object,
        id: u16,
        routing: Routing,
        attrs: &'static [Attr],
    ) -> Method {
        Method {
            name,
            object,
            id,
            routing,
            attrs,
        }
    }

    pub const fn destroy(
        name: &'static str,
        object: Object,
        id: u16,
        attrs: &'static [Attr],
    ) -> Method {
        Method::new(name, object, id, Routing::destroys(object), attrs)
    }

    pub const fn needs(self, feature: Feature) -> Method {
        Method {
            routing: self.routing.needs(feature),
            ..self
        }
    }

    pub fn is(&self, other: &Method) -> bool {
        (self.object.id, self.id) == (other.object.id, other.id)
    }

    /// Elsewhere the ids of `UHW_IN` and `UHW_OUT` are ordinary driver attributes.
    pub fn takes_driver_data(&self) -> bool {
        self.attrs.iter().any(|attr| attr.name == UHW_IN.name)
    }
}

/// A legacy command, which arrives by `write` or inside `INVOKE_WRITE`.
#[derive(Clone, Copy, Debug)]
pub struct Command {
    pub name: &'static str,
    /// With [`COMMAND_EXTENDED`](abi::verbs::COMMAND_EXTENDED) for an extended one.
    pub number: u32,
    pub routing: Routing,
    pub request: Payload,
    pub response: Payload,
    /// In a plain `write`, bytes past the request and the response are the driver's.
    pub has_driver_data: bool,
}

impl Command {
    pub const fn new(
        name: &'static str,
        number: u32,
        routing: Routing,
        request: Payload,
    ) -> Command {
        Command {
            name,
            number,
            routing,
            request,
            response: Payload::NONE,
            has_driver_data: false,
        }
    }

    pub const fn answers(self, response: Payload) -> Command {
        Command { response, ..self }
    }

    pub const fn and_driver_data(self) -> Command {
        Command {
            has_driver_data: true,
            ..self
        }
    }
}
