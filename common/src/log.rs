//! Writes this process's messages to standard error, one line each. The files that store the messages of a worker, the
//! process that serves a sandbox, are in [`crate::logs`].

use std::fmt;
use std::io::Write;

use tracing::{Event, Level, Subscriber};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::registry::LookupSpan;

/// Formats a `tracing` event as `rdmaproxy: MESSAGE`, with no time or level.
struct LineFormat;

impl<S, N> FormatEvent<S, N> for LineFormat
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

/// Displays text with its control characters escaped, so that a name in it cannot forge a log line.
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

/// Sends `tracing` events to standard error. Call it once. The variable `RDMAPROXY_LOG` names the least severe
/// level that is shown, by default `info`.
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
        .event_format(LineFormat)
        .init();
}

/// Prints the error that ends this process, with its causes, whatever the log level.
pub fn failure(error: &anyhow::Error) {
    line(format_args!("rdmaproxy: {error:#}"));
}

/// Prints a line with a single write, since other threads and the sandboxed program may share standard error.
pub fn line(text: fmt::Arguments<'_>) {
    // A failure to write to standard error cannot be reported anywhere.
    let _ = std::io::stderr().write_all(format!("{}\n", OneLine(&text.to_string())).as_bytes());
}
