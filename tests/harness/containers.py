"""OCI bundles and the programs that run them. Containers get this machine's /usr, read-only."""

import contextlib
import json
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from .inspection import status
from .needs import ROOT, TARGET, prepared
from .process import Process, Word, run, start, wait_until

# Like the engines' defaults: a list of what is allowed, and mseal is not on it.
PROFILE = ROOT / "packaging/seccomp/rdmaproxy.json"
RUN_DIRECTORY = Path("/run/rdmaproxy")
POD_ROLE, POD_ID = "io.kubernetes.cri.container-type", "io.kubernetes.cri.sandbox-id"
PATH = "/programs:/usr/sbin:/usr/bin"
# Each source, and where a container has it.
BINDS = {Path("/usr"): "/usr", TARGET / "programs": "/programs"}
ID_MAP = {"containerID": 0, "hostID": 100_000, "size": 65_536}

# What each runsc lists of the flags that the wrapper looks for, with their defaults.
RUNSC_FLAGS = {"runsc-2022": {"platform": '"ptrace"', "rdmaproxy-not": "false"}}
RUNSC_FLAGS["runsc-2024"] = {"platform": '"systrap"', "app-huge-pages": "true", "overlay2": "root:self"}
RUNSC_FLAGS["runsc-2026"] = RUNSC_FLAGS["runsc-2024"] | {"rdmaproxy": "false", "character-device-policy": "0"}

Json = dict[str, Any]


def fake_runtime(directory: Path, kind: str) -> Path:
    """A script that prints its arguments. `kind` is runc, crun, or a key of RUNSC_FLAGS, which it lists."""
    path = directory / kind / kind.partition("-")[0]
    path.parent.mkdir(exist_ok=True)
    flags = RUNSC_FLAGS.get(kind, {}).items()
    listing = "".join(f"  -{name}\n    \tdoes that (default {default})\n" for name, default in flags)
    path.write_text(f"""#!/bin/sh\nif [ "$1" = flags ]; then echo '{listing}' >&2; else echo "$@"; fi\n""")
    path.chmod(0o755)
    return path


def make_rootfs(root: Path) -> Path:
    """A root that is whole once BINDS are mounted in it."""
    for directory in ("usr", "programs", "etc", "dev", "proc", "sys", "tmp"):
        (root / directory).mkdir(parents=True)
    for link in ("bin", "sbin", "lib", "lib64"):
        (root / link).symlink_to(f"usr/{link}")
    shutil.copytree("/etc/libibverbs.d", root / "etc/libibverbs.d")
    shutil.copy("/etc/ld.so.cache", root / "etc")
    (root / "etc/hosts").write_text("127.0.0.1 localhost\n")
    return root


def bind(source: Word, destination: str) -> Json:
    return {"destination": destination, "type": "bind", "source": str(source), "options": ["rbind", "ro"]}


def base_spec(command: Iterable[Word]) -> Json:
    """As an engine writes it: for uid 1000, with a read-only root, and on the host's network."""
    kernel_mounts = [
        ("/proc", "proc", []),
        ("/dev", "tmpfs", ["nosuid", "mode=755"]),
        ("/sys", "sysfs", ["nosuid", "noexec", "nodev", "ro"]),
    ]
    return {
        "ociVersion": "1.0.2",
        "root": {"path": "rootfs", "readonly": True},
        "process": {
            "args": [str(word) for word in command],
            "cwd": "/",
            "env": [f"PATH={PATH}"],
            "user": {"uid": 1000, "gid": 1000},
            "capabilities": {"bounding": ["CAP_KILL"]},
            "noNewPrivileges": True,
        },
        "mounts": [
            {"destination": path, "type": kind, "source": kind, "options": options}
            for path, kind, options in kernel_mounts
        ]
        + [bind(source, destination) for source, destination in BINDS.items()],
        "linux": {
            "namespaces": [{"type": kind} for kind in ("pid", "mount", "ipc", "uts")],
            "devices": [],
            "resources": {"devices": [{"allow": False, "access": "rwm"}]},
            "seccomp": json.loads(PROFILE.read_text()),
        },
    }


def list_device(spec: Json, path: str, major: int, minor: int) -> None:
    """Does what `--device` does."""
    number = {"type": "c", "major": major, "minor": minor}
    spec["linux"]["devices"].append({"path": path, **number, "fileMode": 0o600, "uid": 0, "gid": 0})
    spec["linux"]["resources"]["devices"].append({"allow": True, **number, "access": "rwm"})


