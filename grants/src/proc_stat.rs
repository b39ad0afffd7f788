//! The numbers in `/proc/PID/stat`.

/// By their numbers in proc_pid_stat(5).
pub const START_TIME: usize = 22;
pub const ARGUMENTS_START: usize = 48;
pub const ARGUMENTS_END: usize = 49;

/// `process` is a pid, or `self`.
pub fn read<const N: usize>(process: &str, wanted: [usize; N]) -> Option<[u64; N]> {
    const FIRST_AFTER_NAME: usize = 3;
    let stat = std::fs::read(format!("/proc/{process}/stat")).ok()?;
    let stat = String::from_utf8_lossy(&stat);
    // The name may hold spaces and brackets.
    let fields: Vec<_> = stat.rsplit_once(')')?.1.split_whitespace().collect();
    let mut values = [0; N];
    for (value, number) in values.iter_mut().zip(wanted) {
        *value = fields.get(number - FIRST_AFTER_NAME)?.parse().ok()?;
    }
    Some(values)
}
