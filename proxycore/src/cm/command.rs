//! Decodes and checks an rdma_cm command from the bytes of a `write`, and encodes it for the
//! kernel.
//!
//! The bytes come from the tenant, the sandbox's untrusted code. A `Field` is a C name, an offset
//! and a size in bytes.

use std::fmt;

use abi::cast::low_u16;
use itertools::{Itertools, chain};

use super::address::CmAddress;
use super::event::CmEvent;
use super::operations::{
    CmKind, CmOperation, MIGRATE_FD, MIGRATE_ID, OPERATIONS, OPTION_LEN, OPTION_LEVEL, OPTION_NAME,
    OPTION_VALUE, PORT_SPACE, QP_TYPE, QUERY_OPTION, ResponseLayout, SOURCE,
};
use crate::decode::Rejected;
use crate::schema::Field;
use crate::{CallerAccess, Errno, Failure};

/// The size of `struct rdma_ucm_cmd_hdr`, whose three fields follow.
const HEADER_LEN: usize = 8;
const NUMBER: Field = Field::new("cmd", 0, 4);
const IN: Field = Field::new("in", 4, 2);
const OUT: Field = Field::new("out", 6, 2);
/// The first 32 bits of a buffer. Most responses are only that: a new id, or a count of events.
const FIRST_U32: Field = Field::new("", 0, 4);

/// The size of `struct ib_path_rec_data`, one InfiniBand path.
const PATH_LEN: usize = 72;
/// Where the source GID lies in a path.
const PATH_SOURCE: std::ops::Range<usize> = 32..48;
/// The flags of the path that the kernel uses: `IB_PATH_GMP`, `IB_PATH_PRIMARY` and
/// `IB_PATH_BIDIRECTIONAL`.
const PATH_IN_USE: u64 = 0x2b;
/// The most paths in an option or a response: forward, reverse and management, each with an
/// alternate.
const MAX_PATHS: usize = 6;
/// The size of `struct rdma_ucm_query_path_resp`, which the paths follow.
const PATHS_HEADER_LEN: usize = 8;
/// `RDMA_USER_CM_QUERY_PATH`, the option of `QUERY` that asks for the paths.
const QUERY_PATHS: u64 = 1;
/// The first option of `QUERY` past those for addresses, paths and GIDs.
const FIRST_UNKNOWN_QUERY: u64 = 3;

/// A command that has been copied out of the tenant's memory and checked. The kernel is given only
/// this copy.
#[derive(Clone, Debug)]
pub struct CmCommand {
    operation: &'static CmOperation,
    /// The command's struct, without the header.
    body: Vec<u8>,
    /// The value that a `SET_OPTION` points to.
    option: Vec<u8>,
    /// The buffer for the response, which is at least as long as what the kernel writes.
    pub(super) response: Vec<u8>,
    /// Whether the response has been copied back, so that a trace may show it.
    is_answered: bool,
}

/// Decodes and checks the bytes of one `write`. It reads the tenant's memory only for the value of
/// an option.
pub fn decode(access: &dyn CallerAccess, bytes: &[u8]) -> Result<CmCommand, Rejected> {
    let unknown = |reason: String| Rejected::of("write")(Failure::invalid(reason));
    let Some((header, rest)) = bytes.split_at_checked(HEADER_LEN) else {
        return Err(unknown(format!("{} bytes are no command", bytes.len())));
    };
    let number = NUMBER.read_u32(header);
    let operation = OPERATIONS.iter().find(|known| known.number == number);
    let operation = operation.ok_or_else(|| unknown(format!("command {number} is not known")))?;
    check(operation, access, header, rest).map_err(Rejected::of(operation.name))
}

/// Copies the body of a known command from `rest`, and checks its length, reserved bytes and
/// addresses.
fn check(
    operation: &'static CmOperation,
    access: &dyn CallerAccess,
    header: &[u8],
    rest: &[u8],
) -> Result<CmCommand, Failure> {
    let claimed = IN.read_usize(header);
    let size = match operation.older_size {
        Some(older) if claimed < operation.size => older,
        _ => operation.size,
    };
    if rest.len() < size.max(claimed) || claimed < operation.older_size.unwrap_or(0) {
        return Err(Failure::invalid(format!(
            "it takes {size} bytes, but {} follow a header that says {claimed}",
            rest.len()
        )));
    }
    let mut command = CmCommand::blank(operation);
    command.body = rest[..size].to_vec();
    if command.body[operation.reserved.clone()]
        .iter()
        .any(|byte| *byte != 0)
    {
        return Err(Failure::invalid("a reserved field is not zero"));
    }
    if command.addresses().any(|(_, address)| address.is_none()) {
        return Err(Failure::invalid("an address is of an unknown family"));
    }
    command.size_response(OUT.read_usize(header))?;
    if operation.kind == CmKind::SetOption {
        command.fetch_option(access)?;
    }
    Ok(command)
}

