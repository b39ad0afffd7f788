"""Tests the device plugin in the pod of the shipped DaemonSet, under a real kubelet on containerd.

Pods start slowly under emulation, so the tests share them, and some rely on running in the order written.
"""

import contextlib
import json
import os
import signal
from pathlib import Path

import pytest

from harness import TARGET, Rxe, listening, run, traffic, wait_until, workers
from harness.kubelet import WORK, kubernetes_node, replace_file, shipped

# The machine `numa` has NICs on a NUMA node. The timeout allows for an emulated kubelet on a busy host.
pytestmark = [pytest.mark.machine("numa"), pytest.mark.needs("kubelet"), pytest.mark.timeout(1200)]

CONFIG_FILE = WORK / "config/config.json"
CONFIG = {
    "periodicUpdateInterval": 300,
    "configList": [
        {"resourceName": "hca", "rdmaHcaMax": 20, "devices": ["eth0"]},
        {"resourceName": "late", "rdmaHcaMax": 2, "selectors": {"ifNames": ["d2"]}},
        {
            "resourceName": "nic",
            "resourcePrefix": "example.com",
            "perDevice": True,
            "selectors": {"linkTypes": ["ether"]},
        },
        {
            "resourceName": "limited",
            "rdmaHcaMax": 1,
            "selectors": {"vendors": ["8086"], "drivers": ["e1000e"]},
            "policy": {"limits": {"pds": 0}},
        },
    ],
}
# The name of the container in the plugin's pod.
PLUGIN = "device-plugin"
# Where the plugin keeps a symbolic link from each allocation to its grant.
LINKS = Path("/run/rdmaproxy/kubelet")
# With -e it sleeps on completion events. Two ends that poll would leave no CPU for their workers.
PINGPONG = "ibv_rc_pingpong -d rxe0 -g 1 -n 50 -c -e"
# Prints the devices that a container has in sysfs, in /dev and in libibverbs, and its user id.
SHOW = (
    "cd /sys/class/infiniband; echo sys *; cd /dev/infiniband; echo dev uverbs*;"
    "echo verbs $(ibv_devices | grep -o 'rxe[0-9]' | sort); echo user $(id -u);"
)


def container(script, limits=None, name="main"):
    """Returns the example pod's container, changed to run `script` and to ask for the resources `limits`."""
    example = shipped("example-pod")["spec"]["containers"][0]
    resources = {"limits": limits or example["resources"]["limits"]}
    return example | {"name": name, "command": ["sh", "-c", script], "resources": resources}


def spec(*containers, **fields):
    """Returns the example pod's spec (not root, the runtime's seccomp profile) with these containers."""
    return shipped("example-pod")["spec"] | {"containers": list(containers)} | fields


def grant_of(pod):
    """Returns the name and the worker's pid of the grant of the pod's container `main`, or None."""
    for link in LINKS.iterdir():
        with contextlib.suppress(FileNotFoundError):
            record = json.loads((link / "grant.json").read_text())
            if record["owner"] == f"kubelet default/{pod.full_name}/main":
                return link.resolve().name, record["manifest"]["worker_pid"]
    return None


def plugin_pid():
    return int(run("pgrep", "-f", "^/opt/rdmaproxy/bin/rdmaproxy device-plugin").stdout)


@pytest.fixture(scope="module")
def devices():
    """Adds rxe1, which is on no NUMA node, and rxe3 on node 0. The guest's own rxe0 is on node 1."""
    numa_node = Path("/sys/class/net/eth1/device").resolve().parent / "numa_node"
    numa_node.write_text("0")
    run("ip", "link", "set", "eth1", "up")
    run("rdma", "link", "add", "rxe3", "type", "rxe", "netdev", "eth1")
    second = Rxe.add(1)
    yield
    second.remove()
    run("rdma", "link", "delete", "rxe3")
    run("ip", "link", "set", "eth1", "down")
    numa_node.write_text("1")


@pytest.fixture(scope="module")
def node(devices):
    """The Kubernetes node. Afterwards, whatever the plugin left on the machine is removed."""
    workers_before = workers()
    try:
        with kubernetes_node() as node:
            yield node
    finally:
        for grant in Path("/run/rdmaproxy/grants").glob("pod-*"):
            run("rdmaproxy", "grant", "remove", grant.name)
        run("rm", "-rf", LINKS, "/opt/rdmaproxy", *Path("/var/run/cdi").glob("rdmaproxy.io-allocation_*"))
    wait_until(lambda: workers() <= workers_before, "the workers to end")


