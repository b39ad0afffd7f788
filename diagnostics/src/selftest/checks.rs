//! The self-test's list of checks, which runs once on the bare device (without the proxy) and once behind the
//! proxy. Under gVisor's runsc, the proxied run has two more, which test what the proxy assumes of gVisor's
//! memory.

use std::path::Path;

use anyhow::{Result, bail};
use grants::PRELOAD;

use super::loopback::Loopback;
use super::memory::filled;
use super::outcome::{CheckOutcome, CheckRecorder};
use super::route::find_route;
use super::verbs::ffi::{self, ACCESS_READ_WRITE};
use super::verbs::{Cq, DeviceContext, Library, Pd};

/// Runs the checks on one device, and returns their outcomes in order. A check is left out if one that it depends
/// on failed. `is_for_gvisor` is set for both runs if the proxied one is under runsc. `port` and `gid_index`
/// override the choice of the port and of its source address.
pub fn run(
    library: &Library,
    device: &str,
    port: Option<u8>,
    gid_index: Option<u8>,
    is_for_gvisor: bool,
) -> Vec<CheckOutcome> {
    let mut recorder = CheckRecorder::default();
    if let Some(context) = recorder.check("open", || DeviceContext::open(library, device)) {
        let ports = recorder
            .check_with_detail("query device", || describe_device(&context))
            .unwrap_or(1);
        let route = recorder.check_with_detail("query port", || {
            find_route(&context, ports, port, gid_index)
        });
        if let Some(pd) = recorder.check("protection domain", || Pd::new(&context)) {
            check_objects(&mut recorder, &pd);
            recorder.check("create and resize a CQ", || {
                Cq::new(&context, false)?.resize(1024)
            });
            if let Some(route) = route {
                let loopback = Loopback {
                    context: &context,
                    pd: &pd,
                    route,
                };
                check_traffic(&mut recorder, &loopback);
                // Under runsc the proxy offers neither on-demand paging nor dma-buf.
                if !is_for_gvisor {
                    check_odp_and_dma_buf(&mut recorder, &loopback);
                }
                // These two checks apply only behind rdmaproxy, and not in the bare run or behind runsc's own
                // proxy. Only there is the library that rdmaproxy preloads at this path.
                if is_for_gvisor && Path::new(PRELOAD).exists() {
                    check_gvisor_memory(&mut recorder, &loopback);
                }
            }
        }
    }
    recorder.0
}

/// Returns the device's number of ports, and a line with its vendor, part and firmware.
fn describe_device(context: &DeviceContext<'_>) -> Result<(u8, String)> {
    let device = context.device()?;
    let mut parts = device.fw_ver.as_flattened().split(|byte| *byte == 0);
    let firmware = parts.next().unwrap_or_default();
    let detail = format!(
        "vendor {:#x}, part {:#x}, firmware {}",
        device.vendor_id,
        device.vendor_part_id,
        firmware.escape_ascii()
    );
    Ok((device.phys_port_cnt, detail))
}

/// Checks registration with several access flags, and creating a shared receive queue.
fn check_objects(recorder: &mut CheckRecorder, pd: &Pd<'_>) {
    let memory = filled(4 << 20, |_| 0);
    let register = |access| pd.register(&memory, access);
    let relaxed = ACCESS_READ_WRITE | ffi::ACCESS_RELAXED_ORDERING;
    recorder.check("register 4 MiB", || register(ACCESS_READ_WRITE));
    recorder.check("register read-only", || register(0));
    recorder.check("register with relaxed ordering", || register(relaxed));
    recorder.check("shared receive queue", || pd.srq());
}

/// Checks on-demand paging and dma-bufs by moving data. A driver can accept a region that its device cannot page, and
/// pass the probe by which NCCL and UCX choose dma-bufs although it takes none.
fn check_odp_and_dma_buf(recorder: &mut CheckRecorder, loopback: &Loopback<'_>) {
    recorder.check_traffic("RC write with on-demand paging", || {
        loopback.write_on_demand()
    });
    recorder.check_traffic("RC write to a dma-buf", || loopback.write_to_dma_buf());
    recorder.check("dma-buf probe", || match loopback.pd.probe_dma_buf() {
        Err(error) if error.raw_os_error() == Some(libc::EBADF) => Ok(()),
        Err(error) => Err(error.into()),
        Ok(_) => bail!("descriptor -1 was accepted"),
    });
}

/// Checks each kind of transfer from the port to itself, on a reliable connection (RC) and as an unreliable
/// datagram (UD).
fn check_traffic(recorder: &mut CheckRecorder, loopback: &Loopback<'_>) {
    for (check, opcode, with_event) in [
        ("RC send", ffi::WR_SEND, false),
        ("RC write", ffi::WR_RDMA_WRITE, false),
        ("RC read", ffi::WR_RDMA_READ, false),
        ("RC send with an event", ffi::WR_SEND, true),
    ] {
        recorder.check_traffic(check, || loopback.rc_transfer(opcode, with_event));
    }
    recorder.check_traffic("UD send", || loopback.ud_send(false));
}

/// Checks what the proxy assumes of gVisor's memory. These checks have no bare run to agree with and must work, so a
/// device without RC gets them by datagrams.
fn check_gvisor_memory(recorder: &mut CheckRecorder, loopback: &Loopback<'_>) {
    if loopback.has_rc() {
        recorder.check_traffic("RC write after a fork", || loopback.write_after_fork());
        recorder.check("no write to an unmapped region", || {
            loopback.write_after_unmap()
        });
    } else {
        recorder.check_traffic("UD send after a fork", || loopback.ud_send(true));
        recorder.check("no receive in an unmapped region", || {
            loopback.receive_after_unmap()
        });
    }
}
