//! Threads with small stacks. A worker, the process that serves a sandbox, has many threads, and their stacks count
//! against its limit on memory.

/// Prepares a thread called `name`, whose stack has `stack_kib` KiB.
pub fn small_thread(name: &str, stack_kib: usize) -> std::thread::Builder {
    let thread = std::thread::Builder::new().name(name.to_owned());
    thread.stack_size(stack_kib << 10)
}
