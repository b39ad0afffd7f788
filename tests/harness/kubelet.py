"""Runs a standalone kubelet on containerd in the test guest.

There is no API server. Pods are static pods on the host's network, made by writing their manifests to a
directory, and tests read the containers' log files and the kubelet's checkpoint in place of `kubectl`.
"""

import contextlib
import json
import os
import re
import signal
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from .needs import TARGET, conda_env, prepared
from .process import Word, run, wait_until
from .rdma import ADDRESS

Json = dict[str, Any]

# The one image, of every container and pod sandbox. Its programs come from a mount of this machine's /usr.
IMAGE = "localhost/test:1"
# Holds the daemons' configuration and log, and the static pods' manifests.
WORK = Path("/run/kubernetes")
SOCKET = Path("/run/containerd/containerd.sock")
POD_LOGS = Path("/var/log/pods")
CHECKPOINT = Path("/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint")
# The directories that get a tmpfs while the node runs, so that it leaves nothing behind.
STATE = [WORK, SOCKET.parent, POD_LOGS, Path("/var/lib/containerd"), Path("/var/lib/kubelet")]
CGROUPS = Path("/sys/fs/cgroup")
# The cgroup of containerd, the kubelet and their children.
DAEMONS = CGROUPS / "kubernetes-daemons"
# The sysctls that a kubelet changes, which are restored afterwards.
SYSCTLS = [Path("/proc/sys", name) for name in ("vm/overcommit_memory", "kernel/panic")]
# The limit for every wait, and for the daemons' own calls. They are very slow under emulation.
TIMEOUT_S = 400

CONTAINERD_CONFIG = f"""
version = 2
[timeouts]
"io.containerd.timeout.task.state" = "{TIMEOUT_S}s"
"io.containerd.timeout.shim.cleanup" = "{TIMEOUT_S}s"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{IMAGE}"
disable_apparmor = true
"""
KUBELET_CONFIG = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "containerRuntimeEndpoint": f"unix://{SOCKET}",
    "staticPodPath": str(WORK / "pods"),
    "cgroupDriver": "cgroupfs",
    "authentication": {"webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "enableServer": False,
    "address": "127.0.0.1",
    "makeIPTablesUtilChains": False,
    "resolvConf": "",
    "runtimeRequestTimeout": f"{TIMEOUT_S}s",
    "localStorageCapacityIsolation": False,
    "evictionHard": {"memory.available": "1Mi"},
    "crashLoopBackOff": {"maxContainerRestartPeriod": "1s"},
    "featureGates": {"KubeletCrashLoopBackOffMax": True},
}


def shipped(name: str) -> Json:
    """Returns the manifest packaging/kubernetes/NAME.yaml, which tests/needs/kubelet.sh converts to JSON."""
    manifest: Json = json.loads((prepared("kubelet") / f"{name}.json").read_text())
    return manifest


def replace_file(path: Path, text: str) -> None:
    """Writes a file atomically. The draft is hidden, so that the kubelet does not take it for a manifest."""
    draft = path.with_name(f".{path.name}")
    draft.write_text(text)
    draft.rename(path)


