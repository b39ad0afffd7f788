//! Makes file names for containers and pods. Every version of rdmaproxy must make the same ones, since a container
//! may outlive an upgrade.

/// Returns `LABEL@HASH`, which is safe as a file name. The label is shortened. People read it, and a worker finds a
/// container's rewritten spec by it. The hash of `parts` makes the name unique.
pub fn unique_name(label: &str, parts: &[&[u8]]) -> String {
    const LABEL_LEN: usize = 32;
    let label: String = label.chars().take(LABEL_LEN).collect();
    let label = label.replace(|c: char| !c.is_ascii_alphanumeric() && c != '-', "_");
    format!("{label}@{:016x}", stable_hash(parts))
}

/// Hashes `parts`, each followed by a NUL, with 64-bit FNV-1a. The standard library's hash may change between
/// versions.
pub fn stable_hash(parts: &[&[u8]]) -> u64 {
    const OFFSET_BASIS: u64 = 0xcbf2_9ce4_8422_2325;
    const PRIME: u64 = 0x0100_0000_01b3;
    let bytes = parts.iter().flat_map(|part| part.iter().chain(&[0]));
    bytes.fold(OFFSET_BASIS, |hash, byte| {
        (hash ^ u64::from(*byte)).wrapping_mul(PRIME)
    })
}