impl CmCommand {
    /// Makes a command whose fields are all zero, with room for the longest response.
    pub(super) fn blank(operation: &'static CmOperation) -> CmCommand {
        CmCommand {
            operation,
            body: vec![0; operation.size],
            option: Vec::new(),
            response: vec![0; operation.response.map_or(0, |response| response.max)],
            is_answered: false,
        }
    }

    /// For `QUERY`, what is asked for: the id's addresses, its paths or its GIDs.
    fn query_option(&self) -> Option<u64> {
        let mut fields = self.operation.fields.iter();
        let is_query = fields.any(|field| field.name == QUERY_OPTION.name);
        is_query.then(|| self.get(QUERY_OPTION))
    }

    fn asks_for_paths(&self) -> bool {
        self.query_option() == Some(QUERY_PATHS)
    }

    /// Sizes the response buffer for the `room` that the tenant offers, or refuses if that is too
    /// little.
    fn size_response(&mut self, room: usize) -> Result<(), Failure> {
        let Some(ResponseLayout { min, max, .. }) = self.operation.response else {
            return Ok(());
        };
        let (min, max) = match self.query_option() {
            Some(FIRST_UNKNOWN_QUERY..) => {
                return Err(Failure::refused(Errno::ENOSYS, "the query is not known"));
            }
            _ if self.asks_for_paths() => {
                (PATHS_HEADER_LEN, PATHS_HEADER_LEN + MAX_PATHS * PATH_LEN)
            }
            // The kernel ignores the stated room for `MIGRATE_ID`.
            _ if self.kind() == CmKind::Migrate => return Ok(()),
            _ => (min, max),
        };
        if room < min {
            let reason = format!("the response takes {min} bytes, and has room for {room}");
            return Err(Failure::refused(Errno::ENOSPC, reason));
        }
        self.response = vec![0; room.min(max)];
        Ok(())
    }

    /// Checks the level, name and length of a `SET_OPTION`, and copies its value from the tenant.
    fn fetch_option(&mut self, access: &dyn CallerAccess) -> Result<(), Failure> {
        let len = OPTION_LEN.read_usize(&self.body);
        let fits = match self.option_key() {
            // Level `RDMA_OPTION_ID`: TOS and ACK_TIMEOUT
            (0, 0 | 3) => len == 1,
            // Level `RDMA_OPTION_ID`: REUSEADDR and AFONLY
            (0, 1 | 2) => len == 4,
            // Level `RDMA_OPTION_IB`: PATH
            (1, 1) => len.is_multiple_of(PATH_LEN) && (1..=MAX_PATHS).contains(&(len / PATH_LEN)),
            (level, name) => {
                let reason = format!("option {name} of level {level} is not known");
                return Err(Failure::refused(Errno::ENOSYS, reason));
            }
        };
        if !fits {
            return Err(Failure::invalid(format!(
                "the option cannot have {len} bytes"
            )));
        }
        let mut value = vec![0; len];
        access.read(&mut [(self.get(OPTION_VALUE), &mut value)])?;
        if len >= PATH_LEN {
            // The kernel uses only the first path with these flags. Pass on that one alone, so that
            // no other needs checking.
            let used = value
                .chunks(PATH_LEN)
                .find(|path| FIRST_U32.read(path) == PATH_IN_USE);
            value = used.ok_or(Errno::EINVAL)?.to_vec();
            OPTION_LEN.write(&mut self.body, PATH_LEN as u64);
        }
        self.option = value;
        Ok(())
    }

