//! The messages between the parser and the broker. This file is all of the broker's decoding.
//!
//! They go over *channels*: sockets of sequenced packets, on each of which one request is followed by one reply. A
//! request is [`RequestWords`]. Some come with one descriptor, and one with bytes that the broker copies unread.
//!
//! A `task` is a thread's id on the host. A *delegate* is a traced task that shares a program's address space, and a
//! *stub* is a host process in which gVisor runs a program.

use std::os::fd::OwnedFd;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::Error;

/// The most bytes that follow a request or a reply.
pub const MAX_PAYLOAD: usize = 16 << 10;

/// A request as it is sent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct RequestWords {
    /// Which [`Request`] it is.
    pub kind: u32,
    /// The CPU on which the sender runs. The broker's thread moves there, where it need not wake another CPU.
    pub cpu: u32,
    /// The request's fields, in order, and then zeros.
    pub fields: [u64; 7],
}

/// Converts a word to a field's type, if it is in range.
trait Field: Sized {
    fn from_word(word: u64) -> Option<Self>;
}

impl Field for bool {
    fn from_word(word: u64) -> Option<bool> {
        (word < 2).then_some(word == 1)
    }
}

macro_rules! integer_fields {
    ($($integer:ty)*) => {$(
        impl Field for $integer {
            fn from_word(word: u64) -> Option<Self> {
                word.try_into().ok()
            }
        }
    )*};
}
integer_fields!(u8 u16 u32 u64);

