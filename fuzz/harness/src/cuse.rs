//! Fuzzes the CUSE server by playing the kernel's end of `/dev/cuse` to a uverbs node. Every
//! request must get exactly one well-formed reply.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use abi::cast::low_u32;
use abi::verbs::RDMA_VERBS_IOCTL;
use abi::{Adopt, Identify, Map, Message, OpenMailbox, Packed, Ring};
use cusedev::{CuseChannel, UverbsNode};
use proxycore::policy::Resource;
use proxycore::schema::Driver;
use rustix::io::retry_on_intr;
use rustix::net::{AddressFamily, RecvFlags, SocketFlags, SocketType, recv, socketpair};
use zerocopy::IntoBytes;

use crate::choices::Choices;
use crate::memory::FlatMemory;
use crate::model::ModelGrant;
use crate::requests;

// FUSE opcodes.
const OPEN: u32 = 14;
const READ: u32 = 15;
const WRITE: u32 = 16;
const RELEASE: u32 = 18;
const INTERRUPT: u32 = 36;
const IOCTL: u32 = 39;
const POLL: u32 = 40;

/// The length to which the body of a request is cut.
const MAX_BODY: usize = 64 << 10;
const REPLY_TIMEOUT: Duration = Duration::from_secs(60);

/// The kernel's end of the connection.
struct Connection {
    socket: UnixStream,
    /// The id of the last request.
    unique: u64,
    /// The file handle of each open that succeeded.
    opened: Vec<u64>,
}

impl Connection {
    /// Sends a request from process `pid`, and checks the header of its reply. An interrupt has no
    /// reply.
    fn request(&mut self, opcode: u32, pid: u8, body: &[u8]) {
        self.unique += 2;
        let body = &body[..body.len().min(MAX_BODY)];
        // `struct fuse_in_header` has 40 bytes: length and opcode, id, node, uid and gid, and pid.
        let len = 40 + body.len() as u64;
        let header = words(&[len | u64::from(opcode) << 32, self.unique, 0, 0, pid.into()]);
        self.socket.write_all(&[&header, body].concat()).unwrap();
        if opcode == INTERRUPT {
            return;
        }
        // The 16 bytes of `struct fuse_out_header`, and for an open the file handle.
        let mut answer = [0; 24];
        // libFuzzer's timer interrupts the wait.
        let (_, len) =
            retry_on_intr(|| recv(&self.socket, &mut answer, RecvFlags::TRUNC)).expect("an answer");
        let [first, unique, handle] =
            [0, 1, 2].map(|at| u64::from_le_bytes(answer.as_chunks().0[at]));
        let error = low_u32(first >> 32).cast_signed();
        assert_eq!((low_u32(first) as usize, unique), (len, self.unique));
        // FUSE accepts errors from -511 to -1, and only with a bare header.
        assert!(error == 0 || ((-511..0).contains(&error) && len == 16));
        if opcode == OPEN && error == 0 {
            self.opened.push(handle);
        }
    }
}

fn words(all: &[u64]) -> Vec<u8> {
    all.iter().flat_map(|word| word.to_le_bytes()).collect()
}

/// Opens the node, sends it a few requests, and closes every file. Returns how many calls reached
/// the host.
pub fn cuse(input: &[u8]) -> usize {
    let mut choices = Choices(input);
    let model = ModelGrant::new(&mut choices);
    let memory = Arc::new(FlatMemory::default());
    let (ours, theirs) = socketpair(
        AddressFamily::UNIX,
        SocketType::SEQPACKET,
        SocketFlags::CLOEXEC,
        None,
    )
    .unwrap();
    let node = UverbsNode {
        device: model.device.clone(),
        sandbox: memory.clone(),
        host_device: 0,
    };
    cusedev::serve(CuseChannel::over(theirs.into()), node).unwrap();
    let mut connection = Connection {
        socket: ours.into(),
        unique: 0,
        opened: Vec::new(),
    };
    connection
        .socket
        .set_read_timeout(Some(REPLY_TIMEOUT))
        .unwrap();

    connection.request(OPEN, 1, &[0; 8]);
    choices.repeat(|choices| {
        let file = choices.among(&connection.opened);
        let (opcode, mut body) = any_request(choices, model.device.driver, file, &memory);
        choices.damage(&mut body);
        // Most requests come from process 1, which opened the file, and some from another.
        connection.request(opcode, choices.among(&[1, 1, 1, 2]), &body);
    });
    for file in connection.opened.clone() {
        connection.request(RELEASE, 1, &words(&[file, 0, 0]));
    }
    // The thread that sent the last answer may hold its file for a moment longer.
    let (budget, deadline) = (&model.device.grant.budget, Instant::now() + REPLY_TIMEOUT);
    while budget.used(Resource::OpenFiles) > 0 && Instant::now() < deadline {
        std::thread::yield_now();
    }
    model.finish()
}

/// Picks a request on `file`, and returns its FUSE opcode and body. For a verbs ioctl it also fills
/// the caller's `memory`.
fn any_request(
    choices: &mut Choices<'_>,
    driver: &Driver,
    file: u64,
    memory: &FlatMemory,
) -> (u32, Vec<u8>) {
    // `struct fuse_ioctl_in`: the file, flags and request, the argument, and the sizes.
    let ioctl = |request: u32, input: &[u8]| {
        let head = words(&[file, u64::from(request) << 32, 0, input.len() as u64]);
        (IOCTL, [&head, input].concat())
    };
    // `struct fuse_read_in` or `fuse_write_in`: the file, the offset, the size, and the rest.
    let transfer = |opcode, size: u64, bytes: &[u8]| {
        (opcode, [&words(&[file, 0, size, 0, 0]), bytes].concat())
    };
    match choices.byte() % 8 {
        0 => {
            let mut memory = memory.0.lock();
            *memory = requests::ioctl(choices, driver);
            let packed = Packed {
                count: choices.among(&[0, 0, 0, 32, 960, u32::MAX]),
                is_own_node: choices.among(&[0, 1]),
                has_fd_socket: choices.among(&[0, 0, 0, 1]),
                ..Packed::default()
            };
            let mut copy = memory.clone();
            copy.resize(
                choices.among(&[0, 24, 100, 1000, Packed::CAPACITY, Packed::CAPACITY + 1]),
                0,
            );
            ioctl(
                Packed::request(copy.len()),
                &[packed.as_bytes(), &copy].concat(),
            )
        }
        1 => {
            let mut memory = memory.0.lock();
            *memory = requests::ioctl(choices, driver);
            ioctl(RDMA_VERBS_IOCTL, &memory[..memory.len().min(24)])
        }
        2 => transfer(WRITE, 0, &requests::write(choices, driver)),
        3 => {
            let frame = [words(&[abi::tunnel::MAGIC]), choices.sparse(24)].concat();
            transfer(WRITE, 0, &frame)
        }
        4 => transfer(READ, choices.number(), &[]),
        5 | 6 => {
            let known = [
                Identify::REQUEST,
                Adopt::REQUEST,
                Map::REQUEST,
                OpenMailbox::REQUEST,
                Ring::REQUEST,
                Packed::REQUEST,
            ];
            let request = choices.among(&known);
            // Bits 16 to 29 of an ioctl's number are the size of its argument.
            ioctl(request, &choices.sparse(request as usize >> 16 & 0x3fff))
        }
        _ => {
            let other = choices.byte().into();
            let opcode = choices.among(&[OPEN, RELEASE, INTERRUPT, POLL, other]);
            (opcode, [words(&[file]), choices.sparse(32)].concat())
        }
    }
}
