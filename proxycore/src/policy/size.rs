//! Parses and formats numbers of bytes, such as `2GiB`.

/// The size that stands for "unlimited". It is also `RLIM_INFINITY`.
pub const UNLIMITED: u64 = u64::MAX;

const PREFIXES: [char; 5] = ['K', 'M', 'G', 'T', 'P'];

/// Parses a size such as `2GiB`, `2 gib`, `2Gi`, `1.5GB`, `4096` or `unlimited`. The error says
/// what to write instead.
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
                // A bare prefix is ambiguous: Docker reads `2G` as GiB, and Kubernetes as GB.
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
        .zip(
            fraction
                .bytes()
                .try_fold(1u128, |scale, _| scale.checked_mul(10)),
        )
        .and_then(|(scaled, scale)| u64::try_from(scaled / scale).ok())
        .ok_or_else(|| "that is too large; write \"unlimited\" for no limit".to_owned())
}

/// Formats a size in binary units, with at most one decimal: `512 B`, `2 GiB`, `1.5 MiB`.
pub fn show_size(bytes: u64) -> String {
    if bytes == UNLIMITED {
        return "unlimited".to_owned();
    }
    let units = (1..)
        .zip(PREFIXES)
        .map(|(power, prefix)| (1024u128.pow(power), prefix));
    let Some((unit, prefix)) = units.take_while(|(unit, _)| *unit <= bytes.into()).last() else {
        return format!("{bytes} B");
    };
    // Round to the nearest tenth of the unit, and a tie to the even one.
    let scaled = u128::from(bytes) * 10;
    let tenths = (scaled + unit / 2 - 1 + scaled / unit % 2) / unit;
    let amount = format!("{}.{}", tenths / 10, tenths % 10);
    format!("{} {prefix}iB", amount.trim_end_matches(".0"))
}
