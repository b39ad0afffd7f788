//! The model of DEVX, mlx5's interface for raw firmware commands, after the kernel's `hw/mlx5/devx.c`. The
//! modelled firmware accepts nearly anything, so that a refusal in a test is the proxy's.
//!
//! Ids are those of `rdma/mlx5_user_ioctl_cmds.h`. A firmware command is big-endian, and starts with its
//! opcode.

use std::io::Write;

use abi::cast::{low_u32, to_usize};
use proxycore::Errno;

use crate::bytes::big_endian;
use crate::file::{ObjectState, UverbsFile};
use crate::memory::{attach_dma_buf, check_access, pin};
use crate::request::{IoctlRequest, Result, ensure};

/// The object type for the methods that concern no one object.
const DEVX: u16 = 0x1000;
/// The object type of anything that a firmware command creates.
const OBJ: u16 = 0x1001;
/// The object type of memory that is registered for firmware commands to name.
const UMEM: u16 = 0x1002;
/// The object type of a file for the results of asynchronous commands.
const CMD_FD: u16 = 0x1004;
/// The object type of a file for the device's events.
const EVENT_FD: u16 = 0x1005;

/// The firmware opcode that reads the device's capabilities.
const QUERY_HCA_CAP: u64 = 0x100;
/// The firmware opcode that creates a queue pair.
const CREATE_QP: u64 = 0x500;

/// Handles a DEVX method, and fails any other with EPROTONOSUPPORT. `has_devx` says whether the context was
/// opened with DEVX, which all but a few queries need.
pub fn run(file: &mut UverbsFile, request: &mut IoctlRequest<'_>, has_devx: bool) -> Result {
    if (request.object, request.method) == (DEVX, 0x1000) {
        return general_command(request, has_devx);
    }
    ensure(
        (DEVX..=EVENT_FD).contains(&request.object),
        Errno::EPROTONOSUPPORT,
    )?;
    ensure(has_devx, Errno::EINVAL)?;
    match (request.object, request.method) {
        // DEVX_QUERY_EQN: 0x1000 vector, 0x1001 event queue number (out).
        (DEVX, 0x1002) => {
            ensure(request.number(0x1000, 4)? == 0, Errno::EINVAL)?;
            request.put_number(0x1001, 4, 7)
        }
        (DEVX, 0x1003) => subscribe(file, request),
        (OBJ, 0x1000) => create_object(file, request),
        // OBJ_MODIFY and OBJ_QUERY: 0x1002 is the command's output.
        (OBJ, 0x1002 | 0x1003) => {
            command_on_object(file, request)?;
            request.put(0x1002, &vec![0; request.len(0x1002)])
        }
        // OBJ_ASYNC_QUERY: 0x1002 file for the result, 0x1003 cookie, 0x1004 output length.
        (OBJ, 0x1004) => {
            command_on_object(file, request)?;
            let mut output = request.number(0x1003, 8)?.to_le_bytes().to_vec();
            output.resize(8 + to_usize(request.number(0x1004, 8)?), 0);
            Ok(file
                .event_file(request, 0x1002, CMD_FD)?
                .ok_or(Errno::EINVAL)?
                .write_all(&output)?)
        }
        (UMEM, 0x1000) => register_umem(file, request),
        // OBJ_DESTROY and UMEM_DEREG
        (OBJ | UMEM, 0x1001) => file.destroy(request, 0x1000).map(drop),
        // The two FD_ALLOC methods: 0x1000 new descriptor, 0x1001 flags.
        (CMD_FD | EVENT_FD, 0x1000) => {
            request.flags(0x1001, 1)?;
            file.new_event_file(request, request.object)?;
            request.put_handle(0x1000, 0)
        }
        _ => Err(Errno::EPROTONOSUPPORT),
    }
}

/// Handles `DEVX_OTHER`, a command that concerns no object: 0x1000 command, 0x1001 output. Without DEVX, only
/// the few queries that the kernel allows to everyone pass.
fn general_command(request: &mut IoctlRequest<'_>, has_devx: bool) -> Result {
    const GENERAL_OBJECT_TYPES: usize = 16 + 128;
    const RESERVED_QPN: u64 = 1 << 0x2c;
    let opcode = big_endian(&request.bytes(0x1000, 16)?, 0, 2);
    ensure(
        has_devx || [QUERY_HCA_CAP, 0x740, 0x752, 0x762].contains(&opcode),
        Errno::EINVAL,
    )?;
    note!("firmware command {opcode:#x}");
    let mut output = vec![0; request.len(0x1001).max(GENERAL_OBJECT_TYPES + 8)];
    if opcode == QUERY_HCA_CAP {
        output[GENERAL_OBJECT_TYPES..][..8].copy_from_slice(&RESERVED_QPN.to_be_bytes());
    }
    request.put(0x1001, &output)
}

