"""Makes the guest machine `cluster` a Kubernetes node: a kubelet on containerd 2.

Tests read the containers' log files in place of `kubectl logs`.
"""

import contextlib
import json
import os
import re
import shutil
import signal
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from .api_server import ApiError, ApiServer, Json
from .control_plane import GUEST_ADDRESS
from .needs import ROOT, conda_env, prepared
from .process import Word, run, wait_until
from .proxy import workers
from .rdma import ADDRESS
from .service_proxy import service_proxy

T = TypeVar("T")

# The image of the tests' containers, and of every pod's sandbox: see tests/needs/cluster.sh.
IMAGE = "rdma-tools:1"
# Where scripts/guest puts the control plane's files.
CONTROL_PLANE = Path("/run/control/cluster")
# Holds the daemons' configuration and log.
WORK = Path("/run/kubernetes")
SOCKET = Path("/run/containerd/containerd.sock")
POD_LOGS = Path("/var/log/pods")
DEFAULT_ROOT = Path("/var/lib/kubelet")
CHECKPOINT = DEFAULT_ROOT / "device-plugins/kubelet_internal_checkpoint"
# The directories that get a tmpfs while the node runs, so that it leaves nothing behind.
STATE = [WORK, SOCKET.parent, POD_LOGS, DEFAULT_ROOT, Path("/var/lib/containerd"), Path("/opt/rdmaproxy")]
CGROUPS = Path("/sys/fs/cgroup")
# The cgroup of containerd, the kubelet and their children.
DAEMONS = CGROUPS / "kubernetes-daemons"
# The limit for every wait, and for the daemons' own calls. They are very slow under emulation.
TIMEOUT_S = 400
# Under emulation, Go's spinning threads and its collector take most of the time.
GO_SETTINGS = {"GOMAXPROCS": "1", "GOGC": "400"}

CONTAINERD_CONFIG = """
version = 3
[timeouts]
"io.containerd.timeout.task.state" = "{timeout}s"
"io.containerd.timeout.shim.load" = "{timeout}s"
"io.containerd.timeout.shim.cleanup" = "{timeout}s"
[plugins."io.containerd.cri.v1.images".pinned_images]
sandbox = "docker.io/library/{image}"
[plugins."io.containerd.cri.v1.runtime".cni]
bin_dirs = ["{root}/usr/lib/cni"]
conf_dir = "{work}/cni"
use_internal_loopback = true
[plugins."io.containerd.cri.v1.runtime".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options.BinaryName = "{runc}"
[plugins."io.containerd.cri.v1.runtime".containerd.runtimes.rdmaproxy-runsc]
runtime_type = "io.containerd.runc.v2"
options.BinaryName = "{checkout}/tests/harness/runsc-for-runc-shim"
"""
# Pods have the upper half of the network that leads to the API server.
POD_NETWORK = {
    "cniVersion": "1.0.0",
    "name": "pods",
    "type": "ptp",
    "ipam": {
        "type": "host-local",
        "subnet": "10.96.0.128/25",
        "routes": [{"dst": "0.0.0.0/0"}],
        "dataDir": str(WORK / "addresses"),
    },
}
KUBELET_CONFIG = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "containerRuntimeEndpoint": f"unix://{SOCKET}",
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


