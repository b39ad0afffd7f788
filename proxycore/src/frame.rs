//! Lays a checked call out in memory as the kernel's `RDMA_VERBS_IOCTL` expects it.
//!
//! Some calls are made by a delegate, a task that shares the address space of the tenant, the
//! sandbox's untrusted code. There, the tenant can write whatever the kernel can. So a frame has
//! two halves that meet at a page boundary. The sealed half is read-only, and holds the header and
//! every input. The open half holds what the kernel writes to: the slots of the outputs, and their
//! buffers.
//!
//! ```text
//!   sealed                                          │ open
//!   input buffers │ header │ input slots │ id, len  │ flags, data │ other output slots │ output buffers
//!                                        └─ one optional output ──┘
//! ```
//!
//! The tenant can rewrite an open slot into any attribute. If the slot held a *required* output,
//! the call then fails. The first optional output straddles the boundary, so that its id is sealed.
//! Any further optional output is a spare slot, by which the tenant could add an attribute that the
//! call did not have. That is harmless only if no such attribute matters. So `UHW_IN`, the driver's
//! own request, is sent even when empty, and a schema test checks the other attributes of every
//! method.

use std::borrow::Cow;
use std::mem::offset_of;

use zerocopy::IntoBytes;

use crate::schema::{AttrKind, UHW_IN, UHW_OUT};
use crate::{Arg, Call};
use abi::cast::low_u16;
use abi::verbs::{ATTR_MANDATORY, ATTR_VALID_OUTPUT, INLINE_LEN, IoctlAttr, IoctlHeader};

/// The size of one attribute's slot.
const SLOT: usize = size_of::<IoctlAttr>();

/// The number of zero bytes after each buffer, for drivers that go past the stated length.
const SLACK: usize = 128;

/// The bytes of one ioctl, in two halves, with their pointers set for a given boundary address.
#[derive(Debug)]
pub struct IoctlFrame {
    /// The read-only half. It ends at the boundary.
    pub sealed: Vec<u8>,
    /// The writable half. It starts at the boundary. After the ioctl, copy the memory there back
    /// into it, and call [`IoctlFrame::unpack`].
    pub open: Vec<u8>,
    /// The address of the header, which is the ioctl's argument.
    pub address: u64,
    outputs: Vec<OutputLocation>,
}

/// Where the kernel leaves one output. `arg` indexes the call's arguments, and `flags` and `bytes`
/// are offsets into the open half.
#[derive(Debug)]
enum OutputLocation {
    /// An output attribute.
    Attr {
        arg: usize,
        flags: usize,
        bytes: usize,
    },
    /// The buffer at `index` in the argument's [`Arg::nested`].
    Nested {
        arg: usize,
        index: usize,
        bytes: usize,
    },
}

impl IoctlFrame {
    /// The most bytes that a call's inputs, or its outputs, may add up to.
    pub const PAYLOAD_LIMIT: usize = 160 << 10;

    /// A size that holds either half of any frame. It is a multiple of every page size.
    pub const HALF: usize = 192 << 10;

