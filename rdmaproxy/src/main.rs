//! The `rdmaproxy` program, with the host's real devices behind the proxy.

fn main() -> std::process::ExitCode {
    rdmaproxy::main(worker::host_backing)
}
