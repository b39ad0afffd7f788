//! Copies a call's buffers and descriptors from the tenant, the sandbox's untrusted code, and its
//! outputs back.

use std::mem::offset_of;

use abi::verbs::{ATTR_MANDATORY, ATTR_VALID_OUTPUT, IoctlAttr};

use crate::schema::{AttrKind, Role};
use crate::{Arg, Call, CallerAccess, Failure};

/// Fills every argument that lies in the tenant's memory, with one read. That includes outputs, so
/// that bytes which the kernel does not write are copied back unchanged.
pub(super) fn fetch(args: &mut [Arg], access: &dyn CallerAccess) -> Result<(), Failure> {
    let mut parts: Vec<_> = args
        .iter_mut()
        .filter(|arg| !arg.bytes.is_empty())
        .filter_map(|arg| Some((arg.buffer?, &mut arg.bytes[..])))
        .collect();
    if parts.is_empty() {
        Ok(())
    } else {
        access.read(&mut parts)
    }
}

/// Fetches what the fields of the inputs refer to: it duplicates descriptors, and copies the
/// buffers behind [`Role::OutPointer`] fields.
pub(super) fn fetch_referents(call: &mut Call, access: &dyn CallerAccess) -> Result<(), Failure> {
    /// The number passed in place of a descriptor that the caller does not have open. It is above
    /// any limit on open files, so the kernel gives its own error.
    const NEVER_OPEN: u64 = i32::MAX as u64;

    for arg in call.args.iter_mut().filter(|arg| !arg.attr.is_output()) {
        let pointing = arg
            .fields()
            .filter(|field| matches!(field.role, Role::Descriptor | Role::OutPointer(_)));
        for field in pointing.collect::<Vec<_>>() {
            let value = field.read(&arg.bytes);
            if let Role::OutPointer(len) = field.role {
                if value != 0 {
                    let mut staged = vec![0; len];
                    access.read(&mut [(value, &mut staged)])?;
                    arg.nested.push((field, staged));
                }
                continue;
            }
            let number = field.read_i32(&arg.bytes);
            if field.size == 8 && i64::from(number) != value.cast_signed() {
                return Err(Failure::invalid(format!(
                    "{} is not a descriptor number",
                    field.name
                )));
            }
            // A negative number means "no descriptor", and passes as it is.
            if number >= 0 {
                match access.descriptor(number)? {
                    Some(descriptor) => arg.descriptors.push((field, descriptor)),
                    None => field.write(&mut arg.bytes, NEVER_OPEN),
                }
            }
        }
    }
    Ok(())
}

/// Writes to the tenant what the kernel would have written: the outputs that changed, and the
/// "valid" flag in their slots. The kernel does that for some failed calls too.
pub(crate) fn copy_back(call: &Call, access: &dyn CallerAccess) -> Result<(), Failure> {
    /// The flags of a valid output's slot, indexed by whether the slot was marked mandatory.
    const VALID: [[u8; 2]; 2] = [
        ATTR_VALID_OUTPUT.to_le_bytes(),
        (ATTR_VALID_OUTPUT | ATTR_MANDATORY).to_le_bytes(),
    ];

    let mut parts: Vec<(u64, &[u8])> = Vec::new();
    for arg in &call.args {
        parts.extend(
            arg.nested
                .iter()
                .map(|(field, staged)| (field.read(&arg.bytes), &staged[..])),
        );
        if arg.changed {
            parts.extend(output_address(arg).map(|address| (address, &arg.bytes[..])));
        }
        if let (true, Some(slot)) = (arg.valid, arg.slot) {
            parts.push((
                slot.wrapping_add(offset_of!(IoctlAttr, flags) as u64),
                &VALID[usize::from(arg.mandatory)],
            ));
        }
    }
    if parts.is_empty() {
        Ok(())
    } else {
        access.write(&parts)
    }
}

/// The address at which the tenant expects an output, if it is to be copied back.
pub(crate) fn output_address(arg: &Arg) -> Option<u64> {
    match arg.attr.kind {
        AttrKind::NewWord => arg
            .slot
            .map(|slot| slot.wrapping_add(offset_of!(IoctlAttr, data) as u64)),
        _ => arg.buffer,
    }
}