@pytest.fixture(scope="module")
def plugin(node):
    """The plugin's pod, once the kubelet has its resources."""
    CONFIG_FILE.parent.mkdir()
    CONFIG_FILE.write_text(json.dumps(CONFIG))
    template = shipped("daemonset")["spec"]["template"]["spec"]
    template["containers"][0]["command"] = ["/build/rdmaproxy"]
    pod = node.add("rdmaproxy", template, {"/config": CONFIG_FILE.parent, "/build": TARGET / "debug"})
    counts = {"rdma/hca": 20, "rdma/limited": 1, "example.com/nic": 3}
    node.wait_for(lambda: {name: len(node.healthy(name)) for name in counts} == counts, "the resources")
    return pod


@pytest.fixture(scope="module")
def server(node, plugin):
    """A pod that serves one ping-pong, and then runs traffic to itself until it is deleted."""
    script = f"{SHOW} echo env $RDMAPROXY_DEVICES; {PINGPONG}; echo status $?; exec steady_traffic"
    return node.add("server", spec(container(script)))


@pytest.fixture(scope="module")
def client(node, server):
    """The other end of the ping-pong. To save a pod, it also has an init container and two resources."""
    node.wait_for(listening, "the server to listen")
    main = container(
        f"{SHOW} {PINGPONG} 127.0.0.1; echo status $?; exec sleep inf", {"rdma/hca": 1, "example.com/nic": 3}
    )
    init = container("ibv_devinfo -d rxe0; echo status $?", name="init")
    with traffic(100):
        pod = node.add("client", spec(main, initContainers=[init]))
        pod.wait_for_log("status")
    return pod


def assert_steady(server):
    """Asserts that the server's traffic still runs, and has never failed or started over."""
    rounds = server.log().count("round")
    server.node.wait_for(
        lambda: server.log().count("round") > rounds + 1 or "failed" in server.log(), "traffic"
    )
    assert "failed" not in server.log() and server.log().count("round 1\n") == 1, server.log()


def test_a_non_root_pod_sees_only_its_device(server):
    assert "sys rxe0\ndev uverbs0\nverbs rxe0\nuser 1000\nenv rxe0\n" in server.wait_for_log("env ")


def test_two_pods_talk(server, client):
    for log in (pod.wait_for_log("status") for pod in (server, client)):
        assert "50 iters in" in log and "invalid data" not in log and "status 0" in log, log


def test_an_init_container_and_a_container_with_two_resources(client):
    assert "status 0" in client.log("init")
    assert "sys rxe0 rxe1 rxe3\ndev uverbs0 uverbs1 uverbs2\nverbs rxe0 rxe1 rxe3\n" in client.log()


def test_the_kubelet_learns_numa_nodes_0_1_and_none(node, client):
    [entry] = (
        each for each in node.checkpoint()["PodDeviceEntries"] if each["ResourceName"] == "example.com/nic"
    )
    assert entry["DeviceIDs"] == {"0": ["rxe3/0"], "1": ["rxe0/0"], "-1": ["rxe1/0"]}


def test_deleting_a_pod_removes_its_worker(node, server, client):
    _, worker = grant_of(client)
    assert worker in workers()
    client.delete()
    node.wait_for(lambda: worker not in workers() and not grant_of(client), "its worker to end")
    assert_steady(server)


def test_a_pod_without_seccomp_is_told_what_to_set(node, plugin):
    pod = node.add(
        "unconfined", spec(container("ibv_devinfo; echo status $?"), securityContext={"runAsUser": 1000})
    )
    pod.wait_for_notice("set securityContext.seccompProfile.type to RuntimeDefault")
    assert "hca_id" not in pod.wait_for_log("status")
    pod.delete()


def test_without_cdi_a_containers_spec_is_checked_as_the_hook_would(node, plugin):
    def devinfo(name, wrapper="", **context):
        """Returns a container that runs ibv_devinfo, with `context` added to its security context."""
        made = container(f"{wrapper} ibv_devinfo; echo status $?", name=name)
        return made | {"securityContext": made["securityContext"] | context}

    capable = spec(
        devinfo("tracer", capabilities={"add": ["SYS_PTRACE"]}),
        devinfo("admin", capabilities={"add": ["SYS_ADMIN"]}),
        devinfo("own-filter", "/programs/without_netlink", seccompProfile={"type": "Unconfined"}),
    )
    pods = [node.add("capable", capable), node.add("host-pid", spec(devinfo("main"), hostPID=True))]
    for pod, name, reason in [
        (pods[0], "tracer", "allows pidfd_getfd"),
        (pods[0], "admin", "CAP_SYS_ADMIN"),
        (pods[0], "own-filter", "allows pidfd_getfd"),
        (pods[1], "main", "shares a pid namespace"),
    ]:
        assert "hca_id" not in pod.wait_for_log("status", name), name
        pod.wait_for_notice(reason, name)
    for pod in pods:
        pod.delete()


