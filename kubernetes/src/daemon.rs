//! What the long-running commands share: the async runtime, signals, and the lock that keeps a second copy out.

use std::fs::{self, File};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, anyhow};
use tokio::signal::unix::{SignalKind, signal};

/// How often a driver reads its configuration and the node's devices.
pub const POLL_INTERVAL: Duration = Duration::from_secs(2);

/// Runs `work` until it ends, or until SIGTERM or SIGINT.
pub fn run_until_stopped(work: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    runtime.block_on(async {
        let mut terminate = signal(SignalKind::terminate())?;
        let mut interrupt = signal(SignalKind::interrupt())?;
        // SIGHUP is caught and ignored. Operators send it to reload a configuration, which is polled anyway.
        let _hangup = signal(SignalKind::hangup())?;
        tokio::select! {
            result = work => result,
            _ = terminate.recv() => Ok(()),
            _ = interrupt.recv() => Ok(()),
        }
    })
}

/// Runs `work` on a thread that may block, and returns its result. A panic in `work` continues in the caller.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await {
        Ok(result) => result,
        Err(error) => std::panic::resume_unwind(error.into_panic()),
    }
}

/// Creates `directory` and locks it, for as long as the result is kept. `driver` names the caller in the error.
pub fn lock_directory(directory: &Path, driver: &str) -> anyhow::Result<File> {
    let lock = fs::create_dir_all(directory).and_then(|()| File::open(directory));
    let lock =
        lock.with_context(|| format!("cannot create {} (run it as root)", directory.display()))?;
    lock.try_lock()
        .map_err(|_| anyhow!("another rdmaproxy {driver} runs on this node; stop it first"))?;
    Ok(lock)
}
