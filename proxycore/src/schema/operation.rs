//! Describes an allowed operation, which is an ioctl [`Method`] or a legacy [`WriteCommand`].
//!
//! Both have a [`Routing`], which says how the proxy handles the operation: whether a task of the
//! calling program must make it or the proxy can, which feature of the policy it needs, and what it
//! counts against the sandbox's limits.

use super::{Attr, CallArgs, CallerNeeds, Payload, UHW_IN};
use crate::policy::{Feature, Features, Resource};
use crate::{Errno, Failure};

/// A type of kernel object, such as a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ObjectType {
    /// The kernel's name for the type.
    pub name: &'static str,
    /// Its `object_id` in an ioctl.
    pub id: u16,
    /// The limit that each such object counts against.
    pub resource: Resource,
}

impl ObjectType {
    /// A type that counts against `other_objects`.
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

/// What an operation does to the objects and the pinned memory that count against the sandbox's
/// limits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    /// It changes neither.
    None,
    /// It makes an object of this type.
    Creates(ObjectType),
    /// It destroys an object of this type.
    Destroys(ObjectType),
    /// It changes the memory or the rights of a memory region.
    Reregisters,
    /// It gives a queue of this type a new buffer.
    Resizes(ObjectType),
}

/// What an operation does, such as creating a QP. An ioctl method and the legacy commands that do
/// the same have one verb. So a driver's schema, and a check of the host's state
/// ([`CallFilter`](crate::CallFilter)), can name all of them at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    /// `ibv_open_device`, which makes the context.
    GetContext,
    /// `ibv_query_device_ex`.
    QueryDevice,
    /// `ibv_query_gid_ex`.
    QueryGidEntry,
    /// `ibv_query_gid_table`.
    QueryGidTable,
    /// `ibv_alloc_pd`.
    AllocPd,
    /// `ibv_create_ah`.
    CreateAh,
    /// `ibv_reg_mr`.
    RegMr,
    /// `ibv_rereg_mr`.
    ReregMr,
    /// `ibv_alloc_mw`.
    AllocMw,
    /// `ibv_create_cq`.
    CreateCq,
    /// `ibv_resize_cq`.
    ResizeCq,
    /// `ibv_create_qp`.
    CreateQp,
    /// `ibv_modify_qp`.
    ModifyQp,
    /// `ibv_create_srq`.
    CreateSrq,
    /// `ibv_modify_srq`.
    ModifySrq,
    /// `ibv_create_wq`.
    CreateWq,
    /// `ibv_modify_wq`.
    ModifyWq,
    /// `ibv_create_rwq_ind_table`.
    CreateIndirectionTable,
    /// `ibv_create_flow`.
    CreateFlow,
    /// Any other operation. It takes no driver input, and no filter looks at it.
    Other,
}

