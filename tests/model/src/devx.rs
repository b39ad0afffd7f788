//! DEVX, after `hw/mlx5/devx.c`. The firmware behind it accepts nearly anything, so that a refusal in a
//! test is the proxy's.

use std::io::Write;

use proxycore::Errno;

use crate::file::{Detail, File, attach};
use crate::methods::check_access;
use crate::request::{Request, Result, ensure};

const DEVX: u16 = 0x1000;
const OBJ: u16 = 0x1001;
const UMEM: u16 = 0x1002;
const CMD_FD: u16 = 0x1004;
const EVENT_FD: u16 = 0x1005;

const QUERY_HCA_CAP: u64 = 0x100;
const CREATE_QP: u64 = 0x500;

fn big_endian(bytes: &[u8], offset: usize, size: usize) -> u64 {
    bytes
        .iter()
        .skip(offset)
        .take(size)
        .fold(0, |value, byte| (value << 8) | u64::from(*byte))
}

pub fn run(file: &mut File, request: &mut Request<'_>, has_devx: bool) -> Result {
    if (request.object, request.method) == (DEVX, 0x1000) {
        return general_command(request, has_devx);
    }
    ensure(
        (DEVX..=EVENT_FD).contains(&request.object),
        Errno::EPROTONOSUPPORT,
    )?;
    ensure(has_devx, Errno::EINVAL)?;
    match (request.object, request.method) {
        (DEVX, 0x1002) => {
            ensure(request.number(0x1000, 4)? == 0, Errno::EINVAL)?;
            request.put_number(0x1001, 4, 7)
        }
        (DEVX, 0x1003) => subscribe(file, request),
        (OBJ, 0x1000) => create(file, request),
        (OBJ, 0x1002 | 0x1003) => {
            command_on_object(file, request)?;
            request.put(0x1002, &vec![0; request.len(0x1002)])
        }
        (OBJ, 0x1004) => {
            command_on_object(file, request)?;
            let mut answer = request.number(0x1003, 8)?.to_le_bytes().to_vec();
            answer.resize(8 + request.number(0x1004, 8)? as usize, 0);
            Ok(file
                .event_file(request, 0x1002, CMD_FD)?
                .ok_or(Errno::EINVAL)?
                .write_all(&answer)?)
        }
        (UMEM, 0x1000) => register(file, request),
        (OBJ | UMEM, 0x1001) => file.destroy(request, 0x1000).map(drop),
        (CMD_FD | EVENT_FD, 0x1000) => {
            request.flags(0x1001, 1)?;
            file.new_event_file(request, request.object)?;
            request.put_word(0x1000, 0)
        }
        _ => Err(Errno::EPROTONOSUPPORT),
    }
}

fn general_command(request: &mut Request<'_>, has_devx: bool) -> Result {
    const GENERAL_OBJECT_TYPES: usize = 16 + 128;
    const RESERVED_QPN: u64 = 1 << 0x2c;
    let opcode = big_endian(&request.bytes(0x1000, 16)?, 0, 2);
    ensure(
        has_devx || [QUERY_HCA_CAP, 0x740, 0x752, 0x762].contains(&opcode),
        Errno::EINVAL,
    )?;
    note!("firmware command {opcode:#x}");
    let mut answer = vec![0; request.len(0x1001).max(GENERAL_OBJECT_TYPES + 8)];
    if opcode == QUERY_HCA_CAP {
        answer[GENERAL_OBJECT_TYPES..][..8].copy_from_slice(&RESERVED_QPN.to_be_bytes());
    }
    request.put(0x1001, &answer)
}

fn create(file: &mut File, request: &mut Request<'_>) -> Result {
    const QUEUE_UMEM_ID: usize = 0x108;
    const BAD_RESOURCE: u8 = 5;
    let command = request.bytes(0x1001, 16)?;
    let opcode = big_endian(&command, 0, 2);
    note!("firmware command {opcode:#x}");
    let (mut answer, mut uses) = (vec![0; request.len(0x1002)], Vec::new());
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
            answer[..8].copy_from_slice(&[BAD_RESOURCE, 0, 0, 0, 0, 0x12, 0x34, 0x56]);
            request.put(0x1002, &answer)?;
            return Err(Errno(libc::EREMOTEIO));
        }
    }
    answer[8..12].copy_from_slice(&(file.next_number as u32).to_be_bytes());
    request.put(0x1002, &answer)?;
    file.create_in(request, 0x1000, OBJ, uses, Detail::None)
}

/// `devx_is_valid_obj_id`: the command must be about the object whose handle comes with it.
fn command_on_object(file: &File, request: &Request<'_>) -> Result {
    let object = file
        .objects
        .get(&(request.number(0x1000, 0)? as u32))
        .ok_or(Errno::ENOENT)?;
    let command = request.bytes(0x1001, 16)?;
    ensure(big_endian(&command, 9, 3) == object.number, Errno::EINVAL)?;
    note!("firmware command {:#x}", big_endian(&command, 0, 2));
    Ok(())
}

fn register(file: &mut File, request: &mut Request<'_>) -> Result {
    let (address, length) = (request.number(0x1001, 8)?, request.number(0x1002, 8)?);
    check_access(request.flags(0x1003, 7 | 1 << 20)?)?;
    request.optional(0x1005, 8)?;
    match request.optional(0x1006, 0)? {
        Some(number) => attach(request.descriptor(number)?, address, length)?,
        None => file.pin(request, address, length)?,
    }
    request.put_number(0x1004, 4, file.next_number)?;
    file.create_in(request, 0x1000, UMEM, Vec::new(), Detail::None)
}

/// The event comes at once, so that the test can see where it goes.
fn subscribe(file: &File, request: &Request<'_>) -> Result {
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
