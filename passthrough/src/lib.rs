//! Makes checked RDMA calls on the host's kernel. This crate implements the I/O traits of `proxycore`.
//!
//! Most of it runs in the *parser*, the process that serves one sandbox's requests with no privilege. The parser makes
//! most calls itself (`direct`). If the kernel would consult the calling task, for its memory, cgroup or capabilities, a
//! *delegate* makes the call: a traced task that shares the application's address space (`delegate`, `pool`). Tracing
//! it, and all else that takes a privilege, is the job of the [`broker`], a process that the parser asks (`channel`).
//! `confine` and the checks of the host, such as `driver_id`, are also used outside the parser.
//!
//! Start at [`Processes`], the parser's access to the sandbox's processes, and [`HostDevice`], one of the
//! host's uverbs nodes. All `unsafe` code is under `sys`.

mod bpf;
mod channel;
pub mod cm;
mod confine;
mod delegate;
mod delegates;
mod device;
mod direct;
mod error;
pub mod gvisor;
mod ledger;
mod lingering;
mod maps;
mod networks;
mod pool;
mod processes;
mod shared_file;
mod sys;
mod threads;
mod watcher;

pub use broker::{HostNode, has_mseal};
pub use confine::confine;
pub use delegate::WindowGuard;
pub use device::{HostDevice, driver_id};
pub use ledger::create_ledger;
pub use maps::file_id;
pub use processes::{Processes, ProcessesConfig};
pub use sys::udmabuf::udmabuf_respects_seals;
pub use watcher::EventWatcher;