    /// The command's name, less `RDMA_USER_CM_CMD_`.
    pub fn name(&self) -> &'static str {
        self.operation.name
    }

    /// How the proxy handles the command.
    pub fn kind(&self) -> CmKind {
        self.operation.kind
    }

    /// The id that the command acts on, or for `LEAVE_MCAST` the membership. It is 0 if there is
    /// none.
    pub fn id(&self) -> u32 {
        self.operation.id.map_or(0, |id| id.read_u32(&self.body))
    }

    /// For `MIGRATE_ID`, the caller's descriptor for the file that has the id now.
    pub fn old_descriptor(&self) -> i32 {
        MIGRATE_FD.read_i32(&self.body)
    }

    /// For `CREATE_ID`, the new id's uid, its port space and its QP type.
    pub fn new_id(&self) -> (u64, u16, u8) {
        (
            self.uid(),
            low_u16(self.get(PORT_SPACE)),
            self.get(QP_TYPE).to_le_bytes()[0],
        )
    }

    /// Makes the `MIGRATE_ID` that takes `id` from the file whose descriptor in this process is `from`.
    pub fn migration(id: u32, from: i32) -> CmCommand {
        CmCommand::blank(&MIGRATE_ID)
            .with_id(id)
            .with(MIGRATE_FD, from.cast_unsigned().into())
    }

    /// Encodes the bytes to write to the host's real `rdma_cm`. Their pointers lead into this
    /// command's own buffers, so it must outlive the write.
    pub fn request(&mut self) -> Vec<u8> {
        let mut request = [&[0; HEADER_LEN][..], &self.body].concat();
        let (header, body) = request.split_at_mut(HEADER_LEN);
        NUMBER.write(header, self.operation.number.into());
        IN.write(header, body.len() as u64);
        OUT.write(header, self.response.len() as u64);
        if let Some(pointer) = self.response_pointer() {
            pointer.write(body, self.response.as_mut_ptr().expose_provenance() as u64);
        }
        if self.kind() == CmKind::SetOption {
            OPTION_VALUE.write(body, self.option.as_ptr().expose_provenance() as u64);
        }
        request
    }

    /// The response buffer, for a simulated host to fill in.
    pub fn response_mut(&mut self) -> &mut [u8] {
        &mut self.response
    }

    pub(super) fn get(&self, field: Field) -> u64 {
        field.read(&self.body)
    }

    pub(super) fn with(mut self, field: Field, value: u64) -> CmCommand {
        field.write(&mut self.body, value);
        self
    }

    pub(super) fn with_id(self, id: u32) -> CmCommand {
        match self.operation.id {
            Some(field) => self.with(field, id.into()),
            None => self,
        }
    }

    /// The tenant's own value for what the command makes, which comes back in events.
    pub(super) fn uid(&self) -> u64 {
        self.operation.uid.map_or(0, |uid| self.get(uid))
    }

    pub(super) fn with_uid(self, uid: u64) -> CmCommand {
        match self.operation.uid {
            Some(field) => self.with(field, uid),
            None => self,
        }
    }

    /// Each address in the command, with its name. One of an unknown family is `None`.
    fn addresses(&self) -> impl Iterator<Item = (&'static str, Option<CmAddress>)> {
        let addresses = self.operation.addresses.iter();
        addresses.map(|(name, offset)| (*name, CmAddress::parse(&self.body[*offset..])))
    }

    /// Whether the command has a source address that picks a device.
    pub(super) fn names_source(&self) -> bool {
        self.addresses()
            .any(|(name, address)| name == SOURCE && address.is_some_and(CmAddress::is_specific))
    }

    /// The level and the name of a `SET_OPTION`.
    pub(super) fn option_key(&self) -> (u64, u64) {
        (self.get(OPTION_LEVEL), self.get(OPTION_NAME))
    }

    /// The source GID of the path, if the command is a `SET_OPTION` that sets one.
    pub(super) fn path_source(&self) -> Option<&[u8]> {
        self.option.get(PATH_SOURCE)
    }

    pub(super) fn response_u32(&self) -> u32 {
        FIRST_U32.read_u32(&self.response)
    }

    /// Sets the first 32 bits of the response, such as the number of a new id.
    pub fn set_response_u32(&mut self, value: u32) {
        FIRST_U32.write(&mut self.response, value.into());
    }

    fn response_pointer(&self) -> Option<Field> {
        Some(Field::new("response", self.operation.response?.pointer, 8))
    }

    /// Writes to the tenant as much of the response as the kernel would.
    pub(super) fn copy_back(&mut self, access: &dyn CallerAccess) -> Result<(), Failure> {
        if let Some(pointer) = self.response_pointer() {
            let mut len = self.response.len();
            if self.asks_for_paths() {
                let room = (len - PATHS_HEADER_LEN) / PATH_LEN;
                len = PATHS_HEADER_LEN + room.min(self.response_u32() as usize) * PATH_LEN;
            }
            access.write(&[(self.get(pointer), &self.response[..len])])?;
        }
        self.is_answered = true;
        Ok(())
    }
}

/// Shows the arguments for a trace and, once answered, the new id or the event.
impl fmt::Display for CmCommand {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let id = self.operation.id.map(|_| format!("id={}", self.id()));
        let addresses = self
            .addresses()
            .filter_map(|(name, address)| Some(format!("{name}={}", address?)));
        let fields = self.operation.fields.iter();
        let fields = fields.map(|field| format!("{}={}", field.name, self.get(*field)));
        let outcome = match self.kind() {
            _ if !self.is_answered => None,
            CmKind::Create | CmKind::Join => Some(format!("new_id={}", self.response_u32())),
            CmKind::GetEvent => Some(CmEvent(self.response.clone()).to_string()),
            _ => None,
        };
        f.write_str(&chain!(id, addresses, fields, outcome).join(" "))
    }
}
