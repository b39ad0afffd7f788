fn main() -> std::process::ExitCode {
    rdmaproxy::main(rdmaproxy::worker::host_backing)
}
