//! Tests of forked helpers and supervisors. Only a process with a single thread may fork them, so this program runs
//! without the test harness, whose tests run on threads.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::bail;
use common::handshake;
use grants::helper;
use grants::launch::{Lifetime, LogTarget, launch};
use nix::sched::{CloneFlags, unshare};
use proxycore::policy::Policy;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::mount::{MountFlags, MountPropagationFlags, mount, mount_change};
use rustix::process::{WaitOptions, wait};
use worker::{SeccompSource, Spec};

const TESTS: [(&str, fn()); 5] = [
    (
        "a_helper_is_detached_from_its_starter",
        a_helper_is_detached_from_its_starter,
    ),
    ("a_helper_has_its_own_title", a_helper_has_its_own_title),
    (
        "a_helper_that_ends_early_is_reported",
        a_helper_that_ends_early_is_reported,
    ),
    (
        "a_supervisor_that_cannot_start_says_why",
        a_supervisor_that_cannot_start_says_why,
    ),
    (
        "a_supervisor_that_fails_ends_its_worker",
        a_supervisor_that_fails_ends_its_worker,
    ),
];

/// Prints what the standard harness prints, and understands its `--list`, `--ignored` and name filter.
fn main() {
    let (flags, filters): (Vec<_>, Vec<_>) = std::env::args()
        .skip(1)
        .partition(|word| word.starts_with('-'));
    let has = |flag| flags.iter().any(|given| given == flag);
    for (name, test) in TESTS {
        if has("--ignored") {
            return;
        } else if has("--list") {
            println!("{name}: test");
        } else if filters.is_empty() || filters.iter().any(|filter| name.contains(filter)) {
            test();
            println!("test {name} ... ok");
        }
    }
}

/// Returns what `look` finds in a new helper.
fn in_helper<T: serde::Serialize + serde::de::DeserializeOwned>(
    look: impl FnOnce() -> anyhow::Result<T>,
) -> T {
    helper::start("test", || handshake::answer(look(), &[])).unwrap()
}

fn a_helper_is_detached_from_its_starter() {
    let file = File::open("/dev/null").unwrap();
    let path = format!("/proc/self/fd/{}", file.as_raw_fd());
    assert!(!in_helper(|| Ok(fs::exists(path)?)));
    assert_eq!(
        in_helper(|| Ok(std::env::current_dir()?)),
        PathBuf::from("/")
    );
    // The id is 0 if the session's leader is outside our pid namespace, which nix allows for and rustix does not.
    let session = || Ok(nix::unistd::getsid(None)?.as_raw());
    assert_ne!(in_helper(session), session().unwrap());
    assert_eq!(
        wait(WaitOptions::NOHANG).unwrap_err(),
        rustix::io::Errno::CHILD
    );
}

fn a_helper_has_its_own_title() {
    let read = |path| in_helper(|| Ok(fs::read_to_string(path)?));
    assert_eq!(read("/proc/self/comm"), "rdma-test\n");
    assert_eq!(read("/proc/self/cmdline"), "rdmaproxy\0test\0");
}

fn a_helper_that_ends_early_is_reported() {
    let failed = helper::start::<u32>("test", || bail!("no such link"));
    assert_eq!(failed.unwrap_err().to_string(), "no such link");
    let panicked = helper::start::<u32>("test", || panic!());
    assert_eq!(panicked.unwrap_err().to_string(), "the test did not start");
}

fn a_supervisor_that_cannot_start_says_why() {
    // A grant's name that is an absolute path puts its log there: in this case, beneath a regular file.
    let file = tempfile::NamedTempFile::new().unwrap();
    let name = format!("{}/job", file.path().display());
    let spec = Spec {
        sysfs_only: true,
        ..Spec::new(name, Vec::new(), Policy::default(), SeccompSource::Manual)
    };
    let error = launch(&spec, Lifetime::WhileMounted, LogTarget::GrantLog)
        .err()
        .unwrap();
    assert!(error.to_string().starts_with("cannot create "), "{error}");
}

fn a_supervisor_that_fails_ends_its_worker() {
    let outcome = in_helper(|| {
        if unshare(CloneFlags::CLONE_NEWNS).is_err() {
            return Ok(None);
        }
        // The record of the failure must not reach the host's own `/run`.
        mount_change(
            "/",
            MountPropagationFlags::PRIVATE | MountPropagationFlags::REC,
        )?;
        mount("tmpfs", "/run", "tmpfs", MountFlags::empty(), None)?;
        // The worker blocks as it opens this FIFO, so it neither answers nor ends by itself.
        let fifo = PathBuf::from("/run/fifo");
        nix::unistd::mkfifo(&fifo, nix::sys::stat::Mode::S_IRWXU)?;
        let spec = Spec {
            sysfs_only: true,
            network: Some(fifo.clone()),
            ..Spec::new(
                "job".to_owned(),
                Vec::new(),
                Policy::default(),
                SeccompSource::Manual,
            )
        };
        // The supervisor and the worker share this pipe as standard error, so it hangs up when both have ended.
        let (reader, writer) = std::io::pipe()?;
        rustix::stdio::dup2_stderr(writer)?;
        fail_pidfd_open()?;
        let error = launch(&spec, Lifetime::WhileMounted, LogTarget::Stderr).err();
        rustix::stdio::dup2_stderr(File::open("/dev/null")?)?;
        let timeout = Timespec::try_from(Duration::from_secs(20))?;
        let have_ended = poll(&mut [PollFd::new(&reader, PollFlags::HUP)], Some(&timeout))? == 1;
        // Release a worker that is still there.
        File::options().read(true).write(true).open(fifo)?;
        let records = fs::read_dir("/run/rdmaproxy/ended").map_or(0, Iterator::count);
        Ok(Some((
            error.map(|error| error.to_string()),
            have_ended,
            records,
        )))
    });
    let Some((error, have_ended, records)) = outcome else {
        return eprintln!("skipped: this test needs a mount namespace; run it as root");
    };
    assert!(have_ended);
    assert!(error.unwrap().contains("its supervisor failed"));
    assert_eq!(records, 1);
}

/// Makes `pidfd_open` fail with EMFILE in this process and its descendants. A supervisor calls it just after it has
/// forked its worker.
#[allow(unsafe_code)]
fn fail_pidfd_open() -> anyhow::Result<()> {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W};
    let step = |code: u32, k, jf| libc::sock_filter {
        code: code.try_into().unwrap(),
        jt: 0,
        jf,
        k,
    };
    let mut steps = [
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        step(BPF_JMP | BPF_JEQ, libc::SYS_pidfd_open.try_into()?, 1),
        step(
            BPF_RET,
            libc::SECCOMP_RET_ERRNO | libc::EMFILE.cast_unsigned(),
            0,
        ),
        step(BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let program = libc::sock_fprog {
        len: steps.len().try_into()?,
        filter: steps.as_mut_ptr(),
    };
    let mode = libc::c_ulong::from(libc::SECCOMP_MODE_FILTER);
    // SAFETY: the kernel only reads the program, which outlives the call.
    nix::errno::Errno::result(unsafe {
        libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const program)
    })?;
    Ok(())
}
