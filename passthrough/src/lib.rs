//! Makes checked RDMA calls on the host's kernel. This crate implements the I/O traits of `proxycore`.
//!
//! The worker, the host process that serves one sandbox, makes most calls itself (`direct`). If the kernel
//! would consult the calling task, for its memory, cgroup or capabilities, a *delegate* makes the call: a
//! traced task that shares the application's address space (`delegate`, `pool`).
//!
//! Start at [`Processes`], the worker's access to the sandbox's processes, and [`HostDevice`], one of the
//! host's uverbs nodes. All `unsafe` code is under `sys`.

mod bpf;
pub mod cm;
mod confine;
mod delegate;
mod delegates;
mod device;
mod direct;
mod error;
pub mod gvisor;
mod lingering;
mod maps;
mod node;
mod pool;
mod processes;
mod remote_memory;
mod retry;
mod shared_file;
mod stderr;
mod sys;
#[cfg(test)]
mod test_support;
mod thread;
mod thread_cache;
mod watcher;

pub use confine::confine;
pub use delegate::WindowGuard;
pub use device::{HostDevice, driver_id};
pub use processes::Processes;
pub use shared_file::SharedFile;
pub use sys::calls::has_mseal;
pub use sys::udmabuf::udmabuf_respects_seals;
pub use watcher::EventWatcher;
