//! Decodes `RDMA_VERBS_IOCTL`: a header, followed by a 16-byte slot for each attribute.
//!
//! The request comes from the tenant, the sandbox's untrusted code, and must fit the schema, the
//! allow-list of the driver's calls. The checks come in the kernel's order, so that a bad request
//! gets the error that the kernel would give.

use zerocopy::IntoBytes;

use super::transfer::{fetch, fetch_referents};
use super::{Rejected, check};
use crate::policy::Features;
use crate::schema::{Attr, AttrKind, Driver, Method, WRITE_CMD, methods};
use crate::{Arg, Call, CallerAccess, Errno, Failure};
use abi::verbs::{ATTR_MANDATORY, INLINE_LEN, IoctlAttr, IoctlHeader, MAX_ATTRS};

/// Decodes and checks a request. `header` has already been copied from `address` in the tenant's
/// memory, and the slots are read from behind it.
///
/// With `has_one_event_file`, a new queue's file for asynchronous events is left out. The kernel then takes the
/// context's first, and passing a descriptor on would cost more than the rest of the call.
pub fn ioctl(
    driver: &'static Driver,
    features: &Features,
    access: &dyn CallerAccess,
    address: u64,
    header: &IoctlHeader,
    has_one_event_file: bool,
) -> Result<Call, Rejected> {
    let method = method_of(driver, header).map_err(Rejected::of("ioctl"))?;
    let mut call = Call::new(driver, method, Vec::with_capacity(header.num_attrs.into()));
    let first_slot = address.wrapping_add(size_of::<IoctlHeader>() as u64);
    let count = header.num_attrs.into();
    decode_attrs(
        &mut call,
        features,
        access,
        first_slot,
        count,
        has_one_event_file,
    )
    .map_err(Rejected::of(call.name()))?;
    Ok(call)
}

/// Checks the header, and looks up its method in the driver's schema.
fn method_of(driver: &'static Driver, header: &IoctlHeader) -> Result<&'static Method, Failure> {
    let (length, num_attrs) = (header.length, header.num_attrs);
    let count = usize::from(num_attrs);
    // Only the length of this header is used, so its driver, object and method are left at 0.
    if count > MAX_ATTRS || length != IoctlHeader::new(0, 0, 0, count).length {
        return Err(Failure::invalid(format!(
            "a length of {length} does not fit {num_attrs} attributes"
        )));
    }
    if header.reserved1 != 0 || header.reserved2 != 0 {
        return Err(Failure::refused(
            Errno::EPROTONOSUPPORT,
            "a reserved field of the header is set",
        ));
    }
    if header.driver_id != driver.id {
        return Err(Failure::invalid(format!(
            "driver id {} is not that of {}",
            header.driver_id, driver.name
        )));
    }
    let (object_id, method_id) = (header.object_id, header.method_id);
    driver.method(object_id, method_id).ok_or_else(|| {
        let reason = format!(
            "method {method_id:#x} of object {object_id:#x} is not in the {} schema",
            driver.name
        );
        Failure::refused(Errno::EPROTONOSUPPORT, reason)
    })
}

/// Reads `count` slots and the buffers that they point to into `call`, and checks them.
fn decode_attrs(
    call: &mut Call,
    features: &Features,
    access: &dyn CallerAccess,
    first_slot: u64,
    count: usize,
    has_one_event_file: bool,
) -> Result<(), Failure> {
    let (driver, method) = (call.driver, call.method);
    let mut slots = vec![IoctlAttr::default(); count];
    if count > 0 {
        access.read(&mut [(first_slot, slots.as_mut_bytes())])?;
    }
    for (index, slot) in slots.iter().enumerate() {
        let Some(attr) = driver.attrs(method).find(|attr| attr.id == slot.attr_id) else {
            if slot.flags & ATTR_MANDATORY == 0 {
                // Drop an unknown optional attribute. If it were passed on, a newer kernel might
                // act on it unchecked.
                continue;
            }
            let reason = format!("attribute {:#x} is not in the schema", slot.attr_id);
            return Err(Failure::refused(Errno::EPROTONOSUPPORT, reason));
        };
        if attr.is_event_file && has_one_event_file {
            continue;
        }
        if call.arg(attr).is_some() {
            return Err(Failure::invalid(format!("{} is given twice", attr.name)));
        }
        let address = first_slot.wrapping_add((index * size_of::<IoctlAttr>()) as u64);
        call.args.push(Arg {
            slot: Some(address),
            ..argument(attr, slot)?
        });
    }
    let is_missing = |attr: &&Attr| attr.required && call.arg(attr).is_none();
    if let Some(missing) = driver.attrs(method).find(is_missing) {
        return Err(Failure::invalid(format!("{} is missing", missing.name)));
    }
    if method.is(&methods::INVOKE_WRITE) {
        // `WRITE_CMD` is required, so it is there. `u64::MAX` would be refused.
        let number = call.arg(&WRITE_CMD).map_or(u64::MAX, Arg::value);
        call.command = Some(check::command(driver, number)?);
    }
    check::lengths(call, features)?;
    fetch(&mut call.args, access)?;
    check::contents(call, features)?;
    fetch_referents(call, access)
}

/// Checks one slot and makes its argument. Inline bytes are copied, and a buffer is only sized.
fn argument(attr: &'static Attr, slot: &IoctlAttr) -> Result<Arg, Failure> {
    let len = usize::from(slot.len);
    let mut arg = Arg::new(attr, Vec::new());
    arg.mandatory = slot.flags & ATTR_MANDATORY != 0;
    if let AttrKind::Enum(variants) = attr.kind {
        arg.variant = slot.elem_id;
        arg.payload = *variants.get(usize::from(slot.elem_id)).ok_or_else(|| {
            Failure::refused(
                Errno::EOPNOTSUPP,
                format!("{} has no variant {}", attr.name, slot.elem_id),
            )
        })?;
    }
    if slot.reserved != 0 || slot.elem_id != arg.variant {
        return Err(Failure::invalid(format!(
            "a reserved byte of {} is set",
            attr.name
        )));
    }
    check::length(attr.name, len, &arg.payload)?;
    match attr.kind {
        AttrKind::Word | AttrKind::NewWord => arg.bytes = slot.data.to_le_bytes().to_vec(),
        AttrKind::In | AttrKind::Enum(_) if len <= INLINE_LEN => {
            arg.bytes = slot.data.to_le_bytes()[..len].to_vec()
        }
        AttrKind::In | AttrKind::Enum(_) | AttrKind::Out => {
            arg.bytes = vec![0; len];
            arg.buffer = Some(slot.data);
        }
    }
    Ok(arg)
}
