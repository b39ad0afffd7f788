//! Helper processes: hidden `rdmaproxy oci` commands that answer once, and then outlive their caller.

use std::fs::File;
use std::io::{Read, Write};
use std::process::Stdio;

use anyhow::{Context, anyhow};
use grants::launch::{detach, this_program};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Starts `rdmaproxy oci ACTION WORDS…`, and returns its [`answer`].
pub fn start<T: DeserializeOwned>(action: &str, words: &[String]) -> anyhow::Result<T> {
    let (mut answers, theirs) = std::io::pipe()?;
    let mut helper = this_program("oci");
    helper.args([action, "--"]).args(words);
    helper
        .stdin(Stdio::null())
        .stdout(theirs)
        .stderr(Stdio::null())
        .current_dir("/");
    detach(&mut helper);
    let name = format!("`rdmaproxy oci {action}`");
    helper
        .status()
        .with_context(|| format!("cannot start {name}"))?;
    drop(helper);
    let mut text = Vec::new();
    answers.read_to_end(&mut text)?;
    let answer: Result<T, String> =
        serde_json::from_slice(&text).with_context(|| format!("{name} died"))?;
    answer.map_err(|message| anyhow!(message))
}

/// Answers the caller, and closes standard output, which the caller waits for.
pub fn answer<T: Serialize>(outcome: anyhow::Result<T>) -> anyhow::Result<()> {
    let answer = outcome.map_err(|error| format!("{error:#}"));
    let mut output = std::io::stdout();
    output.write_all(&serde_json::to_vec(&answer)?)?;
    output.flush()?;
    Ok(rustix::stdio::dup2_stdout(File::open("/dev/null")?)?)
}

/// Runs `work` in a tokio runtime on this thread, as the netlink library needs.
pub fn block_on<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_io().build()?.block_on(work)
}
