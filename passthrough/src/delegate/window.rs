//! A window: the memory in the application's address space through which a delegate's calls pass.
//!
//! A delegate is a task that makes system calls for us. It shares the memory of the tenant, who
//! controls the sandbox, yet the kernel must read exactly the request that this process checked. So a window is two
//! memfds side by side, which this process maps too:
//!
//! ```text
//! address            boundary
//! │ sealed half      │ output half      │
//! ```
//!
//! The sealed half holds the inputs, and only our own mapping can write it. The output half takes the kernel's
//! outputs. The tenant can write it too, so nothing in it is trusted. A [`WindowGuard`] keeps both mappings in place.
//! In a stub, the host process of a gVisor program, they lie where the application cannot map, and need none.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Seek};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use broker::message::Request;
use libc::{PROT_READ, PROT_WRITE};
use proxycore::{Failure, IoctlFrame};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, ftruncate, memfd_create};

use super::fd_table::FdTable;
use super::guard::WindowGuard;
use super::stub::{Stub, unknown_layout};
use super::task::RemoteTask;
use super::{WINDOW_SIZE, sealed_loop};
use crate::error::cannot;
use crate::maps::{FileId, Vma, WINDOW_NAMES, file_id};
use crate::sys::memory::{MappedMemory, SharedWords};

/// The size of each half.
const HALF: u64 = WINDOW_SIZE / 2;

/// The parser's side of one window. Dropping it leaves the window mapped in the application.
pub struct Window {
    address: u64,
    sealed: WindowHalf,
    outputs: WindowHalf,
    /// The start of the sealed half, where a sealed loop finds its commands.
    pub(super) commands: Arc<SharedWords>,
    /// The output half again, for the threads that put a gVisor program's answers at its end.
    pub(super) shared_outputs: Arc<SharedWords<AtomicU32>>,
    /// Where the application has the code of the sealed loop, or 0. That cannot be unmapped either.
    pub(super) code: u64,
}

/// One of a window's memfds, as the parser has mapped it.
struct WindowHalf {
    memory: MappedMemory,
    file: FileId,
}

impl WindowHalf {
    /// Creates and maps a memfd of fixed size. Also returns its descriptor.
    fn new(name: &str) -> io::Result<(WindowHalf, OwnedFd)> {
        let memfd = memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        ftruncate(&memfd, HALF)?;
        let memory = MappedMemory::shared(memfd.as_fd(), IoctlFrame::HALF)?;
        let file = file_id(&memfd)?;
        Ok((WindowHalf { memory, file }, memfd))
    }
}

impl Window {
    /// Has the task map anonymous memory where a window can go, and returns the address. The memory serves as
    /// scratch space until [`Window::new`] replaces it.
    pub(super) fn reserve(
        task: RemoteTask<'_>,
        stub: Option<&Stub>,
        guard: WindowGuard,
    ) -> Result<u64, Failure> {
        let request = |address, placement: i32| {
            let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | placement;
            map_request(
                address,
                WINDOW_SIZE,
                PROT_READ | PROT_WRITE,
                flags,
                u32::MAX,
            )
        };
        // Only free addresses are taken. The kernel remembers some mappings, such as the ring of `io_setup`, and would
        // later unmap whatever had replaced them.
        let first_free = |addresses: &mut dyn Iterator<Item = u64>, no_room| {
            for address in addresses {
                if task
                    .syscall(request(address, libc::MAP_FIXED_NOREPLACE))?
                    .is_ok()
                {
                    return Ok(address);
                }
            }
            Err(no_room)
        };
        match (stub, guard) {
            // Several addresses are tried, since a failed attempt to attach the program may have left windows behind.
            (Some(stub), _) => first_free(
                &mut std::iter::from_fn(|| stub.next_window()).take(64),
                unknown_layout("there is no room for another window"),
            ),
            (None, WindowGuard::LowAddresses) => {
                first_free(&mut WindowGuard::low_windows(), WindowGuard::no_room())
            }
            // With no address and no placement flag, the kernel chooses.
            (None, _) => task.require(request(0, 0), "make room for its window"),
        }
    }

    /// Creates a window, has the task map it at a reserved `address`, and verifies the result. `maps` is the
    /// task's file of that name.
    pub(super) fn new(
        task: RemoteTask<'_>,
        maps: &mut File,
        table: &mut FdTable,
        address: u64,
        guard: WindowGuard,
    ) -> Result<Window, Failure> {
        let failed = cannot("create a window");
        let (sealed, sealed_fd) = WindowHalf::new(WINDOW_NAMES[0]).map_err(&failed)?;
        let (outputs, outputs_fd) = WindowHalf::new(WINDOW_NAMES[1]).map_err(&failed)?;
        let commands = SharedWords::map(sealed_fd.as_fd(), sealed_loop::WORDS).map_err(&failed)?;
        let shared_outputs =
            SharedWords::map(outputs_fd.as_fd(), IoctlFrame::HALF / 4).map_err(&failed)?;
        // The seal against writing spares the mappings that this process has made by now.
        let fixed_size = SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL;
        fcntl_add_seals(&sealed_fd, fixed_size | SealFlags::FUTURE_WRITE)
            .and_then(|()| fcntl_add_seals(&outputs_fd, fixed_size))
            .map_err(cannot("seal a window"))?;
        let halves = [
            (address, PROT_READ, sealed_fd),
            (address + HALF, PROT_READ | PROT_WRITE, outputs_fd),
        ];
        for (start, protection, memfd) in halves {
            let (flags, number) = (
                libc::MAP_SHARED | libc::MAP_FIXED,
                table.lend(task, memfd.as_fd())?,
            );
            task.require(
                map_request(start, HALF, protection, flags, number),
                "map its window",
            )?;
        }
        table.close_stale(task)?;
        let len = WINDOW_SIZE;
        task.require(
            Request::KeepFromForks { address, len },
            "keep its window from forks",
        )?;
        if guard == WindowGuard::Mseal {
            task.require(Request::Seal { address, len }, "seal its window")?;
        }
        let window = Window {
            address,
            sealed,
            outputs,
            commands: Arc::new(commands),
            shared_outputs: Arc::new(shared_outputs),
            code: 0,
        };
        // The check comes after the seal: until then, another thread of the tenant could replace the mappings.
        match window.is_mapped(maps) {
            true => Ok(window),
            false => Err(task.end_as_tampered("the window")),
        }
    }