class Bundle:
    """One container. Change `spec` as needed: `command` writes it."""

    def __init__(self, directory: Path, runtime: str, command: Iterable[Word], nodes: Iterable[str]) -> None:
        self.directory, self.runtime, self.id = directory, runtime, directory.name
        self.rootfs = make_rootfs(directory / "rootfs")
        self.spec = base_spec(command)
        for node in nodes:
            kind = "misc" if node == "rdma_cm" else "infiniband_verbs"
            major, minor = Path("/sys/class", kind, node, "dev").read_text().split(":")
            list_device(self.spec, f"/dev/infiniband/{node}", int(major), int(minor))
        # The wrapper's, such as --policy FILE.
        self.options: list[Word] = []
        # The runtime's file, and its own global flags. Mark a test that uses runsc `needs("runsc")`.
        self.program: Word = prepared("runsc") / "runsc" if runtime == "runsc" else runtime
        self.flags: list[Word] = ["--network=none", "--ignore-cgroups"] if runtime == "runsc" else []

    def wrapper(self, *words: Word) -> list[Word]:
        return ["rdmaproxy", "runtime", "--runtime", self.program, *self.options, *self.flags, *words]

    def command(self, action: str = "run", *options: Word) -> list[Word]:
        """The command line that runs or creates it through the wrapper."""
        (self.directory / "config.json").write_text(json.dumps(self.spec))
        return self.wrapper(action, *options, "--bundle", self.directory, self.id)

    def with_grant(self, name: str, checked: bool = True) -> list[Word]:
        """Adds a standing grant as an engine with CDI does, and gives the command line that runs it with no
        wrapper. Unless `checked`, the grant's hook is left out."""
        (published,) = Path("/var/run/cdi").glob(f"rdmaproxy*{name}.json")
        edits = json.loads(published.read_text())["devices"][0]["containerEdits"]
        self.spec["process"]["env"] += edits["env"]
        for mount in edits["mounts"]:
            self.spec["mounts"].append(bind(mount["hostPath"], mount["containerPath"]))
        for node in edits["deviceNodes"]:
            number = {"type": "c", "major": node["major"], "minor": node["minor"]}
            self.spec["linux"]["resources"]["devices"].append({"allow": True, **number, "access": "rw"})
        if checked:
            self.spec["hooks"] = {hook.pop("hookName"): [hook] for hook in edits["hooks"]}
        self.command()
        return [self.program, "run", "--bundle", self.directory, self.id]

    def join_network(self, path: Word | None = None) -> None:
        """Gives it the network namespace at `path`, or else a new one."""
        self.spec["linux"]["namespaces"].append({"type": "network"} | ({"path": str(path)} if path else {}))

    def add_user_namespace(self) -> None:
        """Gives it a user namespace with ID_MAP. Only the owner of a network namespace may mount its sysfs,
        so a container on the host's network gets a bind mount of that."""
        linux = self.spec["linux"]
        linux["namespaces"].append({"type": "user"})
        linux["uidMappings"] = linux["gidMappings"] = [ID_MAP]
        if {"type": "network"} not in linux["namespaces"]:
            self.spec["mounts"][2] = bind("/sys", "/sys")
        shutil.chown(self.rootfs / "etc", ID_MAP["hostID"], ID_MAP["hostID"])

    def launch(self) -> Process:
        """Creates and starts it, as an engine does. The result has its output, which runsc takes from `start`
        for a pod's member, and from `create` otherwise."""
        created = start(*self.command("create"))
        created.wait()
        started = start(*self.wrapper("start", self.id))
        started.wait()
        return started if self.runtime == "runsc" and self.is_pod_member() else created

    def is_pod_member(self) -> bool:
        return bool(self.spec.get("annotations", {}).get(POD_ROLE) == "container")

    def pid(self) -> int:
        return int(json.loads(run(*self.wrapper("state", self.id)).stdout)["pid"])

    def delete(self) -> None:
        run(*self.wrapper("delete", "--force", self.id), check=False)

    def grant(self) -> Any:
        """What `rdmaproxy status` says of its own grant."""
        (grant,) = (grant for grant in status()["grants"] if grant["name"].startswith(f"{self.id}@"))
        return grant

    def log(self) -> str:
        """Of its own grant."""
        return "".join(log.read_text() for log in (RUN_DIRECTORY / "logs").glob(f"{self.id}@*.log"))


