//! `rdmaproxy schema`: the allow-list, as text or JSON.

use clap::builder::PossibleValuesParser;
use proxycore::schema::{
    Attr, Driver, Effect, Field, FirmwareRule, Kind, Operation, Payload, Place, Role, Rule, Then,
    When, drivers,
};
use serde_json::{Value, json};

const JSON_VERSION: u32 = 1;

/// List the calls that a sandbox may make, by the kernel's names
///
/// Whatever is not listed never reaches the kernel. "needs" names a key under [features] in the policy.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  rdmaproxy schema --driver mlx5
  rdmaproxy schema --json")]
pub struct Args {
    /// List only this driver; may be repeated
    #[arg(long, value_name = "NAME", ignore_case = true,
          value_parser = PossibleValuesParser::new(drivers::ALL.iter().map(|driver| driver.name)))]
    driver: Vec<String>,
    /// Print JSON, with every attribute, length and field
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let is_wanted = |driver: &&Driver| {
        args.driver.is_empty()
            || args
                .driver
                .iter()
                .any(|name| name.eq_ignore_ascii_case(driver.name))
    };
    let wanted = drivers::ALL.iter().copied().filter(is_wanted);
    let text = if args.json {
        let drivers: Vec<_> = wanted.map(driver_json).collect();
        serde_json::to_string_pretty(&json!({ "version": JSON_VERSION, "drivers": drivers }))?
    } else {
        wanted.map(driver_text).collect::<Vec<_>>().join("\n\n")
    };
    super::print(&(text + "\n"))
}

fn driver_text(driver: &'static Driver) -> String {
    let (methods, commands) = (driver.all_methods().count(), driver.all_commands().count());
    let mut lines = vec![format!(
        "{}: {methods} methods, {commands} commands",
        driver.name
    )];
    for operation in driver.operations() {
        let mut notes = vec![place(operation.conduct.place).to_owned()];
        if let Effect::Creates(object) = operation.conduct.effect {
            notes.push(format!("counts as {}", object.resource.key()));
        }
        if let Some((feature, errno)) = operation.conduct.needs {
            notes.push(format!("needs {}, else {errno}", feature.key()));
        }
        lines.push(format!("  {:<52} {}", operation.name, notes.join(", ")));
        for attr in &operation.attrs {
            let inside = attr.payload.fields.iter().map(|field| {
                (
                    format!("{}.{}", attr.name, field.name),
                    field.role,
                    field.rules,
                )
            });
            for (name, role, rules) in [(attr.name.to_owned(), attr.role, attr.rules)]
                .into_iter()
                .chain(inside)
            {
                let notes = role_text(role)
                    .map(str::to_owned)
                    .into_iter()
                    .chain(rules.iter().map(rule_text));
                lines.extend(notes.map(|note| format!("      {name}: {note}")));
            }
        }
    }
    lines.extend(driver.firmware.iter().flat_map(firmware_text));
    lines.join("\n")
}

/// The roles that reach past the call itself.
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

fn rule_text(rule: &Rule) -> String {
    let then = match rule.then {
        Then::Needs(feature) => format!("needs {}", feature.key()),
        Then::Refuse(errno) => format!("refused with {errno}"),
        Then::Delegate => "runs in the delegate".to_owned(),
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

fn firmware_text(rule: &FirmwareRule) -> Vec<String> {
    let scope: Vec<_> = rule
        .methods
        .iter()
        .copied()
        .chain(rule.opcodes.iter().map(|(name, _)| *name))
        .collect();
    let scope = if scope.is_empty() {
        "any command".to_owned()
    } else {
        scope.join(", ")
    };
    let mut lines = vec![format!("  firmware {} in {scope}", rule.field.name)];
    for allowed in rule.allowed {
        let needs: String = allowed
            .needs
            .iter()
            .map(|feature| format!(", needs {}", feature.key()))
            .collect();
        for (name, value) in allowed.values {
            lines.push(format!(
                "      {}{needs}",
                format!("{value:#x} {name}").trim_end()
            ));
        }
    }
    lines
}

fn place(place: Place) -> &'static str {
    match place {
        Place::Worker => "worker",
        Place::Delegate => "delegate",
    }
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
    let Operation {
        name,
        method,
        command,
        conduct,
        attrs,
        ..
    } = operation;
    let counts_as = match conduct.effect {
        Effect::Creates(object) => Some(object.resource.key()),
        _ => None,
    };
    json!({
        "name": name,
        "kind": if command.is_some() { "command" } else { "method" },
        "id": command.map_or(method.id.into(), |command| command.number),
        "object": { "name": method.object.name, "id": method.object.id },
        "runs_in": place(conduct.place),
        "counts_as": counts_as,
        "needs": conduct.needs.map(|(feature, errno)| json!({ "feature": feature.key(), "else": errno.to_string() })),
        "attributes": Value::from_iter(attrs.iter().map(attr_json)),
    })
}

fn attr_json(attr: &Attr) -> Value {
    let (kind, variants) = match attr.kind {
        Kind::In => ("input", &[][..]),
        Kind::Enum(variants) => ("choice", variants),
        Kind::Out => ("output", &[][..]),
        Kind::Word => ("word", &[][..]),
        Kind::NewWord => ("new_word", &[][..]),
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

fn role_key(role: Role) -> &'static str {
    match role {
        Role::Plain | Role::Bits => "plain",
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

/// Values are hexadecimal strings, since many readers of JSON would round a 64-bit mask.
fn rule_json(rule: &Rule) -> Value {
    let (when, values) = match rule.when {
        When::Always => ("always", vec![]),
        When::Equals(value) => ("equals", vec![value]),
        When::AnyBit(mask) => ("any_bit", vec![mask]),
        When::NoneOf(values) => ("none_of", values.to_vec()),
    };
    let (then, what) = match rule.then {
        Then::Needs(feature) => ("needs", feature.key().to_owned()),
        Then::Refuse(errno) => ("refuse", errno.to_string()),
        Then::Delegate => ("runs_in", place(Place::Delegate).to_owned()),
    };
    json!({ "when": when, "values": Value::from_iter(values.iter().map(|value| format!("{value:#x}"))), then: what })
}

fn firmware_json(rule: &FirmwareRule) -> Value {
    let named = |values: &[(&'static str, u32)]| {
        Value::from_iter(
            values
                .iter()
                .map(|(name, value)| json!({ "name": c_name(name), "value": value })),
        )
    };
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

fn c_name(name: &str) -> Option<&str> {
    Some(name).filter(|name| !name.is_empty())
}
