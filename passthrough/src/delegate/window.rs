//! The memory in the application's address space from which the kernel reads a delegated call.
//!
//! It is two memfds side by side. The first is sealed against every writer but the worker's own mapping;
//! the second takes the kernel's outputs, and is believed in nothing. `mseal` keeps both where they are;
//! in gVisor's stub they lie where the application cannot map.

use std::io::{self, BufRead, BufReader};
use std::os::fd::{AsFd, OwnedFd};

use proxycore::{Failure, Frame};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, ftruncate, memfd_create};

use super::{Stub, Table, Watched, unknown_layout};
use crate::maps::{FileId, Vma, WINDOW_NAMES, file_id};
use crate::sys::memory::Mapping;
use crate::thread::Thread;
use crate::trouble;

const HALF: u64 = Frame::HALF as u64;

pub struct Window {
    /// In the application.
    address: u64,
    sealed: Half,
    open: Half,
}

struct Half {
    mapping: Mapping,
    identity: FileId,
}

impl Half {
    fn new(name: &str, seals: SealFlags) -> io::Result<(Half, OwnedFd)> {
        let file = memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        ftruncate(&file, HALF)?;
        let mapping = Mapping::shared(file.as_fd(), Frame::HALF)?;
        fcntl_add_seals(
            &file,
            seals | SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL,
        )?;
        let identity = file_id(&file)?;
        Ok((Half { mapping, identity }, file))
    }
}

impl Window {
    pub const SIZE: u64 = 2 * HALF;

    /// Finds room for a window. Until that is mapped, the room serves as scratch memory.
    pub fn reserve(task: Watched<'_>, stub: Option<&Stub>) -> Result<u64, Failure> {
        let arguments = |address, placement: i32| {
            let protection = libc::PROT_READ | libc::PROT_WRITE;
            let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | placement;
            [
                address,
                Window::SIZE,
                protection as u64,
                flags as u64,
                u64::MAX,
                0,
            ]
        };
        let Some(stub) = stub else {
            return task.must(libc::SYS_mmap, &arguments(0, 0), "make room for its window");
        };
        // An attachment that failed may have left a window behind.
        for address in std::iter::from_fn(|| stub.next_window()).take(64) {
            if task
                .syscall(
                    libc::SYS_mmap,
                    &arguments(address, libc::MAP_FIXED_NOREPLACE),
                )?
                .is_ok()
            {
                return Ok(address);
            }
        }
        Err(unknown_layout("there is no room for another window"))
    }

    pub fn new(
        task: Watched<'_>,
        own: &Thread,
        table: &mut Table,
        address: u64,
        seals: bool,
    ) -> Result<Window, Failure> {
        let failed = trouble("create a window");
        let (sealed, sealed_file) =
            Half::new(WINDOW_NAMES[0], SealFlags::FUTURE_WRITE).map_err(&failed)?;
        let (open, open_file) = Half::new(WINDOW_NAMES[1], SealFlags::empty()).map_err(&failed)?;
        let numbers = table.lend(task, &[sealed_file.as_fd(), open_file.as_fd()])?;
        let halves = [
            (address, libc::PROT_READ),
            (address + HALF, libc::PROT_READ | libc::PROT_WRITE),
        ];
        for ((start, protection), number) in halves.into_iter().zip(numbers) {
            let flags = (libc::MAP_SHARED | libc::MAP_FIXED) as u64;
            task.must(
                libc::SYS_mmap,
                &[start, HALF, protection as u64, flags, number as u64, 0],
                "map its window",
            )?;
        }
        table.tidy(task)?;
        task.must(
            libc::SYS_madvise,
            &[address, 2 * HALF, libc::MADV_DONTFORK as u64],
            "keep its window from forks",
        )?;
        let window = Window {
            address,
            sealed,
            open,
        };
        if seals {
            task.must(
                abi::arch::number::MSEAL as i64,
                &[address, 2 * HALF, 0],
                "seal its window",
            )?;
        }
        // Whatever the range held when it was sealed, it holds for good. Only now is it worth a look.
        if window.is_mapped(own) {
            Ok(window)
        } else {
            Err(task.distrust("the window"))
        }
    }

    /// For the window of an earlier delegate: the process may have executed another program since.
    pub fn is_in_place(&self, task: Watched<'_>, own: &Thread, seals: bool) -> bool {
        let seal = || {
            matches!(
                task.syscall(
                    abi::arch::number::MSEAL as i64,
                    &[self.address, 2 * HALF, 0]
                ),
                Ok(Ok(_))
            )
        };
        self.is_mapped(own) && (!seals || (seal() && self.is_mapped(own)))
    }

    /// This reads `maps`: `smaps` says no more than `mseal`'s own result, and walks every page table of a
    /// process that may be huge.
    fn is_mapped(&self, own: &Thread) -> bool {
        own.file("maps").is_ok_and(|maps| {
            let files = [self.sealed.identity, self.open.identity];
            shows_window(BufReader::new(maps), self.address, files)
        })
    }

    pub fn address(&self) -> u64 {
        self.address
    }

    pub fn boundary(&self) -> u64 {
        Window::boundary_of(self.address)
    }

    pub fn boundary_of(address: u64) -> u64 {
        address + HALF
    }

    /// Puts bytes at the end of the sealed half, and returns their address in the application.
    pub fn put_sealed(&mut self, bytes: &[u8]) -> u64 {
        self.sealed.mapping.write(Frame::HALF - bytes.len(), bytes);
        self.boundary() - bytes.len() as u64
    }

    /// Puts bytes at [`Window::address`].
    pub fn put_first(&mut self, bytes: &[u8]) {
        self.sealed.mapping.write(0, bytes);
    }

    pub fn load(&mut self, frame: &Frame) {
        self.put_sealed(&frame.sealed);
        self.open.mapping.write(0, &frame.open);
    }

    pub fn unload(&self, frame: &mut Frame) {
        self.open.mapping.read(0, &mut frame.open);
    }
}

/// Whether `maps` has both halves at `address`, whole, shared and from offset 0. The name matters too: a
/// System V segment lies on the same device as a memfd, and its inode number is an id that the tenant can choose.
fn shows_window(maps: impl BufRead, address: u64, [sealed, open]: [FileId; 2]) -> bool {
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
        half(address + HALF, b"rw-s", open),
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
