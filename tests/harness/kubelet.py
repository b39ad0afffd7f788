"""A standalone kubelet on containerd, in the guest. Its pods are static pods on the host's network."""

import contextlib
import json
import os
import signal
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from .needs import TARGET, conda_env, prepared
from .process import Word, run, wait_until
from .rdma import ADDRESS

Json = dict[str, Any]

IMAGE = "localhost/test:1"
WORK = Path("/run/kubernetes")
SOCKET = Path("/run/containerd/containerd.sock")
POD_LOGS = Path("/var/log/pods")
CHECKPOINT = Path("/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint")
STATE = [WORK, SOCKET.parent, POD_LOGS, Path("/var/lib/containerd"), Path("/var/lib/kubelet")]
CGROUPS = Path("/sys/fs/cgroup")
DAEMONS = CGROUPS / "kubernetes-daemons"
# What a kubelet sets.
SYSCTLS = [Path("/proc/sys", name) for name in ("vm/overcommit_memory", "kernel/panic")]
PATIENCE = 400

CONTAINERD_CONFIG = f"""
version = 2
[timeouts]
"io.containerd.timeout.task.state" = "{PATIENCE}s"
"io.containerd.timeout.shim.cleanup" = "{PATIENCE}s"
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
    "runtimeRequestTimeout": f"{PATIENCE}s",
    "localStorageCapacityIsolation": False,
    "evictionHard": {"memory.available": "1Mi"},
    "crashLoopBackOff": {"maxContainerRestartPeriod": "1s"},
    "featureGates": {"KubeletCrashLoopBackOffMax": True},
}


def shipped(name: str) -> Json:
    """One of the manifests in packaging/kubernetes."""
    manifest: Json = json.loads((prepared("kubelet") / f"{name}.json").read_text())
    return manifest


def replace_file(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}")
    draft.write_text(text)
    draft.rename(path)


class Pod:
    def __init__(self, node: "Node", name: str):
        self.node, self.name = node, name
        # The kubelet adds its host name.
        self.full_name = f"{name}-{os.uname().nodename}"

    def log(self, container: str = "main", restarts: int = 0) -> str:
        """What `kubectl logs` would print, for one run of the container."""
        text = ""
        for file in POD_LOGS.glob(f"*_{self.full_name}_*/{container}/{restarts}.log"):
            with contextlib.suppress(FileNotFoundError):
                text += "".join(line.split(" ", 3)[-1] for line in file.read_text().splitlines(True))
        return text

    def wait_for_log(self, text: str, container: str = "main", restarts: int = 0) -> str:
        self.node.wait_for(lambda: text in self.log(container, restarts), f"{text!r} from {self.name}")
        return self.log(container, restarts)

    def delete(self) -> None:
        (WORK / f"pods/{self.name}.json").unlink()


class Node:
    def __init__(self) -> None:
        self.programs = prepared("kubelet") / "bin"
        self.kubelet_pid = 0
        # Until the checkpoint is newer, it is an earlier kubelet's.
        self.stale_until = 0

    def start_daemon(self, *command: Word) -> int:
        """In a cgroup, by which its own daemons are found again. It outlives the test that starts it."""
        script = f'echo $$ >{DAEMONS}/cgroup.procs; setsid "$@" >>{WORK}/daemons.log 2>&1 & echo $!'
        # Under emulation, Go's spinning threads and its collector take most of the time.
        env = {"PATH": f"{self.programs}:{os.environ['PATH']}", "GOMAXPROCS": "1", "GOGC": "400"}
        return int(run("sh", "-c", script, "sh", *command, env=env).stdout)

    def start_kubelet(self) -> None:
        program = conda_env("kubelet") / "bin/kubelet"
        options: list[Word] = ["--config", WORK / "kubelet.json", "--node-ip", ADDRESS]
        options += ["--housekeeping-interval", "10m"]
        self.kubelet_pid = self.start_daemon(program, *options)

    def restart_kubelet(self) -> None:
        os.kill(self.kubelet_pid, signal.SIGKILL)
        members = DAEMONS / "cgroup.procs"
        wait_until(lambda: str(self.kubelet_pid) not in members.read_text().split(), "the kubelet to end")
        self.stale_until = CHECKPOINT.stat().st_mtime_ns
        self.start_kubelet()

    def add(self, name: str, spec: Json, mounts: Mapping[str, Word] | None = None) -> Pod:
        """Runs `spec` on our image and this machine's programs. `mounts` maps its paths to ours."""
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
        """The kubelet's record of healthy and allocated units. Without an API server it has no other."""
        is_current = CHECKPOINT.exists() and CHECKPOINT.stat().st_mtime_ns > self.stale_until
        data: Json = json.loads(CHECKPOINT.read_text())["Data"] if is_current else {}
        return data

    def healthy(self, resource: str) -> set[str]:
        return set(self.checkpoint().get("RegisteredDevices", {}).get(resource) or [])

    def wait_for(self, condition: Callable[[], object], what: str) -> None:
        """Polls slowly, since the kubelet needs the processors."""
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert time.monotonic() < deadline, f"waited in vain for {what}\n{self.report()}"
            time.sleep(1)

    def report(self) -> str:
        logs = [f"--- {file}\n{file.read_text()[-1500:]}" for file in POD_LOGS.glob("*/*/*.log")]
        complaints = [
            line[:400]
            for line in (WORK / "daemons.log").read_text().splitlines()
            if line.startswith("E") or "level=error" in line or "denied" in line or "Failed" in line
        ]
        return "\n".join([*logs, "--- the daemons", *complaints[-15:]])


def remove_cgroup(top: Path) -> None:
    if top.exists():
        (top / "cgroup.kill").write_text("1")
        wait_until(lambda: "populated 0" in (top / "cgroup.events").read_text(), f"{top} to empty")
        for directory, _, _ in os.walk(top, topdown=False):
            os.rmdir(directory)


@contextlib.contextmanager
def kubernetes_node() -> Iterator[Node]:
    conda_env("kubelet")
    with contextlib.ExitStack() as undo:
        # On a busy host, waking the other emulated CPU takes so long that the kubelet's calls time out.
        undo.callback(os.sched_setaffinity, 0, os.sched_getaffinity(0))
        os.sched_setaffinity(0, {0})
        for sysctl in SYSCTLS:
            undo.callback(sysctl.write_text, sysctl.read_text())
        # As under systemd.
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
            f"{PATIENCE}s",
            "--namespace",
            "k8s.io",
        ]
        run(*ctr, "images", "import", prepared("kubelet") / "image.tar", timeout=PATIENCE)
        node.start_kubelet()
        yield node