class Pod:
    """A pod on the node."""

    def __init__(self, node: "Node", name: str, namespace: str = "default"):
        self.node, self.name, self.namespace = node, name, namespace

    def log(self, container: str = "*", restarts: int = 0, stream: str | None = None) -> str:
        """Returns what `kubectl logs` would print for the run of the container that followed `restarts`.

        With `stream`, which is "stdout" or "stderr", it returns only what was written there.
        """
        text = ""
        for file in POD_LOGS.glob(f"{self.namespace}_{self.name}_*/{container}/{restarts}.log"):
            with contextlib.suppress(FileNotFoundError):
                # Each line is `TIME STREAM TAG TEXT`. The last may not be complete yet.
                records = (line.split(" ", 3) for line in file.read_text().splitlines(True))
                text += "".join(each[3] for each in records if len(each) == 4 and stream in (None, each[1]))
        return text

    def wait_for_log(self, text: str, container: str = "*", restarts: int = 0) -> str:
        """Waits until the container's log has `text`, and returns the whole log."""
        self.node.wait_for(lambda: text in self.log(container, restarts), f"{text!r} from {self.name}")
        return self.log(container, restarts)

    def wait_for_notice(self, cause: str, container: str = "*") -> None:
        """Waits until the container's program has named `cause` on its own standard error.

        A notice is the line in which the preload, rdmaproxy's library in the program, says why a call failed.
        """
        notice = re.compile(rf"^rdmaproxy: .* failed with E[A-Z]+: .*{re.escape(cause)}", re.MULTILINE)
        self.node.wait_for(
            lambda: notice.search(self.log(container, stream="stderr")),
            f"a notice of {cause!r} from {self.name}",
        )

    def wait_for_event(self, text: str) -> None:
        """Waits until `kubectl describe` would show `text` among the pod's events."""

        def events() -> str:
            every = self.node.api.items("Event", self.namespace)
            return "\n".join(
                each.get("message", "") for each in every if each["involvedObject"]["name"] == self.name
            )

        self.node.wait_for(lambda: text in events(), f"the event {text!r} of {self.name}")

    def assert_steady(self) -> None:
        """Asserts that the pod's `steady_traffic` still runs, and has never failed or started over."""
        rounds = self.log().count("round")
        self.node.wait_for(
            lambda: self.log().count("round") > rounds + 1 or "failed" in self.log(), "traffic"
        )
        assert "failed" not in self.log() and self.log().count("round 1\n") == 1, self.log()

    def delete(self) -> None:
        """Deletes the pod. The kubelet stops it some time later."""
        self.node.api.delete("Pod", self.name, self.namespace)


