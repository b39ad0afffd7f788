//! Parses and edits a command line of runc, crun or runsc: `[GLOBAL FLAGS] COMMAND [OPTIONS] ID ...`.
//!
//! Only as much is understood as it takes to find the bundle and the container. Every word that the wrapper, which
//! stands in front of the runtime, does not change is passed on as it came.

use std::ffi::{OsStr, OsString};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

/// The commands of the three runtimes, separated by spaces.
const COMMANDS: &str = "create run restore exec start state kill delete ps list pause resume update \
    events checkpoint spec features wait debug do flags help";

/// The global flags that take the next word as their value.
const VALUED_GLOBALS: &str = "root log log-format log-level criu cgroup-manager debug-log platform network \
    overlay2 host-settings character-device-policy EXPERIMENTAL-xdp";
/// The options after the command that take the next word as their value.
const VALUED_OPTIONS: &str = "bundle b config f console-socket pid-file pidfd-socket preserve-fds image-path work-path \
    user-log process p cwd env e user u additional-gids g process-label apparmor cap c cgroup internal-pid-file \
    pass-fd exec-fd manage-cgroups-mode empty-ns lsm-profile lsm-mount-context resources r format signal";

/// The names of the option that gives the bundle.
pub(crate) const BUNDLE: &[&str] = &["bundle", "b"];
/// The names of crun's option that gives a spec other than the bundle's `config.json`.
pub(crate) const CONFIG: &[&str] = &["config", "f"];

/// The arguments for an OCI runtime.
#[derive(Clone, Debug, PartialEq)]
pub struct CommandLine {
    /// The arguments, without the program's name.
    pub words: Vec<OsString>,
}

impl CommandLine {
    /// Returns the command, such as `create`, if the line has one that we know.
    pub(crate) fn command(&self) -> Option<&str> {
        self.words[self.command_index()?].to_str()
    }

    /// Whether the command is `create`, `run` or `restore`, and does not just ask for help.
    pub(crate) fn creates_a_container(&self) -> bool {
        let asks_for_help = self.words.iter().any(|w| w == "--help" || w == "-h");
        matches!(self.command(), Some("create" | "run" | "restore")) && !asks_for_help
    }

    /// Returns the id of the container that the command is about.
    pub(crate) fn id(&self) -> Option<&OsStr> {
        let mut operands = self
            .command_arguments()
            .filter(|argument| argument.name.is_none());
        let id = match self.command() {
            // The id is followed by a program, a signal, or the options of ps(1).
            Some("exec" | "kill" | "ps") => operands.next(),
            // The id comes last. An earlier operand is really the value of an option that we do not know.
            _ => operands.last(),
        };
        id?.value
    }

    /// Returns the words before the command.
    pub(crate) fn globals(&self) -> &[OsString] {
        &self.words[..self.command_index().unwrap_or(self.words.len())]
    }

    /// Returns the last value of the global flag `name`, which is given without dashes.
    pub fn global(&self, name: &str) -> Option<&OsStr> {
        self.last_global(name)?.value
    }

    /// Returns the last value of one of runsc's global flags, as text. As in Go, a flag with no value is `true`.
    pub(crate) fn global_flag(&self, name: &str) -> Option<&str> {
        let value = self.last_global(name)?.value;
        value.map_or(Some("true"), OsStr::to_str)
    }

    /// Finds the last use of the global flag `name`.
    fn last_global(&self, name: &str) -> Option<Argument<'_>> {
        let all = parse(self.globals(), 0, VALUED_GLOBALS);
        all.filter(|argument| argument.name == Some(name)).last()
    }

    /// Returns the bundle's directory, which may be relative, and is `.` by default.
    pub(crate) fn bundle(&self) -> PathBuf {
        self.option(BUNDLE).unwrap_or_else(|| ".".into())
    }

    /// Returns the last value of an option of the command, under any of its `names`.
    pub(crate) fn option(&self, names: &[&str]) -> Option<PathBuf> {
        Some(self.options(names).last()?.value?.into())
    }

    /// Replaces an option of the command, or adds it. Every use under any of its `names` is removed, and the new one
    /// has the first of them.
    pub fn set_option(&mut self, names: &[&str], value: impl Into<OsString>) {
        let old: Vec<_> = self.options(names).map(|argument| argument.span).collect();
        for span in old.into_iter().rev() {
            self.words.drain(span);
        }
        let after = self.command_index().map_or(0, |index| index + 1);
        let new = [format!("--{}", names[0]).into(), value.into()];
        self.words.splice(after..after, new);
    }

    /// Adds a global flag, such as `--name=value`, unless the user has given it a value.
    pub(crate) fn add_global(&mut self, flag: &str) {
        let name = flag.trim_start_matches('-').split('=').next();
        if name.and_then(|name| self.global_flag(name)).is_none() {
            let index = self.globals().len();
            self.words.insert(index, flag.into());
        }
    }

    /// Returns the position of the command in `words`.
    fn command_index(&self) -> Option<usize> {
        let is_command = |word: &OsStr| word.to_str().is_some_and(|word| has(COMMANDS, word));
        parse(&self.words, 0, VALUED_GLOBALS)
            .find(|argument| argument.name.is_none() && argument.value.is_some_and(is_command))
            .map(|argument| argument.span.start)
    }

    /// Parses the words after the command.
    fn command_arguments(&self) -> impl Iterator<Item = Argument<'_>> {
        let after = self.command_index().map_or(self.words.len(), |at| at + 1);
        // No option of `delete` takes a value: its `-f` is `--force`.
        let is_delete = self.command() == Some("delete");
        let valued = if is_delete { "" } else { VALUED_OPTIONS };
        parse(&self.words, after, valued)
    }

    /// Finds each use of the option that has these `names`. In an `exec`, the search ends at the container's id,
    /// since what follows belongs to the program.
    fn options<'a>(&'a self, names: &[&str]) -> impl Iterator<Item = Argument<'a>> {
        let is_exec = self.command() == Some("exec");
        self.command_arguments()
            .take_while(move |argument| argument.name.is_some() || !is_exec)
            .filter(|argument| argument.name.is_some_and(|name| names.contains(&name)))
    }
}

