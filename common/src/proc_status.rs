//! Reads fields of `/proc/PID/status`.
//!
//! `procfs` reads the other files of `/proc`, but not this one: it fails if a task has given itself a name that is not
//! UTF-8, and it parses every field, which is too slow to do during a sandbox's calls.

/// The text of one task's `status` file.
pub struct ProcStatus(String);

impl ProcStatus {
    /// Wraps the bytes of a `status` file. Only the task's name can be invalid UTF-8, and the kernel escapes
    /// newlines in it, so a name cannot forge a field.
    pub fn new(bytes: &[u8]) -> ProcStatus {
        ProcStatus(String::from_utf8_lossy(bytes).into_owned())
    }

    /// Reads the file of a task: a thread id, or `self`.
    pub fn of(task: impl std::fmt::Display) -> std::io::Result<ProcStatus> {
        Ok(ProcStatus::new(&std::fs::read(format!(
            "/proc/{task}/status"
        ))?))
    }

    /// Returns the value of the field `name`, such as `Tgid`, without the space around it.
    pub fn field(&self, name: &str) -> Option<&str> {
        let value = |line| str::strip_prefix(line, name)?.strip_prefix(':');
        self.0.split('\n').find_map(value).map(str::trim)
    }
}

#[cfg(test)]
mod tests {
    use super::ProcStatus;

    #[test]
    fn a_name_cannot_hide_or_forge_a_field() {
        let status =
            ProcStatus::new(b"Name:\t\xff\rTgid: 1\nTgid:\t42\nSeccomp_filters:\t3\nSeccomp:\t2\n");
        assert_eq!(status.field("Tgid"), Some("42"));
        assert_eq!(status.field("Seccomp"), Some("2"));
        assert_eq!(status.field("VmPin"), None);
    }
}
