//! Checks every driver's tables against the assumptions that the decoder, the frame layout and the
//! accounts make about them.

use std::collections::HashSet;
use std::fmt::Debug;
use std::hash::Hash;

use proxycore::Errno;
use proxycore::policy::Resource;
use proxycore::schema::{
    Attr, CORE_IN, CallerNeeds, Effect, Field, Operation, Role, Then, UHW_IN, UHW_OUT, Verb,
    drivers, methods, objects,
};

/// Properties of an operation that the tests ask about.
trait OperationExt {
    fn fields(&self) -> impl Iterator<Item = Field>;
    fn has(&self, role: Role) -> bool;
    /// Whether some request for it must be made from the caller's address space.
    fn can_need_the_caller(&self) -> bool;
    /// Names an attribute that matters and that the tenant could add to a checked call. It could do
    /// so by rewriting a spare slot: that of a second optional output, which lies in memory that it
    /// can write. See [`proxycore::IoctlFrame`].
    fn exposed(&self) -> Option<&'static str>;
}

impl OperationExt for Operation {
    /// Lists the attribute itself, as a field, and the fields inside it.
    fn fields(&self) -> impl Iterator<Item = Field> {
        self.attrs.iter().flat_map(fields)
    }

    fn has(&self, role: Role) -> bool {
        self.fields().any(|field| field.role == role)
    }

    fn can_need_the_caller(&self) -> bool {
        let adds_needs = |field: Field| {
            field
                .rules
                .iter()
                .any(|rule| matches!(rule.then, Then::NeedsCaller(_)))
        };
        !self.routing.caller_needs.is_empty()
            || self.has(Role::Address)
            || self.has(Role::RegionStart)
            || self.fields().any(adds_needs)
    }

    /// The attribute that the tenant could slip in by a spare slot, and that would matter.
    fn exposed(&self) -> Option<&'static str> {
        let optional = |is_output| {
            self.attrs
                .iter()
                .filter(move |attr| !attr.required && attr.is_output() == is_output)
        };
        if !self.can_need_the_caller() || optional(true).count() <= 1 {
            return None;
        }
        let always_sent = |attr: &Attr| {
            attr.name == UHW_IN.name || (attr.name == CORE_IN.name && attr.payload.min > 0)
        };
        // A descriptor is harmless: it is looked up in the table of the task that makes the call,
        // which holds only what the caller passed.
        let inert = |field: Field| {
            field.rules.is_empty()
                && matches!(field.role, Role::Plain | Role::Bits | Role::Descriptor)
        };
        let checked_whole = self.routing.check.is_some()
            || self.driver.data_for(self.routing.verb).check.is_some()
            || self.attrs.iter().any(Attr::is_firmware_command);
        optional(false)
            .filter(|attr| !always_sent(attr))
            .find(|attr| checked_whole || attr.payload.max > 8 || !fields(attr).all(inert))
            .map(|attr| attr.name)
    }
}

/// The attribute itself, as a field, and those inside it.
fn fields(attr: &Attr) -> impl Iterator<Item = Field> + use<> {
    let whole = Field::new(attr.name, 0, attr.payload.min)
        .is(attr.role)
        .with_rules(attr.rules);
    [whole]
        .into_iter()
        .chain(attr.payload.fields.iter().copied())
}

fn operations() -> impl Iterator<Item = Operation> {
    drivers::ALL.iter().flat_map(|driver| driver.operations())
}

#[track_caller]
fn assert_unique<T: Clone + Debug + Eq + Hash>(what: impl Debug, items: impl Iterator<Item = T>) {
    let mut seen = HashSet::new();
    for item in items {
        assert!(seen.insert(item.clone()), "{what:?} has {item:?} twice");
    }
}

#[test]
fn no_spare_slot_can_become_an_attribute_that_matters() {
    for operation in operations() {
        assert_eq!(operation.exposed(), None, "{operation:?}");
    }
}

