//! Messages go to standard error, one line each.

use std::fmt;
use std::io::Write;

use tracing::{Event, Level, Subscriber};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::registry::LookupSpan;

struct Plain;

impl<S, N> FormatEvent<S, N> for Plain
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        mut writer: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let mut text = String::new();
        context.format_fields(Writer::new(&mut text), event)?;
        writeln!(writer, "rdmaproxy: {}", OneLine(&text))
    }
}

/// Text with its control characters escaped, so that a name in it cannot forge a line.
pub struct OneLine<'a>(pub &'a str);

impl fmt::Display for OneLine<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|c| {
            if c.is_control() {
                write!(f, "{}", c.escape_default())
            } else {
                write!(f, "{c}")
            }
        })
    }
}

/// `RDMAPROXY_LOG` names the lowest level that is shown.
pub fn init() {
    let level = std::env::var("RDMAPROXY_LOG")
        .ok()
        .and_then(|level| level.parse().ok())
        .unwrap_or(Level::INFO);
    let builder = tracing_subscriber::fmt()
        .with_max_level(level)
        .log_internal_errors(false);
    builder
        .with_writer(std::io::stderr)
        .event_format(Plain)
        .init();
}

/// Says why a process ends.
pub fn failure(error: &anyhow::Error) {
    line(format_args!("rdmaproxy: {error:#}"));
}

/// Writes a line in one piece, since threads and the sandboxed program share the stream.
pub fn line(text: fmt::Arguments<'_>) {
    // With standard error closed there is nobody to tell.
    let _ = std::io::stderr().write_all(format!("{}\n", OneLine(&text.to_string())).as_bytes());
}
