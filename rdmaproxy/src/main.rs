fn main() -> std::process::ExitCode {
    rdmaproxy::main(worker::host_backing)
}
