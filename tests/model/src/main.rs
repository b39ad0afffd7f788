//! The whole of rdmaproxy, with a model of a driver's kernel side behind every granted device.
//! `RDMAPROXY_MODEL` is `mlx5` or `efa`.
//!
//! The model reads the bytes that the kernel would be given, by the kernel's numbers, and takes nothing
//! from the schemas. It moves no packets. It says what it sees on standard error, after `model:`; a
//! `violation` is something that a real kernel would have done wrongly rather than refused.

/// One line on standard error, in one write.
macro_rules! note {
    ($($text:tt)*) => {{
        let line = format!("model: {}\n", format_args!($($text)*));
        let _ = std::io::Write::write_all(&mut std::io::stderr(), line.as_bytes());
    }};
}

mod commands;
mod devx;
mod efa;
mod file;
mod methods;
mod mlx5;
mod request;

use std::process::ExitCode;
use std::sync::Arc;

use parking_lot::Mutex;
use passthrough::Processes;
use proxycore::{Call, Caller, Errno, Failure, Host, HostFile, Mapping};
use sysfsfs::{Device, Uverbs};
use worker::Backing;

use file::{Driver, File};
use request::Request;

fn main() -> ExitCode {
    rdmaproxy::main(backing)
}

fn backing(_: &Device, _: &Uverbs, processes: &Arc<Processes>) -> anyhow::Result<Backing> {
    let (driver_id, driver): (u32, fn() -> Box<dyn Driver>) =
        match std::env::var("RDMAPROXY_MODEL").as_deref() {
            Ok("mlx5") => (1, || Box::<mlx5::Mlx5>::default()),
            Ok("efa") => (17, || Box::new(efa::Efa)),
            _ => anyhow::bail!("set RDMAPROXY_MODEL to mlx5 or efa"),
        };
    let model = Model {
        driver_id,
        driver,
        processes: Arc::clone(processes),
    };
    Ok(Backing {
        driver_id,
        host: Box::new(model),
    })
}

struct Model {
    driver_id: u32,
    driver: fn() -> Box<dyn Driver>,
    processes: Arc<Processes>,
}

impl Host for Model {
    fn open(&self, _: Caller) -> Result<Box<dyn HostFile>, Failure> {
        let state = Mutex::new((File::new(&self.processes)?, (self.driver)()));
        Ok(Box::new(OpenModel {
            driver_id: self.driver_id,
            state,
        }))
    }
}

struct OpenModel {
    driver_id: u32,
    state: Mutex<(File, Box<dyn Driver>)>,
}

impl HostFile for OpenModel {
    fn call(&self, caller: Caller, call: &mut Call) -> Result<(), Failure> {
        let (file, driver) = &mut *self.state.lock();
        let mut request = Request::new(caller, call);
        let result = match request.driver_id == self.driver_id {
            true => methods::run(file, &mut **driver, &mut request),
            false => Err(Errno::EINVAL),
        };
        let (frame, created) = request.finish(result.is_ok());
        frame.unpack(call);
        call.created = created;
        Ok(result?)
    }

    fn map(&self, caller: Caller, mapping: Mapping) -> Result<u64, Failure> {
        self.state.lock().0.map(caller, mapping)
    }
}