class Pod:
    """A static pod that `Node.add` has made."""

    def __init__(self, node: "Node", name: str):
        self.node, self.name = node, name
        # The kubelet appends the node's host name to the name of a static pod.
        self.full_name = f"{name}-{os.uname().nodename}"

    def log(self, container: str = "main", restarts: int = 0, stream: str | None = None) -> str:
        """Returns what `kubectl logs` would print for the run of the container that followed `restarts`.

        With `stream`, which is "stdout" or "stderr", it returns only what was written there.
        """
        text = ""
        for file in POD_LOGS.glob(f"*_{self.full_name}_*/{container}/{restarts}.log"):
            with contextlib.suppress(FileNotFoundError):
                # Each line is `TIME STREAM TAG TEXT`. The last may not be complete yet.
                records = (line.split(" ", 3) for line in file.read_text().splitlines(True))
                text += "".join(each[3] for each in records if len(each) == 4 and stream in (None, each[1]))
        return text

    def wait_for_log(self, text: str, container: str = "main", restarts: int = 0) -> str:
        """Waits until the container's log has `text`, and returns the whole log."""
        self.node.wait_for(lambda: text in self.log(container, restarts), f"{text!r} from {self.name}")
        return self.log(container, restarts)

    def wait_for_notice(self, cause: str, container: str = "main") -> None:
        """Waits until the container's program has named `cause` on its own standard error.

        A notice is the line in which the preload, rdmaproxy's library in the program, says why a call failed.
        """
        notice = re.compile(rf"^rdmaproxy: .* failed with E[A-Z]+: .*{re.escape(cause)}", re.MULTILINE)
        self.node.wait_for(
            lambda: notice.search(self.log(container, stream="stderr")),
            f"a notice of {cause!r} from {self.name}",
        )

    def delete(self) -> None:
        """Removes the pod's manifest. The kubelet stops the pod some time later."""
        (WORK / f"pods/{self.name}.json").unlink()


class Node:
    """The running kubelet and containerd. `kubernetes_node` makes one."""

    def __init__(self) -> None:
        self.programs = prepared("kubelet") / "bin"
        self.kubelet_pid = 0
        # The checkpoint's mtime when the last kubelet was killed. Until it is newer, it is out of date.
        self.stale_until = 0

    def start_daemon(self, *command: Word) -> int:
        """Starts a daemon that outlives the current test, and returns its pid.

        It runs in the cgroup `DAEMONS`, through which it and its children are killed at the end.
        """
        script = f'echo $$ >{DAEMONS}/cgroup.procs; setsid "$@" >>{WORK}/daemons.log 2>&1 & echo $!'
        # Under emulation, Go's spinning threads and its collector take most of the time.
        env = {"PATH": f"{self.programs}:{os.environ['PATH']}", "GOMAXPROCS": "1", "GOGC": "400"}
        return int(run("sh", "-c", script, "sh", *command, env=env).stdout)

    def start_kubelet(self) -> None:
        """Starts the kubelet, and does not wait for it to be ready."""
        program = conda_env("kubelet") / "bin/kubelet"
        options: list[Word] = ["--config", WORK / "kubelet.json", "--node-ip", ADDRESS]
        options += ["--housekeeping-interval", "10m"]
        self.kubelet_pid = self.start_daemon(program, *options)

    def restart_kubelet(self) -> None:
        """Kills the kubelet with SIGKILL and starts another. Pods keep running."""
        os.kill(self.kubelet_pid, signal.SIGKILL)
        members = DAEMONS / "cgroup.procs"
        wait_until(lambda: str(self.kubelet_pid) not in members.read_text().split(), "the kubelet to end")
        self.stale_until = CHECKPOINT.stat().st_mtime_ns
        self.start_kubelet()

    def add(self, name: str, spec: Json, mounts: Mapping[str, Word] | None = None) -> Pod:
        """Makes a static pod from the pod spec `spec`, on the test image and with this machine's programs.

        `mounts` maps further paths in its containers to paths of this machine, which are mounted read-only.
        """
        paths = {"/usr": "/usr", "/programs": TARGET / "programs", **(mounts or {})}
        volumes = [
            {"name": f"v{n}", "hostPath": {"path": str(path)}} for n, path in enumerate(paths.values())
        ]
        for container in spec.get("initContainers", []) + spec["containers"]:
            container |= {"image": IMAGE, "imagePullPolicy": "Never"}
            container["volumeMounts"] = [
                {"name": f"v{n}", "mountPath": path, "readOnly": True} for n, path in enumerate(paths)
            ]
        spec |= {"hostNetwork": True, "terminationGracePeriodSeconds": 1, "volumes": volumes}
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}
        replace_file(WORK / f"pods/{name}.json", json.dumps(pod))
        return Pod(self, name)

    def checkpoint(self) -> Json:
        """Returns the kubelet's record of healthy and allocated units, or {} until this kubelet writes it."""
        is_current = CHECKPOINT.exists() and CHECKPOINT.stat().st_mtime_ns > self.stale_until
        data: Json = json.loads(CHECKPOINT.read_text())["Data"] if is_current else {}
        return data

    def healthy(self, resource: str) -> set[str]:
        """Returns the ids of the units of `resource` that the kubelet knows to be healthy."""
        return set(self.checkpoint().get("RegisteredDevices", {}).get(resource) or [])

    def wait_for(self, condition: Callable[[], object], what: str) -> None:
        """Waits until `condition` holds. It polls only once a second, to leave the CPU to the kubelet."""
        deadline = time.monotonic() + TIMEOUT_S
        while not condition():
            assert time.monotonic() < deadline, f"timed out waiting for {what}\n{self.report()}"
            time.sleep(1)

    def report(self) -> str:
        """Returns the end of each container's log and the daemons' last errors, to explain a timeout."""
        logs = [f"--- {file}\n{file.read_text()[-1500:]}" for file in POD_LOGS.glob("*/*/*.log")]
        errors = [
            line[:400]
            for line in (WORK / "daemons.log").read_text().splitlines()
            if line.startswith("E") or "level=error" in line or "denied" in line or "Failed" in line
        ]
        return "\n".join([*logs, "--- the daemons", *errors[-15:]])


