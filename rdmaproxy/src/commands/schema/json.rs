//! Formats the allow-list of calls as JSON, for `rdmaproxy schema --json`: every operation, with each attribute,
//! length, field and rule. Each `*_json` function converts the type of that name from [`proxycore::schema`].

use proxycore::cm;
use proxycore::schema::{
    Attr, AttrKind, Driver, Effect, Field, FirmwareRule, Operation, Payload, Role, Rule, Then, When,
};
use serde_json::{Value, json};

use super::place;

/// The version of the output format, for the programs that read it.
const VERSION: u32 = 1;

/// Returns the whole document: the operations of `drivers`, and the rdma_cm commands.
pub fn listing(drivers: impl Iterator<Item = &'static Driver>) -> Value {
    let command = |operation: &cm::CmOperation| json!({ "name": operation.kernel_name(), "id": operation.number });
    json!({
        "version": VERSION,
        "drivers": Value::from_iter(drivers.map(driver_json)),
        "rdma_cm": Value::from_iter(cm::OPERATIONS.iter().map(command)),
    })
}

fn driver_json(driver: &'static Driver) -> Value {
    json!({
        "name": driver.name,
        "id": driver.id,
        "operations": Value::from_iter(driver.operations().map(operation_json)),
        "firmware": Value::from_iter(driver.firmware.iter().map(firmware_json)),
    })
}

fn operation_json(operation: Operation) -> Value {
    let (method, command, routing) = (operation.method, operation.command, operation.routing);
    let counts_as = match routing.effect {
        Effect::Creates(object) => Some(object.resource.key()),
        _ => None,
    };
    json!({
        "name": operation.name,
        "kind": if command.is_some() { "command" } else { "method" },
        "id": command.map_or(method.id.into(), |command| command.number),
        "object": { "name": method.object.name, "id": method.object.id },
        "runs_in": place(!routing.caller_needs.is_empty()),
        "counts_as": counts_as,
        "needs": routing.feature.map(|(feature, errno)| json!({ "feature": feature.key(), "else": errno.to_string() })),
        "attributes": Value::from_iter(operation.attrs.iter().map(attr_json)),
    })
}

fn attr_json(attr: &Attr) -> Value {
    let (kind, variants) = match attr.kind {
        AttrKind::In => ("input", &[][..]),
        AttrKind::Enum(variants) => ("choice", variants),
        AttrKind::Out => ("output", &[][..]),
        AttrKind::Word => ("word", &[][..]),
        AttrKind::NewWord => ("new_word", &[][..]),
    };
    json!({
        "name": attr.name,
        "id": attr.id,
        "kind": kind,
        "required": attr.required,
        "role": role_key(attr.role),
        "rules": Value::from_iter(attr.rules.iter().map(rule_json)),
        "payload": payload_json(&attr.payload),
        "variants": Value::from_iter(variants.iter().map(payload_json)),
    })
}

fn payload_json(payload: &Payload) -> Value {
    json!({
        "struct": c_name(payload.name),
        "min": payload.min,
        "size": payload.struct_size,
        "known": payload.size,
        "max": payload.max,
        "fields": Value::from_iter(payload.fields.iter().map(field_json)),
    })
}

fn field_json(field: &Field) -> Value {
    json!({
        "name": field.name,
        "offset": field.offset,
        "size": field.size,
        "role": role_key(field.role),
        "only_if": field.only_if.map(|(offset, value)| json!({ "offset": offset, "equals": value })),
        "rules": Value::from_iter(field.rules.iter().map(rule_json)),
    })
}

/// Returns the JSON name of a role, which says what an attribute or field means to the proxy.
fn role_key(role: Role) -> &'static str {
    match role {
        Role::Plain
        | Role::Bits
        | Role::Length
        | Role::Entries
        | Role::SendEntries
        | Role::Sges => "plain",
        Role::Subject => "subject",
        Role::NewHandle => "new_handle",
        Role::Descriptor => "descriptor",
        Role::NewDescriptor => "new_descriptor",
        Role::Address => "address",
        Role::OutPointer(_) => "out_pointer",
        Role::RegionStart => "region_start",
        Role::RegionLength => "region_length",
        Role::RegionIova => "region_iova",
        Role::RegionAccess => "region_access",
        Role::RegionChanges => "region_changes",
        Role::Maximum(_) => "maximum",
    }
}

/// Converts a rule: a condition on a value, and what follows from it. Values are hexadecimal strings, since many
/// readers of JSON would round a 64-bit mask.
fn rule_json(rule: &Rule) -> Value {
    let (when, values) = match rule.when {
        When::Always => ("always", vec![]),
        When::Equals(value) => ("equals", vec![value]),
        When::AnyBit(mask) => ("any_bit", vec![mask]),
        When::NoneOf(values) => ("none_of", values.to_vec()),
    };
    let (then, what) = match rule.then {
        Then::NeedsFeature(feature) => ("needs", feature.key().to_owned()),
        Then::Refuse(errno) => ("refuse", errno.to_string()),
        Then::NeedsCaller(_) => ("runs_in", place(true).to_owned()),
    };
    json!({ "when": when, "values": Value::from_iter(values.iter().map(|value| format!("{value:#x}"))), then: what })
}

/// Converts a rule that lists the allowed values of one field in firmware commands.
fn firmware_json(rule: &FirmwareRule) -> Value {
    let entry = |(name, value): &(&str, u32)| json!({ "name": c_name(name), "value": value });
    let named = |values: &[(&str, u32)]| Value::from_iter(values.iter().map(entry));
    let allowed = rule
        .allowed
        .iter()
        .map(|allowed| json!({ "needs": allowed.needs, "values": named(allowed.values) }));
    let field = rule.field;
    json!({
        "methods": rule.methods,
        "opcodes": named(rule.opcodes),
        "field": { "struct": field.layout, "name": field.name, "bit_offset": field.offset, "bits": field.width },
        "allowed": Value::from_iter(allowed),
    })
}

/// Returns a C identifier from the schema, or `None`, which becomes `null`, if the schema gives none.
fn c_name(name: &str) -> Option<&str> {
    Some(name).filter(|name| !name.is_empty())
}
