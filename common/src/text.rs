//! Reads the small text files that users write.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, anyhow, bail, ensure};

/// The size of the largest file that is read.
pub const MAX_BYTES: u64 = 1 << 20;

/// A file of up to 1 MiB in UTF-8 or UTF-16, without its byte order mark and with `\n` ending each line.
pub fn read(path: &Path) -> anyhow::Result<String> {
    let read = || {
        let mut bytes = Vec::new();
        File::open(path)?
            .take(MAX_BYTES + 1)
            .read_to_end(&mut bytes)?;
        ensure!(
            bytes.len() as u64 <= MAX_BYTES,
            "it is larger than 1 MiB; is it the right file?"
        );
        decode(&bytes)
    };
    let text = read().with_context(|| format!("cannot read {}", path.display()))?;
    Ok(text
        .trim_start_matches('\u{feff}')
        .replace("\r\n", "\n")
        .replace('\r', "\n"))
}

/// Text in UTF-8 or UTF-16. A byte order mark stays at its start.
pub fn decode(bytes: &[u8]) -> anyhow::Result<String> {
    // Without a mark, UTF-16 shows by the zero half of its first, ASCII, character.
    let unit: fn([u8; 2]) -> u16 = match bytes {
        [0xff, 0xfe, 0, 0, ..] | [0, 0, ..] => bail!("it is not text in UTF-8; save it as UTF-8"),
        [0xff, 0xfe, ..] | [_, 0, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] | [0, ..] => u16::from_be_bytes,
        _ => {
            return std::str::from_utf8(bytes)
                .map(str::to_owned)
                .map_err(|error| {
                    let lines = bytes[..error.valid_up_to()].split(|byte| *byte == b'\n');
                    anyhow!("line {} is not UTF-8; save it as UTF-8", lines.count())
                });
        }
    };
    let (pairs, rest) = bytes.as_chunks();
    let units: Vec<u16> = pairs.iter().copied().map(unit).collect();
    String::from_utf16(&units)
        .ok()
        .filter(|_| rest.is_empty())
        .context("it is neither UTF-8 nor whole UTF-16; save it as UTF-8")
}
