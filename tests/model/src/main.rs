//! A test build of the whole of rdmaproxy, in which a model of a kernel driver stands behind every granted device.
//! It lets the vendor's real libraries run through the proxy without their hardware. The variable `RDMAPROXY_MODEL`
//! chooses the driver: `mlx5` or `efa`.
//!
//! The model parses the bytes that the kernel would be given, with the kernel's own constants. It takes nothing from
//! the proxy's schemas, so that it can catch their mistakes. It moves no packets. It reports what it sees on standard
//! error, in lines that start with `model:`. A `violation` there is a request that a real kernel would not have
//! refused, and would have carried out wrongly.

/// Prints a `model:` line on standard error. It makes a single write, so that lines of threads do not mix.
macro_rules! note {
    ($($text:tt)*) => {{
        let line = format!("model: {}\n", format_args!($($text)*));
        let _ = std::io::Write::write_all(&mut std::io::stderr(), line.as_bytes());
    }};
}

mod bytes;
mod commands;
mod devx;
mod driver;
mod efa;
mod file;
mod memory;
mod methods;
mod mlx5;
mod request;

use std::process::ExitCode;
use std::sync::Arc;

use parking_lot::Mutex;
use passthrough::Processes;
use proxycore::{Call, Caller, Errno, Failure, HostFile, MmapArgs, UverbsHost};
use sysfsfs::{Device, Uverbs};
use worker::Backing;

use driver::DriverModel;
use file::UverbsFile;
use request::IoctlRequest;

/// mlx5's value of the kernel's `enum rdma_driver_id`.
const RDMA_DRIVER_MLX5: u32 = 1;
/// efa's value of the kernel's `enum rdma_driver_id`.
const RDMA_DRIVER_EFA: u32 = 17;

fn main() -> ExitCode {
    rdmaproxy::main(backing)
}

/// The worker's backend: it puts the chosen model behind a device, whatever that device really is.
fn backing(_: &Device, _: &Uverbs, processes: &Arc<Processes>) -> anyhow::Result<Backing> {
    let (driver_id, driver): (u32, fn() -> Box<dyn DriverModel>) =
        match std::env::var("RDMAPROXY_MODEL").as_deref() {
            Ok("mlx5") => (RDMA_DRIVER_MLX5, || Box::<mlx5::Mlx5>::default()),
            Ok("efa") => (RDMA_DRIVER_EFA, || Box::new(efa::Efa)),
            _ => anyhow::bail!("set RDMAPROXY_MODEL to mlx5 or efa"),
        };
    let model = ModelHost {
        driver_id,
        driver,
        processes: Arc::clone(processes),
    };
    Ok(Backing {
        driver_id,
        host: Box::new(model),
    })
}

/// A modelled device, in place of the host's uverbs node.
struct ModelHost {
    driver_id: u32,
    /// Makes the driver's state for one open file.
    driver: fn() -> Box<dyn DriverModel>,
    processes: Arc<Processes>,
}

impl UverbsHost for ModelHost {
    fn open(&self, _: Caller) -> Result<Box<dyn HostFile>, Failure> {
        let state = Mutex::new((UverbsFile::new(&self.processes)?, (self.driver)()));
        Ok(Box::new(OpenModelDevice {
            driver_id: self.driver_id,
            state,
        }))
    }
}

/// One open file of a modelled device.
struct OpenModelDevice {
    driver_id: u32,
    /// The state that the kernel's core keeps for the file, and that of the driver. Calls run one at a time.
    state: Mutex<(UverbsFile, Box<dyn DriverModel>)>,
}

impl HostFile for OpenModelDevice {
    fn call(&self, caller: Caller, call: &mut Call) -> Result<(), Failure> {
        let (file, driver) = &mut *self.state.lock();
        let mut request = IoctlRequest::new(caller, call);
        let result = match request.driver_id == self.driver_id {
            true => methods::run(file, &mut **driver, &mut request),
            false => Err(Errno::EINVAL),
        };
        let (frame, created) = request.finish(result.is_ok());
        frame.unpack(call);
        call.created = created;
        Ok(result?)
    }

    fn map(&self, caller: Caller, mapping: MmapArgs) -> Result<u64, Failure> {
        self.state.lock().0.map(caller, mapping)
    }
}
