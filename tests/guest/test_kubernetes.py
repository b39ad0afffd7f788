"""Tests the device plugin and its webhook as the chart installs them, under a real kubelet on containerd 2.

Pods start slowly under emulation, so the tests share them, and some rely on running in the order written.
"""

import json
import os
import signal
from pathlib import Path

import pytest
from kubernetes_pods import (
    GVISOR,
    OUR_PROFILE,
    PINGPONG,
    SHOW,
    assert_deleting_pods_leaves,
    assert_moves_data_under_runsc,
    assert_pingpong,
    assert_runs_in_a_user_namespace,
    container,
    grants_of,
    shipped,
    spec,
    traces,
)

from harness import Rxe, listening, run, traffic, workers
from harness.kubelet import kubernetes_node

# The timeout allows for an emulated kubelet on a busy host.
pytestmark = [
    pytest.mark.machine("cluster"),
    pytest.mark.needs("cluster", "runsc"),
    pytest.mark.timeout(1200),
]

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
            "policy": {"limits": {"qps": 1}},
        },
    ],
}
# The kubelet's --root-dir. It keeps its device-plugins directory in /var/lib/kubelet all the same.
ROOT_DIRECTORY = Path("/data/kubelet")
VALUES = {"config": CONFIG, "kubeletDir": str(ROOT_DIRECTORY), **GVISOR}
HCA, LIMITED = ({"limits": {name: 1}} for name in ("rdma/hca", "rdma/limited"))


def wait_for_resources(node):
    counts = {"rdma/hca": 20, "rdma/limited": 1, "example.com/nic": 3}
    node.wait_for(lambda: {name: len(node.healthy(name)) for name in counts} == counts, "the resources")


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
def before():
    return traces()


@pytest.fixture(scope="module")
def node(devices, before):
    with kubernetes_node(ROOT_DIRECTORY) as node:
        yield node


@pytest.fixture(scope="module")
def plugin(node):
    """The plugin's pod, once the scheduler knows of its resources."""
    pod = node.install(VALUES)
    wait_for_resources(node)
    return pod


@pytest.fixture(scope="module")
def server(node, plugin):
    """The example pod, changed to serve one ping-pong, and then to run traffic until it is deleted."""
    [example] = shipped("example-pod")
    script = f"{SHOW} echo env $RDMAPROXY_DEVICES; {PINGPONG}; echo status $?; exec steady_traffic"
    example["spec"]["containers"][0] |= {"name": "main", "command": ["sh", "-c", script]}
    return node.add("server", example["spec"] | {"hostNetwork": True})


@pytest.fixture(scope="module")
def client(node, server):
    """The other end of the ping-pong. To save a pod, it also has an init container and two resources."""
    node.wait_for(listening, "the server to listen")
    script = f"{SHOW} cat /proc/self/attr/current; {PINGPONG} 127.0.0.1; echo status $?; exec sleep inf"
    main = container(script, {"limits": {"rdma/hca": 1, "example.com/nic": 3}})
    init = container("ibv_devinfo -d rxe0; echo status $?", HCA, name="init")
    with traffic(100):
        pod = node.add("client", spec(main, initContainers=[init]))
        pod.wait_for_log("status", "main")
    return pod


def test_a_non_root_pod_sees_only_its_device(server):
    assert "sys rxe0\ndev uverbs0\nverbs rxe0\nuser 1000\nenv rxe0\n" in server.wait_for_log("env ")


def test_two_pods_talk(server, client):
    assert_pingpong(server)
    assert_pingpong(client)


def test_a_pod_with_no_seccomp_profile_runs_under_ours_and_under_apparmor(node, client):
    [stored] = node.api.get("Pod", "client")["spec"]["containers"]
    assert stored["securityContext"]["seccompProfile"] == OUR_PROFILE
    assert "cri-containerd.apparmor.d (enforce)" in client.log("main")
    [grant] = (each for each in grants_of(client) if each["container"] == "main")
    assert (grant["namespace"], grant["isolation"]) == ("default", "strict")


def test_an_init_container_and_a_container_with_two_resources(client):
    assert "status 0" in client.log("init")
    assert "sys rxe0 rxe1 rxe3\ndev uverbs0 uverbs1 uverbs2\nverbs rxe0 rxe1 rxe3\n" in client.log("main")


def test_the_kubelet_learns_numa_nodes_0_1_and_none(node, client):
    [entry] = (
        each for each in node.checkpoint()["PodDeviceEntries"] if each["ResourceName"] == "example.com/nic"
    )
    assert entry["DeviceIDs"] == {"0": ["rxe3/0"], "1": ["rxe0/0"], "-1": ["rxe1/0"]}


def test_deleting_a_pod_removes_its_worker(node, server, client):
    own = {grant["worker_pid"] for grant in grants_of(client)}
    assert own and own <= workers()
    client.delete()
    node.wait_for(lambda: not own & workers(), "its worker to end")
    server.assert_steady()


def test_by_cdi_a_container_that_cannot_be_isolated_does_not_start(node, plugin):
    pod = node.add("unconfined", spec(container("ibv_devinfo", HCA, seccompProfile={"type": "Unconfined"})))
    pod.wait_for_event("allows pidfd_getfd")
    assert "hca_id" not in pod.log()
    pod.delete()


