//! Reads the small text files that users write, such as the policy. They are UTF-8, or UTF-16 with a byte order
//! mark, as Windows tools save it.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, ensure};

/// The size of the largest file that [`read`] accepts.
pub const MAX_BYTES: u64 = 1 << 20;

/// Reads a file of up to 1 MiB, decodes it with [`decode`], and converts all line ends to `\n`.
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
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

/// Returns the file to read: `given`, or else `default` unless that is absent. A dangling link, or a file in a directory
/// that we may not enter, is not absent. Reading it fails, which is better than silently using the defaults.
pub fn given_or_default<'a>(given: Option<&'a Path>, default: &'a Path) -> Option<&'a Path> {
    let is_absent = |error: std::io::Error| error.kind() == std::io::ErrorKind::NotFound;
    given.or_else(|| Some(default).filter(|path| !path.symlink_metadata().is_err_and(is_absent)))
}

/// Decodes text in the encoding that its byte order mark names, or as UTF-8 if it has none. The mark is removed.
/// Fails if the text is not valid in that encoding, or contains NUL.
pub fn decode(bytes: &[u8]) -> anyhow::Result<String> {
    let (text, encoding, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    ensure!(
        !text.contains('\0'),
        "it holds NUL bytes, as UTF-16 without a byte order mark does; save it as UTF-8"
    );
    // The decoder has put U+FFFD in place of each invalid sequence.
    let before_error = text.chars().take_while(|c| *c != '\u{fffd}');
    ensure!(
        !is_malformed,
        "line {} is not {}; save it as UTF-8",
        before_error.filter(|c| *c == '\n').count() + 1,
        encoding.name()
    );
    Ok(text.into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    const SAMPLE: &str = "# Grüße \u{fffd} 🦀\n[limits]\nqps = 7\n";

    fn read_bytes(bytes: &[u8]) -> Result<String, String> {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("p.toml");
        std::fs::write(&path, bytes).unwrap();
        read(&path).map_err(|error| format!("{error:#}"))
    }

    /// Encodes `text` as UTF-16, little-endian and big-endian.
    fn utf16(text: &str) -> [Vec<u8>; 2] {
        [u16::to_le_bytes, u16::to_be_bytes]
            .map(|unit| text.encode_utf16().flat_map(unit).collect())
    }

    #[test]
    fn every_supported_encoding_and_line_end_gives_the_same_text() {
        for end in ["\n", "\r\n", "\r"] {
            let text = SAMPLE.replace('\n', end);
            let marked = format!("\u{feff}{text}");
            let [little, big] = utf16(&marked);
            for bytes in [text.into_bytes(), marked.into_bytes(), little, big] {
                assert_eq!(read_bytes(&bytes).unwrap(), SAMPLE);
            }
        }
        assert_eq!(read_bytes(b"").unwrap(), "");
    }

    #[test]
    fn errors_name_the_file_the_cause_and_the_fix() {
        let [little, big] = utf16(SAMPLE);
        let nul = "it holds NUL bytes, as UTF-16 without a byte order mark does";
        for (bytes, cause) in [
            (&b"\n# Gr\xfc\xdfe"[..], "line 2 is not UTF-8"),
            (b"\xff\xfe#\0x", "line 1 is not UTF-16LE"),
            (b"\xfe\xff\0\n\xd8\0\0x", "line 2 is not UTF-16BE"),
            (&little, nul),
            (&big, nul),
            // UTF-32, whose mark starts like that of UTF-16.
            (b"\xff\xfe\0\0#\0\0\0", nul),
        ] {
            let error = read_bytes(bytes).unwrap_err();
            let expected = format!("p.toml: {cause}; save it as UTF-8");
            assert!(error.ends_with(&expected), "{error}");
        }
    }

    #[test]
    fn the_size_is_limited() {
        let mut bytes = vec![b'#'; MAX_BYTES.try_into().unwrap()];
        assert!(read_bytes(&bytes).is_ok());
        bytes.push(b'#');
        assert!(
            read_bytes(&bytes)
                .unwrap_err()
                .contains("larger than 1 MiB")
        );
    }

    #[test]
    fn a_dangling_link_is_not_an_absent_default() {
        let directory = tempfile::tempdir().unwrap();
        let default = directory.path().join("default.toml");
        assert_eq!(given_or_default(None, &default), None);
        std::os::unix::fs::symlink("nowhere", &default).unwrap();
        assert_eq!(given_or_default(None, &default), Some(&*default));
    }
}