class Node:
    """The running kubelet and containerd. `kubernetes_node` makes one."""

    def __init__(self, root_directory: Path) -> None:
        self.api = ApiServer(CONTROL_PLANE / "guest-admin")
        self.root_directory = root_directory
        self.programs = prepared("cluster") / "root/usr/bin"
        self.kubelet_pid = 0
        # The checkpoint's mtime when the last kubelet was killed. Until it is newer, it is out of date.
        self.stale_until = 0

    def start_daemon(self, *command: Word) -> int:
        """Starts a daemon that outlives the current test, and returns its pid.

        It runs in the cgroup `DAEMONS`, through which it and its children are killed at the end.
        """
        script = f'echo $$ >{DAEMONS}/cgroup.procs; setsid "$@" >>{WORK}/daemons.log 2>&1 & echo $!'
        env = {"PATH": f"{self.programs}:{prepared('runsc')}:{os.environ['PATH']}", **GO_SETTINGS}
        return int(run("sh", "-c", script, "sh", *command, env=env).stdout)

    def start_kubelet(self) -> None:
        """Starts the kubelet, and does not wait for it to be ready."""
        options: list[Word] = [
            "--config",
            WORK / "kubelet.json",
            "--kubeconfig",
            CONTROL_PLANE / "guest-kubelet",
        ]
        options += ["--root-dir", self.root_directory, "--node-ip", ADDRESS, "--housekeeping-interval", "10m"]
        self.kubelet_pid = self.start_daemon(conda_env("cluster") / "bin/kubelet", *options)

    def stop_kubelet(self) -> None:
        """Kills the kubelet with SIGKILL. Pods keep running."""
        os.kill(self.kubelet_pid, signal.SIGKILL)
        members = DAEMONS / "cgroup.procs"
        wait_until(lambda: str(self.kubelet_pid) not in members.read_text().split(), "the kubelet to end")
        self.stale_until = CHECKPOINT.stat().st_mtime_ns if CHECKPOINT.exists() else 0

    def ctr(self, *arguments: Word) -> str:
        options = ["--connect-timeout", f"{TIMEOUT_S}s", "--namespace", "k8s.io"]
        return run(self.programs / "ctr", *options, *arguments, env=GO_SETTINGS, timeout=TIMEOUT_S).stdout

    def install(self, values: Json) -> Pod:
        """Installs or upgrades the chart, and returns the driver's pod once the webhook is ready.

        A webhook that is slow under emulation must not be passed over; the call fails, and `add` repeats it.
        """
        before = {pod["metadata"]["name"] for pod in self.api.items("Pod", "kube-system")}
        webhook = {"failurePolicy": "Fail", "timeoutSeconds": 30}
        (WORK / "values.json").write_text(json.dumps({"webhook": webhook, **values}))
        run(
            *(conda_env("kubernetes-lint") / "bin/helm", "upgrade", "--install", "rdmaproxy"),
            *(
                ROOT / "packaging/helm/rdmaproxy",
                "--namespace",
                "kube-system",
                "--values",
                WORK / "values.json",
            ),
            # The API server validates the objects too, and Helm is slow to read its schemas.
            "--disable-openapi-validation",
            # A test may have edited an object of the release.
            "--force-conflicts",
            env={"KUBECONFIG": self.api.kubeconfig, **GO_SETTINGS},
            timeout=TIMEOUT_S,
        )

        def new_driver() -> str | None:
            names = {pod["metadata"]["name"] for pod in self.api.items("Pod", "kube-system")} - before
            return next((name for name in names if "webhook" not in name), None)

        name = self.wait_for(new_driver, "the driver's pod")
        deployment = ("Deployment", "rdmaproxy-webhook", "kube-system")
        self.wait_for(lambda: self.api.get(*deployment)["status"].get("readyReplicas"), "the webhook")
        return Pod(self, name, "kube-system")

    def add(self, name: str, spec: Json) -> Pod:
        """Creates a pod from the pod spec `spec`."""

        def create() -> bool:
            try:
                return bool(self.api.create("Pod", name, {"terminationGracePeriodSeconds": 1, **spec}))
            except ApiError as error:
                if "failed calling webhook" not in str(error):
                    raise
                print(error)
                return False

        self.wait_for(create, f"the webhook to answer for {name}")
        return Pod(self, name)

    def endpoint_of(self, service: str, namespace: str) -> tuple[str, int]:
        """Returns the address and port of a pod behind a Service. Any thread may call it."""
        slices = ApiServer(self.api.kubeconfig).items("EndpointSlice", namespace)
        own = [each for each in slices if each["metadata"]["labels"]["kubernetes.io/service-name"] == service]
        return (own[0]["endpoints"] or [])[0]["addresses"][0], own[0]["ports"][0]["port"]

    def checkpoint(self) -> Json:
        """Returns the kubelet's record of healthy and allocated units, or {} until this kubelet writes it."""
        is_current = CHECKPOINT.exists() and CHECKPOINT.stat().st_mtime_ns > self.stale_until
        data: Json = json.loads(CHECKPOINT.read_text())["Data"] if is_current else {}
        return data

    def healthy(self, resource: str) -> set[str]:
        """Returns the ids of the units of `resource` that the kubelet knows to be healthy."""
        return set(self.checkpoint().get("RegisteredDevices", {}).get(resource) or [])

    def wait_for(self, condition: Callable[[], T | None], what: str) -> T:
        """Returns what `condition` gives once that is true. It polls slowly, for the kubelet's sake."""
        deadline = time.monotonic() + TIMEOUT_S
        while not (value := condition()):
            assert time.monotonic() < deadline, f"timed out waiting for {what}\n{self.report()}"
            time.sleep(1)
        return value

    def report(self) -> str:
        """Returns the end of each container's log and the daemons' last errors, to explain a timeout."""
        logs = [f"--- {file}\n{file.read_text()[-1500:]}" for file in POD_LOGS.glob("*/*/*.log")]
        events = [each.get("message", "") for each in self.api.items("Event") if each["type"] == "Warning"]
        errors = [
            line[:600]
            for line in (WORK / "daemons.log").read_text().splitlines()
            if line.startswith("E") or "level=error" in line or "denied" in line or "Failed" in line
        ]
        return "\n".join([*logs, "--- the events", *events[-10:], "--- the daemons", *errors[-15:]])


