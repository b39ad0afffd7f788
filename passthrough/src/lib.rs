//! The real host: direct calls, the delegate and the window.
//!
//! [`Processes`] is the worker's reach into a sandbox, and [`HostDevice`] one of the host's uverbs nodes.
//! All `unsafe` is under `sys`.

mod bpf;
mod chore;
pub mod cm;
mod confine;
mod delegate;
mod device;
mod direct;
pub mod gvisor;
mod lingering;
mod maps;
pub mod node;
mod processes;
mod stderr;
mod sys;
mod thread;
mod watcher;

use proxycore::{Errno, Failure};

pub use confine::confine;
pub use delegate::Shared;
pub use device::{HostDevice, driver_id};
pub use processes::Processes;
pub use sys::calls::has_mseal;
pub use watcher::Watcher;

/// A system call of the worker's own that should have worked.
fn trouble<E: Into<std::io::Error>>(doing: &'static str) -> impl Fn(E) -> Failure {
    move |error| {
        Failure::refused(
            Errno::EIO,
            format!("the worker cannot {doing}: {}", error.into()),
        )
    }
}

fn errno_of(error: rustix::io::Errno) -> Errno {
    Errno(error.raw_os_error())
}
