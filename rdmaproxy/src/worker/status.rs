//! Tells `rdmaproxy status` about this worker.

use super::Serving;

/// Opens what the status server needs. The closure starts it, once the worker is confined.
pub fn prepare(_: &Serving) -> anyhow::Result<super::serve::Start> {
    Ok(Box::new(|| Ok(())))
}
