//! Reads the running kernel's version, and its settings under `/proc` and `/sys`.

/// Returns the running kernel's release, such as `6.12.1-amd64`.
pub fn release() -> String {
    let system = rustix::system::uname();
    system.release().to_string_lossy().into_owned()
}

/// Whether the kernel release `release` is version `major.minor` or later.
pub fn is_at_least(release: &str, major: u32, minor: u32) -> bool {
    let mut numbers = release
        .split(|c: char| !c.is_ascii_digit())
        .map(|number| number.parse().unwrap_or(0u32));
    (numbers.next(), numbers.next()) >= (Some(major), Some(minor))
}

/// Reads a small file of `/proc` or `/sys`, without the newlines or NULs that end it. A task's
/// security label can end in a NUL. Returns `None` if the file cannot be read.
pub fn read_setting(path: &str) -> Option<String> {
    std::fs::read_to_string(path)
        .ok()
        .map(|text| text.trim_end_matches(['\n', '\0']).to_owned())
}

/// Whether `path` exists, after following links.
pub fn exists(path: &str) -> bool {
    std::path::Path::new(path).exists()
}
