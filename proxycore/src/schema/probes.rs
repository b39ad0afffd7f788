//! Calls with which the proxy asks the kernel whether a handle names an object of some type. No sandbox may send them.
//!
//! The kernel has no query for that. But it looks up a call's attributes in order, before it runs the method. So a
//! probe is the type's destroy method with the handle, followed by a mandatory attribute that cannot exist. It destroys
//! nothing, and fails with EPROTONOSUPPORT only if the lookup of the handle succeeded.

use super::{Attr, Method, ObjectType, Routing, drivers, objects};

/// An attribute whose id is past the range that the kernel can assign.
const IMPOSSIBLE: Attr = Attr::handle("IMPOSSIBLE", u16::MAX);

/// The attributes of a probe of one of the core's types, and of a driver's, whose ids start at 0x1000.
const OF_CORE: &[Attr] = &[Attr::subject("HANDLE", 0), IMPOSSIBLE];
const OF_DRIVER: &[Attr] = &[Attr::subject("HANDLE", 0x1000), IMPOSSIBLE];

/// The name of every probe.
pub const NAME: &str = "HANDLE_PROBE";

/// The probes of the types that pin memory and have no query of their own. Each has the id of its destroy method.
const ALL: &[Method] = &[
    probe(objects::CQ, 1, OF_CORE),
    probe(objects::QP, 1, OF_CORE),
    probe(objects::SRQ, 1, OF_CORE),
    probe(objects::WQ, 1, OF_CORE),
    probe(drivers::DEVX_UMEM, 0x1001, OF_DRIVER),
];

const fn probe(object: ObjectType, id: u16, attrs: &'static [Attr]) -> Method {
    Method::new(NAME, object, id, Routing::DEFAULT, attrs)
}

/// Returns the probe for a type of object, if it has one.
pub(crate) fn of(object: ObjectType) -> Option<&'static Method> {
    ALL.iter().find(|probe| probe.object == object)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::schema::Effect;

    #[test]
    fn each_probe_starts_as_its_types_destroy_method_does() {
        let mlx5 = drivers::by_id(1).unwrap();
        for probe in ALL {
            let destroy = mlx5.method(probe.object.id, probe.id).unwrap();
            assert_eq!(destroy.routing.effect, Effect::Destroys(probe.object));
            assert_eq!(destroy.attrs[0].id, probe.attrs[0].id);
        }
    }
}