def test_a_bad_reload_keeps_the_configuration_and_a_good_one_replaces_it(node, plugin):
    replace_file(CONFIG_FILE, json.dumps({"configList": [CONFIG["configList"][0] | {"rdmaHcaMax": -1}]}))
    plugin.wait_for_log("keeping the previous configuration: ./config.json: configList[0].rdmaHcaMax", PLUGIN)
    assert len(node.healthy("rdma/hca")) == 20 and len(node.healthy("example.com/nic")) == 3
    added = {"resourceName": "added", "rdmaHcaMax": 2, "devices": ["eth0"]}
    replace_file(CONFIG_FILE, json.dumps({"configList": [*CONFIG["configList"], added]}))
    node.wait_for(lambda: node.healthy("rdma/added") == {"0", "1"}, "the new resource")


def test_health_follows_hot_plug_and_the_port(node, plugin, request):
    def wait_for_units(*units):
        node.wait_for(lambda: node.healthy("rdma/late") == set(units), f"the healthy units to be {units}")

    wait_for_units()
    late = Rxe.add(2)
    request.addfinalizer(late.remove)
    wait_for_units("0", "1")
    run("ip", "link", "set", late.netdev, "down")
    wait_for_units()
    run("ip", "link", "set", late.netdev, "up")
    wait_for_units("0", "1")
    run("rdma", "link", "delete", late.name)
    wait_for_units()
    plugin.wait_for_log(f"rdma/late: {late.name} has left the host", PLUGIN)
    run("rdma", "link", "add", late.name, "type", "rxe", "netdev", late.netdev)
    wait_for_units("0", "1")


@pytest.fixture(scope="module")
def late_pod(node, plugin, server):
    """A pod that starts after the plugin was killed, and then the kubelet twice, while traffic ran."""
    assert_steady(server)
    grant = grant_of(server)
    killed = plugin_pid()
    os.kill(killed, signal.SIGKILL)
    plugin.wait_for_log("rdma/hca: registered", PLUGIN, restarts=1)
    assert plugin_pid() != killed
    for _ in range(2):
        node.restart_kubelet()
        node.wait_for(lambda: len(node.healthy("rdma/hca")) == 20, "the new kubelet to have the units")
    node.wait_for(lambda: node.healthy("rdma/limited"), "the new kubelet to have all resources")

    script = f"ibv_devinfo; echo status $?; {PINGPONG}; exec sleep 86399"
    pod = node.add("late-pod", spec(container(script, {"rdma/limited": 1}), restartPolicy="Always"))
    pod.wait_for_log("status")
    assert grant_of(server) == grant
    return pod


def test_traffic_survives_plugin_and_kubelet_restarts_and_a_new_pod_starts(server, late_pod):
    assert "status 0" in late_pod.log()
    assert_steady(server)


def test_a_resource_has_its_own_policy(late_pod):
    late_pod.wait_for_log("Couldn't allocate PD")
    late_pod.wait_for_notice("pds")


def test_a_container_starts_again_after_its_grant_and_rdma_ucm_have_gone(node, plugin, server, late_pod):
    """As after a reboot, the kubelet reuses the response that it stored, and does not call Allocate."""
    server.delete()
    name, worker = grant_of(late_pod)
    run("rdmaproxy", "grant", "remove", name)
    node.wait_for(lambda: run("rmmod", "rdma_ucm", check=False).status == 0, "rdma_ucm to be unused")
    try:
        plugin.wait_for_log("run `modprobe rdma_ucm`", PLUGIN, restarts=1)
        sleeper = wait_until(
            lambda: run("pgrep", "-fx", "sleep 86399", check=False).stdout, "its last command"
        )
        os.kill(int(sleeper), signal.SIGKILL)
        assert "status 0" in late_pod.wait_for_log("status", restarts=1)
        assert grant_of(late_pod)[1] != worker
        assert len(node.healthy("rdma/hca")) == 20
    finally:
        run("modprobe", "rdma_ucm")
        Path("/dev/infiniband/rdma_cm").chmod(0o666)