def remove_cgroup(top: Path) -> None:
    """Kills every process in a cgroup and below it, and removes those cgroups."""
    if top.exists():
        (top / "cgroup.kill").write_text("1")
        wait_until(lambda: "populated 0" in (top / "cgroup.events").read_text(), f"{top} to empty")
        for directory, _, _ in os.walk(top, topdown=False):
            os.rmdir(directory)


@contextlib.contextmanager
def kubernetes_node() -> Iterator[Node]:
    """Runs containerd and a kubelet, and afterwards kills them and their pods and undoes their changes."""
    conda_env("kubelet")
    with contextlib.ExitStack() as undo:
        # On a busy host, waking the other emulated CPU takes so long that the kubelet's calls time out.
        undo.callback(os.sched_setaffinity, 0, os.sched_getaffinity(0))
        os.sched_setaffinity(0, {0})
        for sysctl in SYSCTLS:
            undo.callback(sysctl.write_text, sysctl.read_text())
        # Make the root mount shared, as it is on a node that runs systemd.
        if "shared" not in run("findmnt", "-no", "PROPAGATION", "/").stdout:
            run("mount", "--make-rshared", "/")
            undo.callback(run, "mount", "--make-rprivate", "/")
        for directory in STATE:
            directory.mkdir(parents=True, exist_ok=True)
            run("mount", "-t", "tmpfs", "tmpfs", directory)
            undo.callback(run, "umount", "--lazy", directory)
        DAEMONS.mkdir()
        undo.callback(remove_cgroup, CGROUPS / "kubepods")
        undo.callback(remove_cgroup, DAEMONS)

        (WORK / "pods").mkdir()
        (WORK / "containerd.toml").write_text(CONTAINERD_CONFIG)
        (WORK / "kubelet.json").write_text(json.dumps(KUBELET_CONFIG))
        node = Node()
        node.start_daemon("containerd", "--config", WORK / "containerd.toml")
        node.wait_for(SOCKET.exists, "containerd to listen")
        ctr: list[Word] = [
            node.programs / "ctr",
            "--connect-timeout",
            f"{TIMEOUT_S}s",
            "--namespace",
            "k8s.io",
        ]
        run(*ctr, "images", "import", prepared("kubelet") / "image.tar", timeout=TIMEOUT_S)
        node.start_kubelet()
        yield node
