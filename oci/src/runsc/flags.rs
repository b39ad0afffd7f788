//! The global flags of runsc, gVisor's runtime: which ones the installed runsc has, and the value that each takes for
//! one container.

use ocispec::config::Config;

use crate::command_line::CommandLine;
use crate::runtime::Runtime;

/// The flag that turns on runsc's own RDMA proxy.
pub const RDMAPROXY: &str = "rdmaproxy";
/// The flag that lets gVisor back a program's memory with huge pages.
pub(crate) const HUGE_PAGES: &str = "app-huge-pages";
/// The flag that says whether gVisor opens a character device on the host, or only emulates those that it knows.
pub(crate) const DEVICE_POLICY: &str = "character-device-policy";
/// The flag that selects how gVisor intercepts system calls.
pub const PLATFORM: &str = "platform";
/// The only platform on which our proxy can move data. It runs each program in a host process, whose memory the proxy's
/// helper task can share in order to register it with a device.
pub const SYSTRAP: &str = "systrap";

/// An annotation with which any spec may select systrap.
const SYSTRAP_ANNOTATION: &str = "dev.gvisor.bundle.experimental-high-performance";

/// The flags that one runsc binary has, as the text that `runsc flags` prints.
pub struct KnownFlags(String);

impl KnownFlags {
    /// Runs `runsc flags`, or takes its output from the cache.
    pub fn of(runtime: &Runtime) -> KnownFlags {
        KnownFlags(runtime.cached_output("flags"))
    }

    /// Whether runsc has the flag. A runsc that could not be run has none.
    pub fn has(&self, name: &str) -> bool {
        self.description(name).is_some()
    }

    /// Returns the flag's default value, which ends its description as `(default VALUE)`.
    pub fn default(&self, name: &str) -> Option<&str> {
        let (_, default) = self.description(name)?.rsplit_once("(default ")?;
        Some(default.trim_end().strip_suffix(')')?.trim_matches('"'))
    }

    /// Returns the flag's description. Go prints a flag's name on one line, and its description on the next.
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

/// The sources of runsc's flags for one container.
pub(crate) struct ContainerFlags<'a> {
    /// The flags that this runsc has, with their defaults.
    pub known: KnownFlags,
    /// The command line with which the container is created.
    pub line: &'a CommandLine,
    /// The container's spec, whose annotations can set flags.
    pub config: &'a Config,
}

impl ContainerFlags<'_> {
    /// Returns the value that the user gave a flag. As in runsc, an annotation overrides the command line.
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

    /// Returns the value that the user gave a Boolean flag, in any of Go's spellings.
    pub fn switch(&self, name: &str) -> Option<bool> {
        let is_true = |value| matches!(value, "1" | "t" | "T" | "true" | "TRUE" | "True");
        self.given(name).map(is_true)
    }

    /// Returns the value in force: the user's, or else runsc's default.
    pub fn value(&self, name: &str) -> Option<&str> {
        self.given(name).or_else(|| self.known.default(name))
    }
}
