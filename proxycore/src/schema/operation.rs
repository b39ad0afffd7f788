//! Methods and legacy commands, and what they have in common.

use super::{Attr, CallArgs, CallerNeeds, Payload, UHW_IN};
use crate::policy::{Feature, Features, Resource};
use crate::{Errno, Failure};

/// A type of kernel object.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ObjectType {
    pub name: &'static str,
    pub id: u16,
    /// What one of them is counted against.
    pub resource: Resource,
}

impl ObjectType {
    pub(super) const fn new(name: &'static str, id: u16) -> ObjectType {
        ObjectType {
            name,
            id,
            resource: Resource::OtherObjects,
        }
    }

    pub(super) const fn counted_as(self, resource: Resource) -> ObjectType {
        ObjectType { resource, ..self }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    None,
    Creates(ObjectType),
    Destroys(ObjectType),
    Reregisters,
    /// Gives a queue a new buffer.
    Resizes(ObjectType),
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
pub type Check = fn(CallArgs<'_>, &Features) -> Result<(), Failure>;

/// How an operation is routed, counted and gated.
#[derive(Clone, Copy, Debug)]
pub struct Routing {
    pub verb: Verb,
    pub caller_needs: CallerNeeds,
    pub effect: Effect,
    /// The feature that it needs, and the answer without it.
    pub feature: Option<(Feature, Errno)>,
    pub check: Option<Check>,
}

impl Routing {
    pub(super) const DEFAULT: Routing = Routing {
        verb: Verb::Other,
        caller_needs: CallerNeeds::empty(),
        effect: Effect::None,
        feature: None,
        check: None,
    };

    /// The routing of `GET_CONTEXT`, as a method or a command. The context is charged to the rdma cgroup, and mlx5 derives a DEVX context's rights from the capabilities.
    pub(super) const GET_CONTEXT: Routing = Routing::DEFAULT
        .verb(Verb::GetContext)
        .needs_caller(CallerNeeds::RDMA_CGROUP)
        .needs_capabilities();

    pub(super) const fn creates(object: ObjectType) -> Routing {
        Routing {
            effect: Effect::Creates(object),
            ..Routing::DEFAULT.needs_caller(CallerNeeds::RDMA_CGROUP)
        }
    }

    pub(super) const fn destroys(object: ObjectType) -> Routing {
        Routing {
            effect: Effect::Destroys(object),
            ..Routing::DEFAULT
        }
    }

    /// An operation with a verb carries driver data, and is subject to the driver's check of it.
    pub(super) const fn verb(self, verb: Verb) -> Routing {
        Routing { verb, ..self }
    }

    pub(super) const fn needs_caller(self, needs: CallerNeeds) -> Routing {
        Routing {
            caller_needs: self.caller_needs.union(needs),
            ..self
        }
    }

    pub(super) const fn needs_capabilities(self) -> Routing {
        self.needs_caller(CallerNeeds::CAPABILITIES)
    }

    pub(super) const fn needs_feature(self, feature: Feature) -> Routing {
        self.needs_feature_or(feature, Errno::EOPNOTSUPP)
    }

    pub(super) const fn needs_feature_or(self, feature: Feature, errno: Errno) -> Routing {
        Routing {
            feature: Some((feature, errno)),
            ..self
        }
    }

    pub(super) const fn checked(self, check: Check) -> Routing {
        assert!(self.check.is_none(), "an operation has one check");
        Routing {
            check: Some(check),
            ..self
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Method {
    pub name: &'static str,
    pub object: ObjectType,
    pub id: u16,
    pub routing: Routing,
    pub attrs: &'static [Attr],
}

impl Method {
    pub(super) const fn new(
        name: &'static str,
        object: ObjectType,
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

    pub(super) const fn destroy(
        name: &'static str,
        object: ObjectType,
        id: u16,
        attrs: &'static [Attr],
    ) -> Method {
        Method::new(name, object, id, Routing::destroys(object), attrs)
    }

    pub(super) const fn needs_feature(self, feature: Feature) -> Method {
        Method {
            routing: self.routing.needs_feature(feature),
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
pub struct WriteCommand {
    pub name: &'static str,
    /// With [`COMMAND_EXTENDED`](abi::verbs::COMMAND_EXTENDED) for an extended one.
    pub number: u32,
    pub routing: Routing,
    pub request: Payload,
    pub response: Payload,
    /// In a plain `write`, bytes past the request and the response are the driver's.
    pub has_driver_data: bool,
}

impl WriteCommand {
    pub(super) const fn new(
        name: &'static str,
        number: u32,
        routing: Routing,
        request: Payload,
    ) -> WriteCommand {
        WriteCommand {
            name,
            number,
            routing,
            request,
            response: Payload::NONE,
            has_driver_data: false,
        }
    }

    pub(super) const fn responds(self, response: Payload) -> WriteCommand {
        WriteCommand { response, ..self }
    }

    pub(super) const fn and_driver_data(self) -> WriteCommand {
        WriteCommand {
            has_driver_data: true,
            ..self
        }
    }
}
