//! Formats the allow-list of calls as text, for `rdmaproxy schema`: a line for each call, and beneath it the
//! attributes and fields that the proxy treats specially.

use itertools::Itertools;
use proxycore::cm;
use proxycore::policy::Feature;
use proxycore::schema::{Driver, Effect, FirmwareRule, Role, Rule, Then, When};

use super::place;

/// Returns a section for each of `drivers`, and one for rdma_cm.
pub fn listing(drivers: impl Iterator<Item = &'static Driver>) -> String {
    drivers.map(driver_text).chain([cm_text()]).join("\n\n")
}

/// Returns the section that lists the rdma_cm commands.
fn cm_text() -> String {
    let (count, feature) = (cm::OPERATIONS.len(), Feature::RdmaCm.key());
    let mut lines = vec![format!("{}: {count} commands, needs {feature}", cm::NODE)];
    for operation in cm::OPERATIONS {
        lines.push(format!("  {}", operation.kernel_name()));
    }
    lines.join("\n")
}

/// Returns one driver's section: its operations, and then its rules for firmware commands.
fn driver_text(driver: &'static Driver) -> String {
    let (methods, commands) = (driver.all_methods().count(), driver.all_commands().count());
    let mut lines = vec![format!(
        "{}: {methods} methods, {commands} commands",
        driver.name
    )];
    for operation in driver.operations() {
        let mut notes = vec![place(!operation.routing.caller_needs.is_empty()).to_owned()];
        if let Effect::Creates(object) = operation.routing.effect {
            notes.push(format!("counts as {}", object.resource.key()));
        }
        if let Some((feature, errno)) = operation.routing.feature {
            notes.push(format!("needs {}, else {errno}", feature.key()));
        }
        lines.push(format!("  {:<52} {}", operation.name, notes.join(", ")));
        for attr in &operation.attrs {
            lines.extend(notes_text(attr.name, attr.role, attr.rules));
            for field in attr.payload.fields {
                let name = format!("{}.{}", attr.name, field.name);
                lines.extend(notes_text(&name, field.role, field.rules));
            }
        }
    }
    lines.extend(driver.firmware.iter().flat_map(firmware_text));
    lines.join("\n")
}

/// Returns the lines for one attribute or field: its role, and then its rules.
fn notes_text(name: &str, role: Role, rules: &[Rule]) -> impl Iterator<Item = String> {
    let role = role_text(role).map(str::to_owned);
    let notes = role.into_iter().chain(rules.iter().map(rule_text));
    notes.map(move |note| format!("      {name}: {note}"))
}

/// Describes a role that refers to something outside the call, such as memory or a descriptor. Other roles are not
/// shown.
fn role_text(role: Role) -> Option<&'static str> {
    match role {
        Role::Descriptor => Some("a descriptor of the caller's"),
        Role::NewDescriptor => Some("a new descriptor"),
        Role::Address => Some("the caller's memory"),
        Role::RegionStart => Some("the caller's memory, counts as pinned_bytes"),
        Role::OutPointer(_) => Some("a pointer, redirected"),
        _ => None,
    }
}

/// Describes a rule as its consequence followed by its condition.
fn rule_text(rule: &Rule) -> String {
    let then = match rule.then {
        Then::NeedsFeature(feature) => format!("needs {}", feature.key()),
        Then::Refuse(errno) => format!("refused with {errno}"),
        Then::NeedsCaller(_) => "runs in the delegate".to_owned(),
    };
    match rule.when {
        When::Always => then,
        When::Equals(value) => format!("{then} if {value}"),
        When::AnyBit(u64::MAX) => format!("{then} unless zero"),
        When::AnyBit(mask) if mask.count_zeros() < mask.count_ones() => {
            format!("{then} if it has a bit outside {:#x}", !mask)
        }
        When::AnyBit(mask) => format!("{then} if it has a bit of {mask:#x}"),
        When::NoneOf(values) => format!("{then} unless one of {values:?}"),
    }
}

/// Returns the lines for one field of firmware commands: where it is checked, and each value that is allowed.
fn firmware_text(rule: &FirmwareRule) -> Vec<String> {
    let opcodes = rule.opcodes.iter().map(|(name, _)| name);
    let scope = rule.methods.iter().chain(opcodes).join(", ");
    let scope = if scope.is_empty() {
        "any command"
    } else {
        &scope
    };
    let mut lines = vec![format!("  firmware {} in {scope}", rule.field.name)];
    for allowed in rule.allowed {
        let needs = allowed.needs.iter().map(|feature| feature.key());
        let needs: String = needs.map(|key| format!(", needs {key}")).collect();
        for (name, value) in allowed.values {
            let value = format!("{value:#x} {name}");
            lines.push(format!("      {}{needs}", value.trim_end()));
        }
    }
    lines
}