#[test]
fn a_second_optional_output_would_expose_the_source_qpn() {
    let mut operation = operations()
        .find(|operation| operation.method.is(&methods::QP_CREATE))
        .unwrap();
    operation.attrs.retain(|attr| {
        attr.required || attr.name.ends_with("SOURCE_QPN") || attr.name == UHW_OUT.name
    });
    // Without its verb, the operation is not subject to the driver's check.
    operation.routing.verb = Verb::Other;
    assert_eq!(operation.exposed(), None);
    operation
        .attrs
        .push(Attr::out_number("SPARE", 99, 4).optional());
    assert_eq!(
        operation.exposed(),
        Some("UVERBS_ATTR_CREATE_QP_SOURCE_QPN")
    );
}

#[test]
fn no_rule_lies_where_it_would_never_be_enforced() {
    for operation in operations() {
        for attr in &operation.attrs {
            let acts = |field: &Field| {
                !field.rules.is_empty()
                    || matches!(
                        field.role,
                        Role::Descriptor | Role::Address | Role::RegionStart | Role::OutPointer(_)
                    )
            };
            let is_number = attr.payload.max <= 8 && attr.payload.fields.is_empty();
            assert!(
                !attr.is_output() || !fields(attr).any(|field| acts(&field)),
                "{operation:?}: output {}",
                attr.name
            );
            assert!(
                is_number || (attr.rules.is_empty() && attr.role == Role::Plain),
                "{operation:?}: {} is no number",
                attr.name
            );
        }
    }
}

#[test]
fn fields_lie_within_their_payloads() {
    for operation in operations() {
        for Attr { name, payload, .. } in &operation.attrs {
            assert!(
                payload.min <= payload.size && payload.size <= payload.max,
                "{operation:?}: {name}"
            );
            for field in payload.fields {
                let must_be_whole = matches!(
                    field.role,
                    Role::Descriptor
                        | Role::OutPointer(_)
                        | Role::NewDescriptor
                        | Role::NewHandle
                        | Role::Subject
                );
                let bound = if must_be_whole {
                    payload.min
                } else {
                    payload.size
                };
                assert!(
                    field.size <= 8 && field.end() <= bound,
                    "{operation:?}: {}",
                    field.name
                );
            }
        }
    }
}

#[test]
fn ids_are_unique() {
    assert_unique("the list", drivers::ALL.iter().map(|driver| driver.id));
    for driver in drivers::ALL {
        assert_eq!(drivers::KERNEL_NAMES[driver.id as usize], driver.name);
        assert_unique(
            driver.name,
            driver
                .all_methods()
                .map(|method| (method.object.id, method.id)),
        );
        assert_unique(
            driver.name,
            driver.all_commands().map(|command| command.number),
        );
        assert_unique(driver.name, driver.data.iter().map(|data| data.verb as u8));
        assert_unique(
            driver.name,
            driver.operations().map(|operation| operation.name),
        );
        for rule in driver.firmware {
            assert_unique(
                rule.field.name,
                rule.allowed
                    .iter()
                    .flat_map(|allowed| allowed.values)
                    .map(|(_, value)| value),
            );
        }
    }
    for operation in operations() {
        assert_unique(&operation, operation.attrs.iter().map(|attr| attr.id));
    }
}

#[test]
fn nothing_that_a_driver_lists_is_out_of_reach() {
    for driver in drivers::ALL {
        for extension in driver.extensions {
            assert!(
                driver
                    .all_methods()
                    .any(|method| method.is(extension.method)),
                "{}",
                extension.method.name
            );
        }
        for data in driver.data {
            assert!(
                data.verb != Verb::Other
                    && driver
                        .operations()
                        .any(|operation| operation.routing.verb == data.verb),
                "{data:?}"
            );
        }
        for method in driver.all_methods() {
            let carries_a_command = method.attrs.iter().any(Attr::is_firmware_command);
            let has_a_list = driver
                .firmware
                .iter()
                .any(|rule| rule.methods.contains(&method.name));
            assert_eq!(carries_a_command, has_a_list, "{}", method.name);
        }
    }
}

