//! Shell quoting, for the commands that messages suggest to the user.

/// Quotes `text`, if necessary, so that a POSIX shell reads it as one literal word.
pub fn quoted(text: &str) -> String {
    let is_plain = !text.is_empty()
        && text
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "/._-+".contains(c));
    if is_plain {
        text.to_owned()
    } else {
        format!("'{}'", text.replace('\'', r"'\''"))
    }
}

#[cfg(test)]
mod tests {
    use super::quoted;

    #[test]
    fn a_shell_reads_the_text_back() {
        for text in [
            "/tmp/plain",
            "",
            "two words",
            "it's",
            "$(true) `true` \\ \" ;",
        ] {
            let script = format!("printf %s. {}", quoted(text));
            let output = std::process::Command::new("sh")
                .args(["-c", &script])
                .output()
                .unwrap();
            assert_eq!(String::from_utf8_lossy(&output.stdout), format!("{text}."));
        }
    }
}