/// Defines [`Request`] and its encoding. Each line has the number of its kind, and then that of its descriptors.
macro_rules! requests {
    ($($(#[$doc:meta])* $kind:literal, $descriptors:literal => $name:ident { $($field:ident: $type:ty),* })*) => {
        /// What the parser can ask.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[allow(missing_docs, reason = "each variant's comment describes its fields")]
        pub enum Request {
            $($(#[$doc])* $name { $($field: $type),* },)*
        }

        impl Request {
            /// Encodes the request of a thread that runs on `cpu`.
            pub fn encode(self, cpu: u32) -> RequestWords {
                let (kind, given): (u32, &[u64]) = match self {
                    $(Request::$name { $($field),* } => ($kind, &[$($field.into()),*]),)*
                };
                let mut words = RequestWords { kind, cpu, ..RequestWords::default() };
                words.fields[..given.len()].copy_from_slice(given);
                words
            }

            /// Decodes a request that came with this many descriptors and further bytes. Returns `None` if its kind is
            /// unknown, a field is out of range, a spare word is not zero, or it takes other descriptors or bytes.
            pub fn decode(words: &RequestWords, descriptors: usize, payload: usize) -> Option<Request> {
                let mut fields = words.fields.into_iter();
                let request = match (words.kind, descriptors) {
                    $(($kind, $descriptors) => Request::$name { $($field: Field::from_word(fields.next()?)?),* },)*
                    _ => return None,
                };
                let is_length_right = match request {
                    Request::ReadMemory { len, .. } => payload == 0 && usize::from(len) <= MAX_PAYLOAD,
                    Request::WriteMemory { .. } => payload <= MAX_PAYLOAD,
                    _ => payload == 0,
                };
                (is_length_right && fields.all(|word| word == 0)).then_some(request)
            }
        }
    };
}

requests! {
    /// Returns a new channel. This is the only request that the first channel takes.
    1, 0 => Connect {}

    /// Opens the host's node of a granted device, twice if `twice`, in the network namespace of `task` unless that is 0.
    2, 0 => OpenDevice { task: u32, device: u16, twice: bool }
    /// Removes a device's node from the sandbox.
    3, 0 => RemoveNode { device: u16 }
    /// Returns the network namespace of `task`.
    4, 0 => OpenNetwork { task: u32 }
    /// Opens an RDMA or a routing netlink socket in the network namespace that is sent.
    5, 1 => OpenNetlink { is_rdma: bool }
    /// Returns a read-only sysfs of the network namespace that is sent.
    6, 1 => MountSysfs {}
    /// Creates `count` rdma_cm ids whose uids count up from `uid`, in the network namespace of `task` unless that is 0.
    /// Returns their numbers, of four bytes each, and a new file that holds them.
    7, 0 => CreateCmIds { task: u32, uid: u64, port_space: u16, qp_type: u8, count: u8 }
    /// Returns what [`Config::check_container`](crate::Config::check_container) says of `task`.
    8, 0 => CheckContainer { task: u32 }
    /// Tells `task`, which has opened a device, that it lacks the preload.
    9, 0 => TellNoPreload { task: u32 }

    /// Returns `len` bytes of the memory of `task`.
    10, 0 => ReadMemory { task: u32, address: u64, len: u16 }
    /// Writes the bytes that follow the request to the memory of `task`.
    11, 0 => WriteMemory { task: u32, address: u64 }
    /// Returns the auxiliary vector of `task`.
    12, 0 => ReadAuxv { task: u32 }
    /// Returns a copy of a descriptor of `task`.
    13, 0 => CopyDescriptor { task: u32, number: u32 }
    /// Returns the number of the character device that a descriptor of `task` has open, or 0 for any other file.
    14, 0 => DeviceOfDescriptor { task: u32, number: u32 }

    /// Returns the open `maps` file of the stub `task`.
    20, 0 => OpenMaps { task: u32 }
    /// Returns the device, inode and mount id of the file that the stub `task` maps from exactly `start` to `end`.
    21, 0 => FileOfMapping { task: u32, start: u64, end: u64 }
    /// Records the stub's thread `task`, whose code starts at `code`, and gVisor's kernel process, `sentry`. Returns the
    /// stub's userfaultfd, and whether that is new.
    22, 0 => AttachStub { task: u32, code: u64, sentry: u32 }
    /// Kills the sentry of an attached stub.
    23, 0 => KillSentry { task: u32 }

    /// Clones a delegate from a child of `task`, whose id in the sandbox is `seed`. Returns the delegate's id there, and
    /// its open `maps` file. From then on the channel takes only the requests below, and closing it ends the delegate.
    30, 0 => Start { task: u32, seed: u32 }
    /// Does the same in an attached stub.
    31, 0 => StartInStub { task: u32 }

    /// Has the delegate make the socket on which it is given descriptors. `scratch` is memory that it can write.
    40, 0 => MakeSocket { scratch: u64 }
    /// Gives the delegate the descriptor that is sent, and ends the delegate unless that gets `number`.
    41, 1 => Give { scratch: u64, number: u32 }
    /// Returns a copy of one of the delegate's descriptors.
    42, 0 => Take { number: u32 }
    /// Has the delegate close a descriptor. This request and the next seven return the raw result of their system call.
    43, 0 => Close { number: u32 }
    /// Has the delegate make the verbs ioctl for the thread `task`. Also returns its `RLIMIT_MEMLOCK`.
    44, 0 => Verbs { task: u32, number: u32, request: u64 }
    /// Has the delegate map memory that is not executable, for the thread `task` unless that is 0.
    45, 0 => Map { task: u32, address: u64, len: u64, protection: u32, flags: u32, number: u32, offset: u64 }
    /// Has the delegate unmap memory.
    46, 0 => Unmap { address: u64, len: u64 }
    /// Has the delegate keep memory from forks.
    47, 0 => KeepFromForks { address: u64, len: u64 }
    /// Has the delegate call `mseal`.
    48, 0 => Seal { address: u64, len: u64 }
    /// Has the delegate change to the directory whose name is at `path` in its memory.
    49, 0 => ChangeDirectory { path: u64 }
    /// Has the delegate call `capset` with the header at `header`, and the sets after that. It can gain nothing by it.
    50, 0 => SetCapabilities { header: u64 }
    /// Has the delegate add the seccomp filter at `filter` to the sandbox's, and run the function at `entry` under them
    /// from now on. The function gets `state`, where the kernel clears 32 bits when the task ends.
    51, 0 => Release { filter: u64, entry: u64, stack: u64, state: u64 }

    /// Makes the delegate fit for a call of the thread `task`, as `Verbs` does, and returns its `RLIMIT_MEMLOCK`. For 0,
    /// it only ends a delegate whose program has gone.
    52, 0 => StandIn { task: u32 }
    /// Has the delegate run its [sealed loop](crate::command) on the command at `command`. `code` is 0, or where an
    /// earlier delegate had the loop. Returns that address, and the other ends of the loop's four descriptors; or 0 if
    /// the code cannot be sealed. A delegate in its loop takes only `Take`, `StandIn` and `Withdraw`.
    53, 0 => StartLoop { code: u64, command: u64, scratch: u64 }
    /// Takes back the command `sequence` if the loop is frozen or stopped, and then fails with [`Error::Frozen`]. If its
    /// system call has returned, this instead returns 1 and the result. It returns 0 if the loop is at work.
    54, 0 => Withdraw { sequence: u64 }
}

/// What a request returns.
#[derive(Debug, Default)]
pub struct Reply {
    /// The numbers that the request's comment lists, in order, and then zeros.
    pub values: [u64; 3],
    /// The bytes that it lists.
    pub bytes: Vec<u8>,
    /// The descriptors that it lists.
    pub descriptors: Vec<OwnedFd>,
}

impl Reply {
    pub(crate) fn of_value(value: u64) -> Reply {
        Reply {
            values: [value, 0, 0],
            ..Reply::default()
        }
    }

    pub(crate) fn of_bytes(bytes: Vec<u8>) -> Reply {
        Reply {
            bytes,
            ..Reply::default()
        }
    }

    pub(crate) fn with(mut self, descriptor: impl Into<OwnedFd>) -> Reply {
        self.descriptors.push(descriptor.into());
        self
    }
}

/// The start of a reply as it is sent. The reply's bytes, or the reason for a refusal, follow.
#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct ReplyWords {
    /// 0 for success, and otherwise which [`Error`] it is.
    kind: u32,
    errno: i32,
    values: [u64; 3],
}

impl ReplyWords {
    /// Returns the words and the bytes that stand for a result.
    pub(crate) fn encode(result: &Result<Reply, Error>) -> (ReplyWords, &[u8]) {
        let (kind, errno, bytes) = match result {
            Ok(reply) => (0, 0, &reply.bytes[..]),
            Err(Error::Kernel(errno)) => (1, *errno, &[][..]),
            Err(Error::Refused(errno, reason)) => (2, *errno, reason.as_bytes()),
            Err(Error::Frozen) => (3, 0, &[][..]),
            Err(Error::Unfit) => (4, 0, &[][..]),
            Err(Error::Ended) => (5, 0, &[][..]),
            Err(Error::Lost) => (6, 0, &[][..]),
        };
        let values = result.as_ref().map_or([0; 3], |reply| reply.values);
        (
            ReplyWords {
                kind,
                errno,
                values,
            },
            &bytes[..bytes.len().min(MAX_PAYLOAD)],
        )
    }

    /// In the parser, returns the result that these words stand for, with the bytes and descriptors after them.
    pub fn decode(&self, bytes: &[u8], descriptors: Vec<OwnedFd>) -> Result<Reply, Error> {
        match self.kind {
            0 => Ok(Reply {
                values: self.values,
                bytes: bytes.to_vec(),
                descriptors,
            }),
            1 => Err(Error::Kernel(self.errno)),
            2 => Err(Error::refused(self.errno, String::from_utf8_lossy(bytes))),
            3 => Err(Error::Frozen),
            4 => Err(Error::Unfit),
            5 => Err(Error::Ended),
            _ => Err(Error::Lost),
        }
    }
}
