//! Mounts a view (a filtered sysfs), and forks servers for it that have no privilege and an empty root.

#![allow(unsafe_code)]

use std::fs::{self, File};
use std::os::fd::{AsRawFd, RawFd};
use std::path::{Path, PathBuf};

use rustix::mount::{MountFlags, UnmountFlags, mount, mount_bind, unmount};
use rustix::process::{self, Gid, Pid, Signal, Uid, WaitOptions, WaitStatus};
use sysfsfs::{Connection, Device, Sysfs, View, ViewOptions};
use tempfile::TempDir;

/// The servers' user and group id.
const NOBODY: u32 = 65534;

/// A mounted view, which has no server until one is started.
pub struct Supervisor {
    /// The view's connection.
    pub connection: Connection,
    /// The detached tree that the view is of.
    pub sysfs: Sysfs,
    /// The options of each server's view.
    pub options: ViewOptions,
    devices: Vec<Device>,
    /// Holds the mount points, and the servers' root.
    directory: TempDir,
}

/// A running server.
pub struct Server(pub Pid);

impl Supervisor {
    /// Mounts a view of `sysfs` on `sys`, with the named devices granted.
    pub fn new(sysfs: Sysfs, granted: &[&str]) -> Self {
        let sysfs = sysfs.detached().unwrap();
        let mut devices = sysfs.devices().unwrap();
        devices.retain(|device| granted.contains(&device.name()));
        let directory = TempDir::new().unwrap();
        for name in ["sys", "bound", "empty"] {
            fs::create_dir(directory.path().join(name)).unwrap();
        }
        let device = File::options()
            .read(true)
            .write(true)
            .open("/dev/fuse")
            .unwrap();
        let options = format!(
            "fd={},rootmode=40000,user_id=0,group_id=0,allow_other,default_permissions",
            device.as_raw_fd()
        );
        let options = std::ffi::CString::new(options).unwrap();
        mount(
            "view",
            directory.path().join("sys"),
            "fuse",
            MountFlags::RDONLY,
            &*options,
        )
        .unwrap();
        Self {
            connection: Connection::new(device.into()).unwrap(),
            sysfs,
            options: ViewOptions::default(),
            devices,
            directory,
        }
    }

    /// Returns where `path` of the view is mounted.
    pub fn path(&self, path: impl AsRef<Path>) -> PathBuf {
        self.directory.path().join("sys").join(path)
    }

    /// Bind-mounts a directory of the view, and returns the mount point.
    pub fn bind(&self, path: &str) -> PathBuf {
        let bound = self.directory.path().join("bound");
        mount_bind(self.path(path), &bound).unwrap();
        bound
    }

    /// Removes the view's mounts.
    pub fn unmount(&self) {
        for name in ["bound", "sys"] {
            let _ = unmount(self.directory.path().join(name), UnmountFlags::DETACH);
        }
    }

    /// Opens the state file, which is the largest of an endpoint's files.
    pub fn state_file(&self) -> File {
        let endpoint = self.connection.endpoint().unwrap();
        let descriptors = endpoint.descriptors().into_iter();
        let files = descriptors.map(|file| File::from(file.try_clone_to_owned().unwrap()));
        files
            .max_by_key(|file| file.metadata().unwrap().len())
            .unwrap()
    }

    /// Forks a server, which keeps `also_kept` open beside the descriptors that the crate lists.
    pub fn start(&self, also_kept: &[RawFd]) -> Server {
        let endpoint = self.connection.endpoint().unwrap();
        // SAFETY: other threads only read files meanwhile, and glibc's allocator works after a fork.
        let pid = unsafe { libc::fork() };
        if pid != 0 {
            return Server(Pid::from_raw(pid).unwrap());
        }
        let needed = [endpoint.descriptors(), self.sysfs.descriptors()].concat();
        let needed: Vec<_> = needed.iter().map(AsRawFd::as_raw_fd).collect();
        for number in (3..1024).filter(|it| !needed.contains(it) && !also_kept.contains(it)) {
            // SAFETY: this process exits without using or dropping the descriptors' owners.
            unsafe { libc::close(number) };
        }
        process::chroot(self.directory.path().join("empty")).unwrap();
        process::chdir("/").unwrap();
        rustix::thread::set_thread_groups(&[]).unwrap();
        rustix::thread::set_thread_gid(Gid::from_raw(NOBODY)).unwrap();
        rustix::thread::set_thread_uid(Uid::from_raw(NOBODY)).unwrap();
        process::set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
        let view = View::new(
            self.sysfs.clone(),
            self.devices.clone(),
            self.options.clone(),
        );
        let served = sysfsfs::serve(view.unwrap(), endpoint);
        std::process::exit(served.is_err().into())
    }
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        self.unmount();
    }
}

impl Server {
    /// Kills the server, and asserts that it had not ended by itself.
    pub fn kill(self) {
        process::kill_process(self.0, Signal::KILL).unwrap();
        assert_eq!(self.wait().terminating_signal(), Some(libc::SIGKILL));
    }

    /// Waits for the server to end.
    pub fn wait(self) -> WaitStatus {
        process::waitpid(Some(self.0), WaitOptions::empty())
            .unwrap()
            .unwrap()
            .1
    }
}

/// Moves this process, which must have one thread, into a mount namespace of its own. It is then killed at a panic
/// or after two minutes, so that a failure neither hangs nor leaves a mount.
pub fn isolate() -> Result<(), String> {
    // SAFETY: neither call touches memory or the table of descriptors.
    if unsafe { libc::unshare(libc::CLONE_NEWNS) } != 0 {
        return Err("cannot make a mount namespace (this needs root)".into());
    }
    let private =
        rustix::mount::MountPropagationFlags::PRIVATE | rustix::mount::MountPropagationFlags::REC;
    rustix::mount::mount_change("/", private).unwrap();
    // SAFETY: as above.
    unsafe { libc::alarm(120) };
    let print_panic = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        print_panic(panic);
        std::process::abort();
    }));
    Ok(())
}
