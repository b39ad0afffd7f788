//! The doctor's checks of how the container engines reach the wrapper, `rdmaproxy runtime`, and of its place beside
//! NVIDIA's container toolkit.
//!
//! The toolkit's runtime also edits a spec and then executes another runtime. It must come first, and that other runtime
//! must be the wrapper: only then does the wrapper see every RDMA node that the toolkit adds.

mod files;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use oci::{NVIDIA_ORDER, SEARCH_PATH, is_nvidia_runtime};
use ocispec::nvidia::MOFED;

use super::report::Finding;
use files::{CRI_PLUGINS, Engine, EngineFiles, Handler, below, field, parse_toml, strings};

const ENGINE: &str = "engine";
const NVIDIA: &str = "nvidia";

/// The toolkit's file, as its packages install it.
const TOOLKIT_FILE: &str = "/etc/nvidia-container-runtime/config.toml";
/// The toolkit's file relative to its runtime, as the GPU Operator installs it.
const OPERATOR_FILE: &str = ".config/nvidia-container-runtime/config.toml";
/// The toolkit's setting that lets any container choose CDI devices by a variable. It is on by default.
const ACCEPTS_VARIABLE: &str = "accept-nvidia-visible-devices-envvar-when-unprivileged";

/// Checks the engines' and the toolkit's files below `root`.
pub fn findings(root: &Path) -> Vec<Finding> {
    let EngineFiles {
        handlers, errors, ..
    } = EngineFiles::read(root);
    let unreadable = |error| Finding::warning(ENGINE, format!("{error:#}"), "correct that file");
    let mut findings: Vec<_> = errors.into_iter().map(unreadable).collect();
    for handler in handlers.iter().filter(|it| is_wrapper(&it.program)) {
        findings.push(check_wrapper(root, handler, &handlers));
    }

    // podman can use the packaged toolkit with no handler.
    let mut toolkits = BTreeSet::from_iter(
        locate(root, "nvidia-container-runtime".as_ref()).map(|_| PathBuf::from(TOOLKIT_FILE)),
    );
    let mut for_pods = BTreeSet::new();
    for handler in handlers.iter().filter(|it| !it.is_ignored) {
        let program = locate(root, &handler.program).unwrap_or_else(|| handler.program.clone());
        if is_nvidia_runtime(&program) {
            let own = handler.program.with_file_name(OPERATOR_FILE);
            let file = Some(own).filter(|file| below(root, file).exists());
            let file = file.unwrap_or_else(|| TOOLKIT_FILE.into());
            for_pods.extend((handler.engine != Engine::Docker).then(|| file.clone()));
            toolkits.insert(file);
        }
    }
    for file in toolkits {
        findings.extend(check_toolkit(root, &file, for_pods.contains(&file)));
    }
    findings
}

/// Checks a handler whose program is the wrapper. `all` are the handlers of every engine.
fn check_wrapper(root: &Path, handler: &Handler, all: &[Handler]) -> Finding {
    let (title, file) = (handler.title(), handler.file.display());
    let warning = |found: String, fix: String| Finding::warning(ENGINE, found, fix);
    let values = handler.arguments.iter().flat_map(|word| word.split('='));
    let mut runtime = values.skip_while(|word| *word != "--runtime").skip(1);
    if runtime.next().map(Path::new).is_some_and(is_nvidia_runtime) {
        let found = format!("{title} has the wrapper run NVIDIA's runtime, which it refuses");
        Finding::failure(NVIDIA, found, format!("in {file}, {NVIDIA_ORDER}"))
    } else if handler.is_ignored {
        warning(
            format!("{title} is in a table that a file of version 3 does not have"),
            format!("in {file}, move it under plugins.{:?}", CRI_PLUGINS[2]),
        )
    } else if locate(root, &handler.program).is_none() {
        warning(
            format!("{title} is {:?}, which is not installed", handler.program),
            format!("link that name to rdmaproxy, or give its whole path in {file}"),
        )
    } else if !handler.uses_systemd
        && (all.iter()).any(|it| it.engine == handler.engine && it.uses_systemd)
    {
        warning(
            format!(
                "{title} lacks the SystemdCgroup of the others, so it leaves its pods' cgroups"
            ),
            format!("in {file}, put `SystemdCgroup = true` beside its BinaryName"),
        )
    } else {
        Finding::ok(ENGINE, format!("{title} is the wrapper"))
    }
}

/// Checks that the toolkit whose configuration is `file` executes the wrapper and, if it `serves_pods`, that a pod cannot
/// have it add any CDI device.
fn check_toolkit(root: &Path, file: &Path, serves_pods: bool) -> Vec<Finding> {
    let path = below(root, file);
    let read = path.exists().then(|| files::read(&path, parse_toml));
    let tree = match read.transpose() {
        Ok(tree) => tree.unwrap_or_default(),
        Err(error) => {
            let found = format!("{error:#}");
            return vec![Finding::warning(NVIDIA, found, "correct that file")];
        }
    };
    let is_operators = file.ends_with(OPERATOR_FILE);
    let file = file.display();
    // The GPU Operator writes the file anew whenever its toolkit's pod starts.
    let fix = |setting: &str, variable: &str| match is_operators {
        true => format!("put {variable} in the GPU Operator's toolkit.env"),
        false => format!("in {file}, set {setting}"),
    };

    // The toolkit takes the first of its `runtimes` that is installed.
    let listed = strings(field(&tree, &["nvidia-container-runtime", "runtimes"]));
    let mut names = listed.iter().map(Path::new);
    let next = names.find(|name| locate(root, name).is_some());
    let mut findings = vec![match next.filter(|name| is_wrapper(name)) {
        Some(wrapper) => Finding::ok(
            NVIDIA,
            format!("by {file}, its runtime comes first, and then {wrapper:?}"),
        ),
        None => Finding::warning(
            NVIDIA,
            format!(
                "by {file}, its runtime does not run the wrapper, so a container with {MOFED} gets the host's own \
                 RDMA nodes"
            ),
            fix(
                "`runtimes = [\"rdmaproxy-runtime\"]` under [nvidia-container-runtime]",
                "NVIDIA_CONTAINER_RUNTIME_RUNTIMES=rdmaproxy-runtime",
            ),
        ),
    }];
    if serves_pods && field(&tree, &[ACCEPTS_VARIABLE]) != false {
        findings.push(Finding::warning(
            NVIDIA,
            "a pod can name any CDI device in NVIDIA_VISIBLE_DEVICES, and so another pod's grant",
            fix(
                &format!("`{ACCEPTS_VARIABLE} = false`"),
                "ACCEPT_NVIDIA_VISIBLE_DEVICES_ENVVAR_WHEN_UNPRIVILEGED=false",
            ) + ", and have NVIDIA's device plugin use CDI or volume mounts",
        ));
    }
    findings
}

/// Whether `program` has one of the names under which rdmaproxy is the wrapper.
fn is_wrapper(program: &Path) -> bool {
    let names = ["runtime", "runc", "crun", "runsc"];
    (names.iter()).any(|name| program.ends_with(format!("rdmaproxy-{name}")))
}

/// Finds a program below `root`, as a daemon with the usual `PATH` would.
fn locate(root: &Path, program: &Path) -> Option<PathBuf> {
    let paths = std::env::split_paths(SEARCH_PATH).map(|directory| directory.join(program));
    paths.map(|path| below(root, &path)).find(|it| it.is_file())
}

#[cfg(test)]
mod tests;