/// A check of a request that the tables' lengths and field values cannot express.
pub type Check = fn(CallArgs<'_>, &Features) -> Result<(), Failure>;

/// What an operation needs, and how it is checked and accounted for.
#[derive(Clone, Copy, Debug)]
pub struct Routing {
    /// The verb under which drivers list their data, and their check, for it.
    pub verb: Verb,
    /// What the kernel takes from the calling task, whatever the request holds. The fields of a
    /// request can add to this: see [`Role::Address`](super::Role::Address) and
    /// [`Then::NeedsCaller`](super::Then::NeedsCaller).
    pub caller_needs: CallerNeeds,
    /// What it does to the counts of objects and pinned memory.
    pub effect: Effect,
    /// The feature that the policy must have on, and the error if it is off.
    pub feature: Option<(Feature, Errno)>,
    /// A further check of the request.
    pub check: Option<Check>,
}

impl Routing {
    /// The routing of an operation that needs nothing and changes no count.
    pub(super) const DEFAULT: Routing = Routing {
        verb: Verb::Other,
        caller_needs: CallerNeeds::empty(),
        effect: Effect::None,
        feature: None,
        check: None,
    };

    /// The routing of `GET_CONTEXT`, as a method or a command. The context is charged to the rdma
    /// cgroup, and mlx5 derives from the capabilities which firmware commands the context may send.
    pub(super) const GET_CONTEXT: Routing = Routing::DEFAULT
        .verb(Verb::GetContext)
        .needs_caller(CallerNeeds::RDMA_CGROUP)
        .needs_capabilities();

    /// The routing of an operation that makes an object. The kernel charges every new handle to the
    /// calling task's rdma cgroup.
    pub(super) const fn creates(object: ObjectType) -> Routing {
        Routing {
            effect: Effect::Creates(object),
            ..Routing::DEFAULT.needs_caller(CallerNeeds::RDMA_CGROUP)
        }
    }

    /// The routing of an operation that destroys an object.
    pub(super) const fn destroys(object: ObjectType) -> Routing {
        Routing {
            effect: Effect::Destroys(object),
            ..Routing::DEFAULT
        }
    }

    /// Sets the verb, which subjects the operation to the driver's data and check for that verb.
    pub(super) const fn verb(self, verb: Verb) -> Routing {
        Routing { verb, ..self }
    }

    /// Adds to what the operation needs of the calling task.
    pub(super) const fn needs_caller(self, needs: CallerNeeds) -> Routing {
        Routing {
            caller_needs: self.caller_needs.union(needs),
            ..self
        }
    }

    /// Notes that the kernel, or some driver, may test the calling task's capabilities.
    pub(super) const fn needs_capabilities(self) -> Routing {
        self.needs_caller(CallerNeeds::CAPABILITIES)
    }

    /// Makes the operation fail with EOPNOTSUPP unless the feature is on.
    pub(super) const fn needs_feature(self, feature: Feature) -> Routing {
        self.needs_feature_or(feature, Errno::EOPNOTSUPP)
    }

    /// Makes the operation fail with `errno` unless the feature is on.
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

/// An allowed method of `RDMA_VERBS_IOCTL`.
#[derive(Clone, Copy, Debug)]
pub struct Method {
    /// The kernel's name for it.
    pub name: &'static str,
    /// The type of object that it belongs to.
    pub object: ObjectType,
    /// Its `method_id`, which is unique within the object type.
    pub id: u16,
    /// What it needs, and how it is accounted for.
    pub routing: Routing,
    /// The attributes that it may have.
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

    /// A method that destroys an object of its own type.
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

    /// Whether the two are the same method of the same object type.
    pub fn is(&self, other: &Method) -> bool {
        (self.object.id, self.id) == (other.object.id, other.id)
    }

    /// Whether the method has `UHW_IN` and `UHW_OUT`, the driver's own request and response. They
    /// always come as a pair. This goes by name, since other methods reuse the ids for attributes
    /// of their own.
    pub fn takes_driver_data(&self) -> bool {
        self.attrs.iter().any(|attr| attr.name == UHW_IN.name)
    }
}

/// An allowed legacy command, which arrives by `write` or inside `INVOKE_WRITE`, the ioctl method
/// that wraps one.
#[derive(Clone, Copy, Debug)]
pub struct WriteCommand {
    /// The kernel's name for it.
    pub name: &'static str,
    /// Its number, which includes [`COMMAND_EXTENDED`](abi::verbs::COMMAND_EXTENDED) for an
    /// extended command.
    pub number: u32,
    /// What it needs, and how it is accounted for.
    pub routing: Routing,
    /// The layout of the request that the kernel's RDMA core reads, whatever the driver.
    pub request: Payload,
    /// The layout of the response that the kernel's RDMA core writes.
    pub response: Payload,
    /// Whether, in a plain `write`, the bytes past the request and past the response are the
    /// driver's.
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

    /// Sets [`WriteCommand::has_driver_data`].
    pub(super) const fn and_driver_data(self) -> WriteCommand {
        WriteCommand {
            has_driver_data: true,
            ..self
        }
    }
}