/// Handles `OBJ_CREATE`: 0x1000 new handle, 0x1001 command, 0x1002 output. Creating a QP fails in the firmware
/// unless the command names a registered umem for its queue.
fn create_object(file: &mut UverbsFile, request: &mut IoctlRequest<'_>) -> Result {
    const QUEUE_UMEM_ID: usize = 0x108;
    const BAD_RESOURCE: u8 = 5;
    let command = request.bytes(0x1001, 16)?;
    let opcode = big_endian(&command, 0, 2);
    note!("firmware command {opcode:#x}");
    let (mut output, mut uses) = (vec![0; request.len(0x1002)], Vec::new());
    if opcode == CREATE_QP {
        let wanted = (UMEM, big_endian(&command, QUEUE_UMEM_ID, 4));
        uses.extend(
            file.objects
                .iter()
                .find(|(_, object)| (object.kind, object.number) == wanted)
                .map(|(handle, _)| *handle),
        );
        if uses.is_empty() {
            // The status and the syndrome reach the caller although the call fails.
            output[..8].copy_from_slice(&[BAD_RESOURCE, 0, 0, 0, 0, 0x12, 0x34, 0x56]);
            request.put(0x1002, &output)?;
            return Err(Errno(libc::EREMOTEIO));
        }
    }
    output[8..12].copy_from_slice(&low_u32(file.next_number).to_be_bytes());
    request.put(0x1002, &output)?;
    file.create_in(request, 0x1000, OBJ, uses, ObjectState::None)
}

/// Checks, as `devx_is_valid_obj_id` does, that the command in attribute 0x1001 is about the object whose
/// handle is in 0x1000, and logs it.
fn command_on_object(file: &UverbsFile, request: &IoctlRequest<'_>) -> Result {
    let object = file
        .objects
        .get(&low_u32(request.number(0x1000, 0)?))
        .ok_or(Errno::ENOENT)?;
    let command = request.bytes(0x1001, 16)?;
    ensure(big_endian(&command, 9, 3) == object.number, Errno::EINVAL)?;
    note!("firmware command {:#x}", big_endian(&command, 0, 2));
    Ok(())
}

/// Handles `UMEM_REG`: 0x1000 new handle, 0x1001 address or offset, 0x1002 length, 0x1003 access, 0x1004 umem
/// id (out), 0x1005 page sizes, 0x1006 dma-buf.
fn register_umem(file: &mut UverbsFile, request: &mut IoctlRequest<'_>) -> Result {
    let (address, length) = (request.number(0x1001, 8)?, request.number(0x1002, 8)?);
    check_access(request.flags(0x1003, 7 | 1 << 20)?)?;
    request.optional(0x1005, 8)?;
    match request.optional(0x1006, 0)? {
        Some(number) => attach_dma_buf(request.descriptor(number)?, address, length)?,
        None => pin(file, request, address, length)?,
    }
    request.put_number(0x1004, 4, file.next_number)?;
    file.create_in(request, 0x1000, UMEM, Vec::new(), ObjectState::None)
}

/// Handles `SUBSCRIBE_EVENT`: 0x1000 event file, 0x1001 object, 0x1002 event types, and either 0x1003 an
/// eventfd or 0x1004 a cookie. It raises one event at once, so that a test can see where events go.
fn subscribe(file: &UverbsFile, request: &IoctlRequest<'_>) -> Result {
    let mut channel = file
        .event_file(request, 0x1000, EVENT_FD)?
        .ok_or(Errno::EINVAL)?;
    if request.has(0x1001) {
        file.handle(request, 0x1001, OBJ)?;
    }
    request.bytes(0x1002, 2)?;
    match (request.optional(0x1003, 4)?, request.optional(0x1004, 8)?) {
        (Some(number), None) => rustix::io::write(request.descriptor(number)?, &1u64.to_ne_bytes())
            .map(drop)
            .map_err(|_| Errno::EINVAL),
        (None, cookie) => Ok(channel.write_all(&cookie.unwrap_or(0).to_le_bytes())?),
        _ => Err(Errno::EINVAL),
    }
}
