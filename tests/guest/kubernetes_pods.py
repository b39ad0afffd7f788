"""The pods and the checks that the tests of both Kubernetes drivers use."""

import os
from pathlib import Path

from harness import ROOT, cuse_nodes, listening, resources, run, traffic, workers
from harness.api_server import parse_yaml
from harness.inspection import status
from harness.kubelet import IMAGE

# With -e it sleeps on completion events. Two ends that poll would leave no CPU for their workers.
PINGPONG = "ibv_rc_pingpong -d rxe0 -g 1 -n 50 -c -e"
# Prints the devices that a container has in sysfs, in /dev and in libibverbs, and its user id.
SHOW = (
    "cd /sys/class/infiniband; echo sys *; cd /dev/infiniband; echo dev uverbs*;"
    "echo verbs $(ibv_devices | grep -o 'rxe[0-9]' | sort); echo user $(id -u);"
)
# The values of the chart that make a RuntimeClass for gVisor.
GVISOR = {"runtimeClass": {"create": True, "name": "gvisor-rdma", "handler": "rdmaproxy-runsc"}}
OUR_PROFILE = {"type": "Localhost", "localhostProfile": "rdmaproxy/default.json"}


def shipped(name):
    """Returns the objects of packaging/kubernetes/NAME.yaml."""
    return parse_yaml((ROOT / f"packaging/kubernetes/{name}.yaml").read_text())


def container(script, resources, name="main", **context):
    """Returns a container as people write one for RDMA: root, IPC_LOCK, and no seccomp profile."""
    context = {"capabilities": {"add": ["IPC_LOCK"]}, **context}
    fields = {"command": ["sh", "-c", script], "resources": resources, "securityContext": context}
    return {"name": name, "image": IMAGE, **fields}


def spec(*containers, **fields):
    """Returns a pod's spec. Soft-RoCE moves data only on the host's network."""
    return {"containers": list(containers), "hostNetwork": True, "restartPolicy": "Never", **fields}


def grants_of(pod):
    """Returns what `rdmaproxy status` says of the pod's grants."""
    return [grant for grant in status()["grants"] if grant["pod"] == pod.name]


def assert_pingpong(pod, container="main"):
    log = pod.wait_for_log("status", container)
    assert "50 iters in" in log and "invalid data" not in log and "status 0" in log, log


def assert_moves_data_under_runsc(node, resources, **fields):
    """Runs a gVisor pod that has a ping-pong with this machine, and then exceeds its one queue pair."""
    script = f"cat /proc/version; {SHOW} {PINGPONG}; echo status $?; steady_traffic; echo ended $?"
    with traffic(100):
        pod = node.add("gvisor", spec(container(script, resources), runtimeClassName="gvisor-rdma", **fields))
        node.wait_for(listening, "the pod to listen")
        assert "invalid data" not in run(*PINGPONG.split(), "127.0.0.1", timeout=400).stdout
        assert_pingpong(pod)
    pod.wait_for_notice("qps: asked 1, used 1, limit 1")
    log = pod.wait_for_log("ended 1")
    assert "sys rxe0\ndev uverbs0\nverbs rxe0\n" in log
    # gVisor reports a kernel of its own.
    assert "Linux version" in log and os.uname().release not in log
    pod.delete()


def assert_runs_in_a_user_namespace(node, resources, **fields):
    """Runs a pod with `hostUsers: false`. It cannot be on the host's network, so it only makes objects."""
    script = f"echo map $(cat /proc/self/uid_map); {SHOW} ibv_rc_pingpong -d rxe0 -e"
    pod = node.add(
        "own-users", spec(container(script, resources), hostNetwork=False, hostUsers=False, **fields)
    )
    log = pod.wait_for_log("user 0\n")
    assert "sys rxe0\ndev uverbs0\nverbs rxe0\n" in log and "map 0 " in log and "map 0 0 " not in log, log
    node.wait_for(
        lambda: [grant["resources"]["mrs"]["used"] for grant in grants_of(pod)] == [1], "a memory region"
    )
    pod.delete()


def traces():
    """Returns all that grants have on this machine, but for their logs."""
    places = ["/run/rdmaproxy/grants", "/run/rdmaproxy/hooks", "/run/rdmaproxy/kubelet", "/var/run/cdi"]
    files = {str(file) for place in [*places, "/dev/rdmaproxy-nodes"] for file in Path(place).glob("*")}
    mounts = {line for line in Path("/proc/mounts").read_text().splitlines() if line.startswith("rdmaproxy-")}
    return (
        files | mounts | workers() | cuse_nodes() | {kind for kind in +resources() if kind in ("ctx", "mr")}
    )


def assert_deleting_pods_leaves(node, before):
    node.api.delete("Pod")
    node.wait_for(lambda: not node.api.items("Pod"), "the pods to go")
    node.wait_for(lambda: traces() <= before, "their grants to go")