/// An option with its value, or an operand.
struct Argument<'a> {
    /// The option's name without dashes, or `None` for an operand.
    name: Option<&'a str>,
    /// The option's value if it has one, or the operand itself.
    value: Option<&'a OsStr>,
    /// The one or two words that the argument takes up.
    span: Range<usize>,
}

/// Parses `words` from the index `next` on. `valued` lists the options that take the following word as their value.
fn parse<'a>(
    words: &'a [OsString],
    mut next: usize,
    valued: &'static str,
) -> impl Iterator<Item = Argument<'a>> {
    std::iter::from_fn(move || {
        let start = next;
        let word = words.get(start)?.as_bytes();
        next += 1;
        let (name, mut value) = match word {
            // crun's getopt lets a value follow a short option directly.
            [b'-', letter @ (b'b' | b'r'), value @ ..] if matches!(value, [b'/' | b'.', ..]) => {
                (Some(if *letter == b'b' { "b" } else { "r" }), Some(value))
            }
            // Go accepts one dash or two before any option.
            [b'-', b'-', option @ ..] | [b'-', option @ ..] => {
                let mut halves = option.splitn(2, |byte| *byte == b'=');
                let name = halves.next().and_then(|name| str::from_utf8(name).ok());
                (Some(name.unwrap_or_default()), halves.next())
            }
            operand => (None, Some(operand)),
        };
        if value.is_none() && name.is_some_and(|name| has(valued, name)) && next < words.len() {
            value = Some(words[next].as_bytes());
            next += 1;
        }
        Some(Argument {
            name,
            value: value.map(OsStr::from_bytes),
            span: start..next,
        })
    })
}

/// Whether `word` is one of the space-separated words of `list`.
fn has(list: &str, word: &str) -> bool {
    list.split_whitespace().any(|known| known == word)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn line(text: &str) -> CommandLine {
        let words = text.split(' ').map(OsString::from).collect();
        CommandLine { words }
    }

    #[test]
    fn the_bundle_and_the_id_are_found_in_every_spelling() {
        for text in [
            "create --bundle /b id",
            "--root run --log /l --systemd-cgroup create --pid-file /p -b /b id",
            "--rootless false --debug run id --bundle=/b",
            "-network=none --overlay2 none create -bundle /b --new-option value id",
            "restore -b/b id",
        ] {
            let mut line = line(text);
            assert!(line.creates_a_container(), "{text}");
            assert_eq!(line.id().unwrap(), "id", "{text}");
            assert_eq!(line.option(&["bundle", "b"]), Some("/b".into()), "{text}");
            line.set_option(&["bundle", "b"], "/new");
            assert_eq!(line.option(&["bundle"]), Some("/new".into()), "{text}");
            assert_eq!(line.options(&["bundle", "b"]).count(), 1, "{text}");
            assert_eq!(line.id().unwrap(), "id", "{text}");
        }
    }

    #[test]
    fn the_program_of_an_exec_keeps_its_own_options() {
        let line = line("--root=/r exec -e A=1 -t id ss -p run");
        assert_eq!(line.id().unwrap(), "id");
        assert_eq!(line.global("root").unwrap(), "/r");
        assert_eq!(line.option(&["process", "p"]), None);
    }

    #[test]
    fn the_id_is_found_among_the_options_of_other_commands() {
        for text in [
            "delete -f id",
            "kill --all id KILL",
            "ps --format json id -ef",
            "update --memory 5 -r - id",
            "update id -r/file",
            "events --interval 5s id",
        ] {
            assert_eq!(line(text).id().unwrap(), "id", "{text}");
        }
    }

    #[test]
    fn other_lines_create_nothing() {
        for text in [
            "--version",
            "features",
            "kill create KILL",
            "create --help",
            "--root",
        ] {
            assert!(!line(text).creates_a_container(), "{text}");
        }
    }
}