    /// Lays `call` out around the address `boundary`. `numbers` holds the number that each of
    /// [`Call::descriptors`] has in the task that will make the call.
    pub fn new(call: &Call, boundary: u64, numbers: &[i32]) -> IoctlFrame {
        let order = order(call);
        let (inputs, outputs) =
            order.split_at(order.partition_point(|index| !call.args[*index].attr.is_output()));
        let straddles = outputs
            .first()
            .is_some_and(|index| !call.args[*index].attr.required);
        let sealed_part = if straddles {
            offset_of!(IoctlAttr, flags)
        } else {
            0
        };
        let adds_empty_uhw_in =
            call.needs_caller() && call.arg(&UHW_IN).is_none() && call.method.takes_driver_data();
        let count = inputs.len() + usize::from(adds_empty_uhw_in) + outputs.len();

        let table_len = size_of::<IoctlHeader>() + count * SLOT;
        let open_slots = outputs.len() * SLOT - sealed_part;
        let staged_inputs = inputs
            .iter()
            .map(|index| &call.args[*index])
            .filter(|arg| !is_inline(arg));
        let inputs_len: usize = staged_inputs.map(|arg| padded(arg.bytes.len())).sum();
        let start = boundary - (inputs_len + table_len - open_slots) as u64;

        let buffers = outputs.iter().map(|index| &call.args[*index].bytes);
        let outputs_len: usize = buffers.map(|bytes| padded(bytes.len())).sum();

        let mut frame = IoctlFrame {
            sealed: Vec::with_capacity(inputs_len + table_len),
            open: Vec::with_capacity(open_slots.next_multiple_of(8) + outputs_len),
            address: start + inputs_len as u64,
            outputs: Vec::with_capacity(outputs.len()),
        };
        frame.open.resize(open_slots.next_multiple_of(8), 0);
        let mut table = Vec::with_capacity(table_len);
        let header = IoctlHeader::new(call.driver.id, call.method.object.id, call.method.id, count);
        table.extend(header.as_bytes());
        let mut numbers = numbers.iter();
        for &index in inputs {
            let arg = &call.args[index];
            let mut bytes = Cow::from(&arg.bytes);
            for ((field, _), number) in arg.descriptors.iter().zip(&mut numbers) {
                field.write(bytes.to_mut(), i64::from(*number).cast_unsigned());
            }
            for (nested, (field, staged)) in arg.nested.iter().enumerate() {
                let offset = stage(&mut frame.open, staged);
                field.write(bytes.to_mut(), boundary + offset as u64);
                frame.outputs.push(OutputLocation::Nested {
                    arg: index,
                    index: nested,
                    bytes: offset,
                });
            }
            let data = if is_inline(arg) {
                let mut word = [0; INLINE_LEN];
                word[..bytes.len()].copy_from_slice(&bytes);
                u64::from_ne_bytes(word)
            } else {
                start + stage(&mut frame.sealed, &bytes) as u64
            };
            table.extend(slot(arg, data).as_bytes());
        }
        if adds_empty_uhw_in {
            table.extend(slot(&Arg::new(&UHW_IN, Vec::new()), 0).as_bytes());
        }
        for (position, &index) in outputs.iter().enumerate() {
            let arg = &call.args[index];
            let within = |field: usize| position * SLOT + field - sealed_part;
            let (bytes, data) = match arg.attr.kind {
                AttrKind::NewWord => (within(offset_of!(IoctlAttr, data)), arg.value()),
                _ => {
                    let offset = stage(&mut frame.open, &arg.bytes);
                    (offset, boundary + offset as u64)
                }
            };
            frame.outputs.push(OutputLocation::Attr {
                arg: index,
                flags: within(offset_of!(IoctlAttr, flags)),
                bytes,
            });
            table.extend(slot(arg, data).as_bytes());
        }
        let (sealed, open) = table.split_at(table_len - open_slots);
        frame.sealed.extend(sealed);
        frame.open[..open_slots].copy_from_slice(open);
        frame
    }

    /// Copies the outputs into the call. Their offsets and lengths are those recorded by
    /// [`IoctlFrame::new`], since the tenant may have changed the slots in the open half.
    pub fn unpack(&self, call: &mut Call) {
        for output in &self.outputs {
            match *output {
                OutputLocation::Attr { arg, flags, bytes } => {
                    let arg = &mut call.args[arg];
                    let result = &self.open[bytes..bytes + arg.bytes.len()];
                    arg.valid = u16::from(self.open[flags]) & ATTR_VALID_OUTPUT != 0;
                    arg.changed = arg.valid || arg.bytes != result;
                    arg.bytes.copy_from_slice(result);
                }
                OutputLocation::Nested { arg, index, bytes } => {
                    let (_, staged) = &mut call.args[arg].nested[index];
                    let len = staged.len();
                    staged.copy_from_slice(&self.open[bytes..bytes + len]);
                }
            }
        }
    }
}

/// Returns the indexes of the arguments in slot order: inputs, optional outputs (`UHW_OUT` first,
/// to straddle the boundary), and required outputs.
fn order(call: &Call) -> Vec<usize> {
    let mut indexes: Vec<_> = (0..call.args.len()).collect();
    indexes.sort_by_key(|index| {
        let arg = &call.args[*index];
        (arg.attr.is_output()).then(|| (arg.attr.required, !arg.is(&UHW_OUT)))
    });
    indexes
}

/// Whether an input fits in its slot's `data`, and so has no buffer.
fn is_inline(input: &Arg) -> bool {
    input.bytes.len() <= INLINE_LEN
}

/// The room that a buffer of `len` bytes takes, with alignment and slack.
fn padded(len: usize) -> usize {
    len.next_multiple_of(8) + SLACK
}

/// Appends a buffer and its slack, and returns its offset.
fn stage(half: &mut Vec<u8>, bytes: &[u8]) -> usize {
    let offset = half.len();
    half.extend(bytes);
    half.resize(offset + padded(bytes.len()), 0);
    offset
}

/// Builds the slot for an argument. `data` is its inline value or its buffer's address.
fn slot(arg: &Arg, data: u64) -> IoctlAttr {
    IoctlAttr {
        attr_id: arg.attr.id,
        len: if matches!(arg.attr.kind, AttrKind::Word | AttrKind::NewWord) {
            0
        } else {
            low_u16(arg.bytes.len() as u64)
        },
        flags: if arg.mandatory { ATTR_MANDATORY } else { 0 },
        elem_id: arg.variant,
        reserved: 0,
        data,
    }
}