#[test]
fn every_new_object_is_charged_to_the_callers_cgroup_and_can_be_destroyed() {
    for operation in operations() {
        let effect = operation.routing.effect;
        assert_eq!(
            operation.has(Role::NewHandle),
            matches!(effect, Effect::Creates(_)),
            "{operation:?}"
        );
        assert_eq!(
            operation.has(Role::Subject),
            matches!(
                effect,
                Effect::Destroys(_) | Effect::Reregisters | Effect::Resizes(_)
            ) || ["UVERBS_METHOD_QUERY_MR", "EFA_IB_METHOD_MR_QUERY"].contains(&operation.name),
            "{operation:?}"
        );
        if let Effect::Creates(object) = effect {
            assert!(
                operation
                    .routing
                    .caller_needs
                    .contains(CallerNeeds::RDMA_CGROUP),
                "{operation:?}"
            );
            let gate = operation.routing.feature;
            let destroys = |other: Operation| {
                other.routing.effect == Effect::Destroys(object)
                    && [None, gate].contains(&other.routing.feature)
            };
            assert!(operation.driver.operations().any(destroys), "{operation:?}");
            assert_eq!(
                object.name.contains("DEVX"),
                object.resource == Resource::DevxObjects && operation.name.contains("DEVX"),
                "{operation:?}"
            );
        }
    }
}

#[test]
fn every_region_has_the_roles_that_the_accounts_read() {
    for operation in operations() {
        if operation.has(Role::RegionStart)
            || operation.routing.effect == Effect::Creates(objects::MR)
        {
            assert!(
                operation.has(Role::RegionLength) && operation.has(Role::RegionAccess),
                "{operation:?}"
            );
        }
    }
}

#[test]
fn a_method_and_its_legacy_twin_are_gated_alike() {
    let rules_on = |operation: &Operation, wanted: &dyn Fn(&Field) -> bool| {
        operation
            .fields()
            .find(wanted)
            .map(|field| format!("{:?}", field.rules))
    };
    let access = |field: &Field| field.role == Role::RegionAccess;
    let qp_type = |field: &Field| {
        field.name.to_lowercase().ends_with("qp_type") && field.name != "driver_qp_type"
    };
    let mut twins = 0;
    for one in operations() {
        for other in one
            .driver
            .operations()
            .filter(|other| other.name != one.name)
        {
            let same_effect =
                one.routing.effect == other.routing.effect && one.routing.effect != Effect::None;
            let same_verb =
                one.routing.verb == other.routing.verb && one.routing.verb != Verb::Other;
            if !same_effect && !same_verb {
                continue;
            }
            twins += 1;
            let [needs, other_needs] = [&one, &other].map(|it| it.routing.caller_needs);
            assert_eq!(
                needs.is_empty(),
                other_needs.is_empty(),
                "{one:?}, {other:?}"
            );
            assert!(!same_verb || needs == other_needs, "{one:?}, {other:?}");
            assert_eq!(
                rules_on(&one, &access),
                rules_on(&other, &access),
                "{one:?}, {other:?}"
            );
            assert_eq!(
                rules_on(&one, &qp_type),
                rules_on(&other, &qp_type),
                "{one:?}, {other:?}"
            );
            // Regions differ by the source of their memory, and each source has a feature of its
            // own.
            if same_verb || one.routing.effect != Effect::Creates(objects::MR) {
                assert_eq!(
                    one.routing.feature, other.routing.feature,
                    "{one:?}, {other:?}"
                );
            }
        }
    }
    assert!(twins > 100);
}

#[test]
fn refusals_use_the_errors_that_libraries_recover_from() {
    for operation in operations() {
        if let Some((_, errno)) = operation.routing.feature {
            let is_data_direct = operation.name.ends_with("DATA_DIRECT_SYSFS_PATH");
            assert_eq!(
                errno,
                if is_data_direct {
                    Errno::ENODEV
                } else {
                    Errno::EOPNOTSUPP
                },
                "{operation:?}"
            );
        }
        // Never EPROTONOSUPPORT, ENOTTY or ENOSYS, each of which changes the library's route for good.
        for rule in operation.fields().flat_map(|field| field.rules) {
            if let Then::Refuse(errno) = rule.then {
                assert!(
                    [Errno::EOPNOTSUPP, Errno::EINVAL].contains(&errno),
                    "{operation:?}"
                );
            }
        }
    }
}