def remove_cgroup(top: Path) -> None:
    """Kills every process in a cgroup and below it, and removes those cgroups."""
    if top.exists():
        (top / "cgroup.kill").write_text("1")
        wait_until(lambda: "populated 0" in (top / "cgroup.events").read_text(), f"{top} to empty", TIMEOUT_S)
        for directory, _, _ in os.walk(top, topdown=False):
            os.rmdir(directory)


def prepare_machine(undo: contextlib.ExitStack, root_directory: Path) -> None:
    """Sets the guest up as a node. Only nodes run on this machine, so the settings stay."""
    # On a busy host, waking the other emulated CPU takes so long that the kubelet's calls time out.
    os.sched_setaffinity(0, {0})
    run("mount", "--make-rshared", "/")
    for directory in dict.fromkeys([*STATE, root_directory]):
        directory.mkdir(parents=True, exist_ok=True)
        run("mount", "-t", "tmpfs", "tmpfs", directory)
        undo.callback(run, "umount", "--lazy", directory)
    for setting in ("ip_forward", "conf/eth2/proxy_arp"):
        Path("/proc/sys/net/ipv4", setting).write_text("1")
    # With these, containerd runs every container under its AppArmor profile.
    unpacked = prepared("cluster") / "root"
    if not os.path.ismount("/sys/kernel/security"):
        run("mount", "-t", "securityfs", "securityfs", "/sys/kernel/security")
    shutil.copy(next(unpacked.glob("**/sbin/apparmor_parser")), "/sbin/")


def remove_leftovers(api: ApiServer, workers_before: set[int]) -> None:
    """Removes the node, its pods, the chart and the grants, once their processes have been killed."""
    helm = conda_env("kubernetes-lint") / "bin/helm"
    env: dict[str, Word] = {"KUBECONFIG": api.kubeconfig, **GO_SETTINGS}
    run(helm, "uninstall", "rdmaproxy", "-n", "kube-system", "--ignore-not-found", env=env, timeout=TIMEOUT_S)
    for namespace in ("default", "kube-system"):
        api.request("DELETE", f"/api/v1/namespaces/{namespace}/pods?gracePeriodSeconds=0")
    api.delete("Node")
    for grant in json.loads(run("rdmaproxy", "grant", "list", "--json").stdout)["grants"]:
        run("rdmaproxy", "grant", "remove", grant["name"])
    run("rm", "-rf", "/run/rdmaproxy/kubelet", "/dev/rdmaproxy-nodes", "/var/run/cdi")
    wait_until(lambda: workers() <= workers_before, "the workers to end", TIMEOUT_S)


@contextlib.contextmanager
def kubernetes_node(root_directory: Path = DEFAULT_ROOT) -> Iterator[Node]:
    """Runs containerd and a kubelet with this `--root-dir`, and afterwards kills them and their pods."""
    node = Node(root_directory)
    with contextlib.ExitStack() as undo:
        undo.callback(remove_leftovers, node.api, workers())
        prepare_machine(undo, root_directory)
        DAEMONS.mkdir()
        undo.callback(remove_cgroup, CGROUPS / "kubepods")
        undo.callback(remove_cgroup, DAEMONS)
        undo.enter_context(service_proxy(GUEST_ADDRESS, node.endpoint_of))

        paths = {"root": prepared("cluster") / "root", "runc": conda_env("runc") / "bin/runc"}
        config = CONTAINERD_CONFIG.format(timeout=TIMEOUT_S, image=IMAGE, work=WORK, checkout=ROOT, **paths)
        (WORK / "containerd.toml").write_text(config)
        (WORK / "cni").mkdir()
        (WORK / "cni/pods.conf").write_text(json.dumps(POD_NETWORK))
        (WORK / "kubelet.json").write_text(json.dumps(KUBELET_CONFIG))
        node.start_daemon("containerd", "--config", WORK / "containerd.toml")
        node.wait_for(SOCKET.exists, "containerd to listen")
        node.ctr("images", "import", "--local", prepared("cluster") / "images.tar")
        node.start_kubelet()
        yield node
