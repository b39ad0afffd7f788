//! runsc's global flags: which ones it has, and the value that each takes for one container.

use ocispec::config::Config;

use crate::command_line::CommandLine;
use crate::runtime::Runtime;

pub const RDMAPROXY: &str = "rdmaproxy";
pub const HUGE_PAGES: &str = "app-huge-pages";
pub const DEVICE_POLICY: &str = "character-device-policy";
pub const PLATFORM: &str = "platform";
/// The one platform that runs each program in a host process, where a delegate can join it.
pub const SYSTRAP: &str = "systrap";

/// An annotation with which any spec may select systrap.
const SYSTRAP_ANNOTATION: &str = "dev.gvisor.bundle.experimental-high-performance";

/// What `runsc flags` prints.
pub struct KnownFlags(String);

impl KnownFlags {
    /// Asks this runsc.
    pub fn of(runtime: &Runtime) -> KnownFlags {
        KnownFlags(runtime.answer_to("flags"))
    }

    /// Whether runsc has the flag.
    pub fn has(&self, name: &str) -> bool {
        self.description(name).is_some()
    }

    /// The default that the flag's description ends with.
    pub fn default(&self, name: &str) -> Option<&str> {
        let (_, default) = self.description(name)?.rsplit_once("(default ")?;
        Some(default.trim_end().strip_suffix(')')?.trim_matches('"'))
    }

    /// Go prints a flag's name on one line, and its description on the next.
    fn description(&self, name: &str) -> Option<&str> {
        let is_the_flag = |line: &&str| {
            let first = line.split_whitespace().next().unwrap_or_default();
            first.starts_with('-') && first.trim_start_matches('-') == name
        };
        let mut lines = self.0.lines();
        lines.find(is_the_flag)?;
        Some(lines.next().unwrap_or_default())
    }
}

/// The flags of one container.
pub struct Flags<'a> {
    pub known: KnownFlags,
    pub line: &'a CommandLine,
    pub config: &'a Config,
}

impl Flags<'_> {
    /// The value that the user gave. As in runsc, an annotation overrides the command line.
    pub fn given(&self, name: &str) -> Option<&str> {
        let annotated = self.config.annotation(&format!("dev.gvisor.flag.{name}"));
        let bundled = || {
            let is_selected = self.config.annotation(SYSTRAP_ANNOTATION) == Some("true");
            let applies = name == PLATFORM && self.known.default(PLATFORM) == Some(SYSTRAP);
            (is_selected && applies).then_some(SYSTRAP)
        };
        annotated
            .or_else(bundled)
            .or_else(|| self.line.global_flag(name))
    }

    /// The same for a Boolean flag, in Go's spellings.
    pub fn switch(&self, name: &str) -> Option<bool> {
        let is_true = |value| matches!(value, "1" | "t" | "T" | "true" | "TRUE" | "True");
        self.given(name).map(is_true)
    }

    /// The value in force: the user's, or else runsc's default.
    pub fn value(&self, name: &str) -> Option<&str> {
        self.given(name).or_else(|| self.known.default(name))
    }
}
