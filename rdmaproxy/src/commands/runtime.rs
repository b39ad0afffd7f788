/// Not built yet
#[derive(clap::Args)]
pub struct Args {}

pub fn run(_: Args) -> anyhow::Result<()> {
    anyhow::bail!("this command is not built yet")
}

/// The program's arguments, as clap is to see them.
pub fn command_line() -> Vec<std::ffi::OsString> {
    std::env::args_os().collect()
}
