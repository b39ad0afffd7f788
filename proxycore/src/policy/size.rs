//! Numbers of bytes, as people write them.

/// The size that stands for "unlimited". It is also `RLIM_INFINITY`.
pub const UNLIMITED: u64 = u64::MAX;

const PREFIXES: [char; 5] = ['K', 'M', 'G', 'T', 'P'];

/// `2GiB`, `2 gib`, `2Gi`, `1.5GB`, `4096` or `unlimited`. The error is the fix.
pub(super) fn parse_size(text: &str) -> Result<u64, String> {
    let text = text.trim().to_ascii_uppercase();
    if text == "UNLIMITED" {
        return Ok(UNLIMITED);
    }
    let unit_start = text.find(|c: char| !c.is_ascii_digit() && c != '.');
    let (number, unit) = text.split_at(unit_start.unwrap_or(text.len()));
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let usage = || "write a size such as \"2GiB\", \"1.5 GB\" or \"unlimited\"".to_owned();
    let digits: u128 = format!("{whole}{fraction}").parse().map_err(|_| usage())?;

    let factor: u128 = match unit.trim_start() {
        "" | "B" | "BYTES" if fraction.is_empty() => 1,
        unit => {
            let (power, prefix, suffix) = (1..)
                .zip(PREFIXES)
                .find_map(|(power, prefix)| Some((power, prefix, unit.strip_prefix(prefix)?)))
                .ok_or_else(usage)?;
            match suffix {
                "I" | "IB" => 1024u128.pow(power),
                "B" => 1000u128.pow(power),
                // Docker takes a bare prefix for the one, and Kubernetes for the other.
                "" => {
                    return Err(format!(
                        "write {prefix}iB for powers of 1024, or {prefix}B for powers of 1000"
                    ));
                }
                _ => return Err(usage()),
            }
        }
    };
    digits
        .checked_mul(factor)
        .zip(10u128.checked_pow(fraction.len() as u32))
        .and_then(|(scaled, scale)| u64::try_from(scaled / scale).ok())
        .ok_or_else(|| "that is too large; write \"unlimited\" for no limit".to_owned())
}

/// For people: `512 B`, `2 GiB`, `1.5 MiB`.
pub fn show_size(bytes: u64) -> String {
    if bytes == UNLIMITED {
        return "unlimited".to_owned();
    }
    match (bytes.max(1).ilog(1024) as usize).min(PREFIXES.len()) {
        0 => format!("{bytes} B"),
        power => {
            let amount = format!("{:.1}", bytes as f64 / 1024f64.powi(power as i32));
            format!(
                "{} {}iB",
                amount.trim_end_matches(".0"),
                PREFIXES[power - 1]
            )
        }
    }
}