class Cgroup:
    """One of cgroups v2."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @classmethod
    def of(cls, bundle: Bundle) -> "Cgroup":
        """Has runc or crun make one for the container."""
        bundle.spec["linux"]["cgroupsPath"] = f"/{bundle.id}"
        return cls(Path("/sys/fs/cgroup", bundle.id))

    def read(self, name: str) -> str:
        return (self.path / name).read_text().strip()

    def write(self, name: str, value: object) -> None:
        (self.path / name).write_text(str(value))

    def members(self) -> list[int]:
        return [int(pid) for pid in self.read("cgroup.procs").split()]

    @contextlib.contextmanager
    def frozen(self) -> Iterator[None]:
        self.write("cgroup.freeze", 1)
        try:
            wait_until(lambda: "frozen 1" in self.read("cgroup.events"), "every task to freeze")
            yield
        finally:
            self.write("cgroup.freeze", 0)


class Bundles:
    """Makes bundles, in a directory that a user namespace's root can enter."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.made: list[Bundle] = []

    def __call__(self, runtime: str, *command: Word, nodes: Iterable[str] = ("uverbs0",)) -> Bundle:
        name = f"{self.directory.name.replace('_', '-')}-{len(self.made)}"
        self.made.append(Bundle(self.directory / name, runtime, command, nodes))
        return self.made[-1]

    def pod_root(self, runtime: str) -> Bundle:
        """A pause container, which lists no device."""
        root = self(runtime, "sleep", "infinity", nodes=[])
        root.spec["annotations"] = {POD_ROLE: "sandbox", POD_ID: root.id}
        return root

    def member(self, root: Bundle, *command: Word, nodes: Iterable[str] = ("uverbs0",)) -> Bundle:
        """A container of the root's pod, with the same runtime, options and flags."""
        member = self(root.runtime, *command, nodes=nodes)
        member.spec["annotations"] = {POD_ROLE: "container", POD_ID: root.id}
        member.program, member.options, member.flags = root.program, root.options, root.flags
        return member


@contextlib.contextmanager
def bundles() -> Iterator[Bundles]:
    """Afterwards, deletes the containers that are left."""
    with tempfile.TemporaryDirectory(prefix="c") as directory:
        Path(directory).chmod(0o755)
        maker = Bundles(Path(directory))
        try:
            yield maker
        finally:
            for bundle in reversed(maker.made):
                if (
                    list((RUN_DIRECTORY / "bundles").glob(f"{bundle.id}@*"))
                    or not bundle.spec["linux"]["devices"]
                ):
                    bundle.delete()


class Podman:
    """Debian's podman, with its state in `directory`. Mark the test `needs("podman")`."""

    def __init__(self, directory: Path) -> None:
        unpacked = prepared("podman") / "root"
        libraries = Path("usr/lib/x86_64-linux-gnu")
        # The guest's root is thrown away. conmon runs podman again, with no environment of ours.
        for library in (unpacked / libraries).glob("*.so.*"):
            if not (link := Path("/", libraries, library.name)).exists():
                link.symlink_to(library.resolve())
        self.default_profile = unpacked / "usr/share/containers/seccomp.json"
        self.rootfs = make_rootfs(directory / "rootfs")
        self.words: list[Word] = [unpacked / "usr/bin/podman", "--conmon", unpacked / "usr/bin/conmon"]
        self.words += ["--root", directory / "storage", "--runroot", directory / "run"]
        self.words += ["--tmpdir", directory / "tmp", "--storage-driver=vfs"]
        self.words += ["--cgroup-manager=cgroupfs", "--events-backend=none"]

    def run(self, runtime: Word, options: Iterable[Word], *command: Word) -> list[Word]:
        """A command line, for uid 1000 on the host's network."""
        words: list[Word] = [*self.words, "--runtime", runtime, "run", "--rm", "--network=host", "--no-hosts"]
        words += ["--user=1000:1000", "--passwd=false", f"--env=PATH={PATH}", "--ulimit=host"]
        words += [f"--volume={source}:{destination}:ro" for source, destination in BINDS.items()]
        return [*words, *options, "--rootfs", self.rootfs, *command]