def test_a_pod_in_a_user_namespace(node, plugin):
    assert_runs_in_a_user_namespace(node, HCA)


def test_a_gvisor_pod_moves_data_within_its_resources_limits(node, server, client):
    assert_moves_data_under_runsc(node, LIMITED)


def test_a_bad_reload_keeps_the_configuration_and_a_good_one_replaces_it(node, plugin, server):
    def configure(*resources):
        text = json.dumps({"configList": resources})
        node.api.patch("ConfigMap", "rdmaproxy", {"data": {"config.json": text}}, "kube-system")

        # The kubelet would take a minute to update the volume, unless the pod changes.
        def poke():
            mark = {"metadata": {"annotations": {"poked": os.urandom(4).hex()}}}
            node.api.patch("Pod", plugin.name, mark, "kube-system")

        return poke

    hca, *others = CONFIG["configList"]
    poke = configure(hca | {"rdmaHcaMax": -1})
    warning = "keeping the previous configuration: ./config/config.json: configList[0].rdmaHcaMax"
    node.wait_for(lambda: warning in plugin.log() or poke(), "the warning")
    wait_for_resources(node)
    assert grants_of(server)[0]["policy"]["state"] == "unchanged"

    added = {"resourceName": "added", "rdmaHcaMax": 2, "devices": ["eth0"]}
    poke = configure(hca | {"policy": {"limits": {"cqs": 9}}}, *others, added)
    node.wait_for(lambda: node.healthy("rdma/added") == {"0", "1"} or poke(), "the new resource")
    policy = grants_of(server)[0]["policy"]
    assert (policy["source"], policy["changed_keys"]) == ("the resource rdma/hca", ["cqs"])
    configure(*CONFIG["configList"])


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
    plugin.wait_for_log(f"rdma/late: {late.name} has left the host")
    run("rdma", "link", "add", late.name, "type", "rxe", "netdev", late.netdev)
    wait_for_units("0", "1")


@pytest.fixture(scope="module")
def upgraded(node, plugin, server):
    """The plugin's new pod, after an upgrade that turns CDI off and a restart of the kubelet."""
    server.assert_steady()
    [grant] = grants_of(server)
    pod = node.install(VALUES | {"cdi": False})
    pod.wait_for_log("rdma/hca: registered")
    node.stop_kubelet()
    node.start_kubelet()
    wait_for_resources(node)
    assert [each["instance"] for each in grants_of(server)] == [grant["instance"]]
    return pod


@pytest.fixture(scope="module")
def late_pod(node, upgraded):
    script = "ibv_devinfo; echo status $?; steady_traffic; exec sleep 86399"
    return node.add("late-pod", spec(container(script, LIMITED), restartPolicy="Always"))


def test_traffic_survives_an_upgrade_and_a_kubelet_restart_and_a_new_pod_starts(server, late_pod):
    assert "status 0" in late_pod.wait_for_log("status")
    late_pod.wait_for_notice("qps: asked 1, used 1, limit 1")
    server.assert_steady()


def test_without_cdi_a_containers_spec_is_checked_as_the_hook_would(node, upgraded):
    def devinfo(name, wrapper="", **context):
        return container(f"{wrapper} ibv_devinfo; echo status $?", HCA, name, **context)

    default = {"type": "RuntimeDefault"}
    cases = {
        "allows pidfd_getfd": [
            devinfo("tracer", capabilities={"add": ["SYS_PTRACE"]}, seccompProfile=default),
            devinfo("own-filter", "without_netlink", seccompProfile={"type": "Unconfined"}),
        ],
        "CAP_SYS_ADMIN": [devinfo("admin", capabilities={"add": ["SYS_ADMIN"]})],
    }
    pod = node.add("capable", spec(*(each for some in cases.values() for each in some), hostPID=True))
    for reason, containers in cases.items():
        for name in (each["name"] for each in containers):
            assert "hca_id" not in pod.wait_for_log("status", name), name
            pod.wait_for_notice(reason, name)
    pod.wait_for_notice("shares a pid namespace", "admin")
    pod.delete()


def test_a_container_starts_again_after_its_grant_and_rdma_ucm_have_gone(node, upgraded, server, late_pod):
    """As after a reboot, the kubelet reuses the response that it stored, and does not call Allocate."""
    server.delete()
    [old] = grants_of(late_pod)
    run("rdmaproxy", "grant", "remove", old["name"])
    node.wait_for(lambda: run("rmmod", "rdma_ucm", check=False).status == 0, "rdma_ucm to be unused")
    try:
        upgraded.wait_for_log("run `modprobe rdma_ucm`")
        sleeper = node.wait_for(
            lambda: run("pgrep", "-fx", "sleep 86399", check=False).stdout, "its last command"
        )
        os.kill(int(sleeper), signal.SIGKILL)
        assert "status 0" in late_pod.wait_for_log("status", restarts=1)
        assert {each["instance"] for each in grants_of(late_pod)} - {old["instance"]}
        assert len(node.healthy("rdma/hca")) == 20
    finally:
        run("modprobe", "rdma_ucm")
        Path("/dev/infiniband/rdma_cm").chmod(0o666)


def test_deleting_the_pods_leaves_nothing(node, before, late_pod):
    assert traces() > before
    assert_deleting_pods_leaves(node, before)