    /// Whether the window of an earlier delegate is mapped in this task too, and sealed if `guard` asks for that.
    /// The process may have executed another program since.
    pub(super) fn is_in_place(
        &self,
        task: RemoteTask<'_>,
        maps: &mut File,
        guard: WindowGuard,
    ) -> bool {
        let seal = || {
            task.syscall(Request::Seal {
                address: self.address,
                len: WINDOW_SIZE,
            })
        };
        self.is_mapped(maps)
            && (guard != WindowGuard::Mseal
                || (matches!(seal(), Ok(Ok(_))) && self.is_mapped(maps)))
    }

    /// Whether the task's `maps` shows the window. `smaps` would show the seal too, but `mseal`'s result has
    /// told that already, and reading `smaps` walks every page table of a process that may be huge.
    fn is_mapped(&self, maps: &mut File) -> bool {
        let files = [self.sealed.file, self.outputs.file];
        maps.rewind().is_ok() && shows_window(BufReader::new(maps), self.address, files)
    }

    /// The application's address of the sealed half.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The application's address at which the sealed half ends and the output half starts.
    pub fn boundary(&self) -> u64 {
        Window::boundary_of(self.address)
    }

    /// The boundary of a window that is, or will be, at `address`.
    pub fn boundary_of(address: u64) -> u64 {
        address + HALF
    }

    /// Writes bytes at the start of the sealed half.
    pub fn write_sealed_start(&mut self, bytes: &[u8]) {
        self.sealed.memory.write(0, bytes);
    }

    /// Writes bytes at the end of the sealed half, and returns their address in the application.
    pub fn write_sealed_end(&mut self, bytes: &[u8]) -> u64 {
        self.sealed
            .memory
            .write(IoctlFrame::HALF - bytes.len(), bytes);
        self.boundary() - bytes.len() as u64
    }

    /// Writes bytes at the start of the output half.
    pub fn write_outputs(&mut self, bytes: &[u8]) {
        self.outputs.memory.write(0, bytes);
    }

    /// Fills `bytes` from the start of the output half.
    pub fn read_outputs(&self, bytes: &mut [u8]) {
        self.outputs.memory.read(0, bytes);
    }
}

/// The request that maps `len` bytes of the delegate's descriptor `number`, from its start.
fn map_request(address: u64, len: u64, protection: i32, flags: i32, number: u32) -> Request {
    let (protection, flags) = (protection.cast_unsigned(), flags.cast_unsigned());
    Request::Map {
        task: 0,
        address,
        len,
        protection,
        flags,
        number,
        offset: 0,
    }
}

/// Whether `maps` has both halves at `address`, whole, shared and from offset 0. The name matters too: a
/// System V segment lies on the same device as a memfd, and its inode number is an id that the tenant can choose.
fn shows_window(maps: impl BufRead, address: u64, [sealed, outputs]: [FileId; 2]) -> bool {
    let half = |start, permissions: &[u8; 4], file| Vma {
        pages: start..start + HALF,
        permissions: *permissions,
        offset: 0,
        file,
        is_window: true,
    };
    let lines = maps.split(b'\n').map_while(Result::ok);
    let mut vmas = lines.filter_map(|line| Vma::parse(&String::from_utf8_lossy(&line)));
    [
        half(address, b"r--s", sealed),
        half(address + HALF, b"rw-s", outputs),
    ]
    .iter()
    .all(|wanted| vmas.any(|vma| vma == *wanted))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn passes(sealed: &str) -> bool {
        let (start, boundary, end) = (HALF, 2 * HALF, 3 * HALF);
        let maps = format!(
            "{start:08x}-{boundary:08x} {sealed}\n\
             {boundary:08x}-{end:08x} rw-s 00000000 00:01 8    /memfd:rdmaproxy-outputs (deleted)\n"
        );
        shows_window(maps.as_bytes(), start, [(1, 7), (1, 8)])
    }

    #[test]
    fn only_our_own_memfd_passes_for_a_window() {
        assert!(passes(
            "r--s 00000000 00:01 7    /memfd:rdmaproxy-window (deleted)"
        ));
        for forged in [
            "r--s 00000000 00:01 7    /SYSV00000000 (deleted)",
            "r--s 00000000 00:01 9    /memfd:rdmaproxy-window (deleted)",
            "r--s 00000000 00:2a 7    /memfd:rdmaproxy-window (deleted)",
            "r--p 00000000 00:01 7    /memfd:rdmaproxy-window (deleted)",
            "r--s 00001000 00:01 7    /memfd:rdmaproxy-window (deleted)",
        ] {
            assert!(!passes(forged), "{forged}");
        }
    }
}
