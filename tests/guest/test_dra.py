"""Tests the DRA driver and its webhook as the chart installs them, under a real kubelet on containerd 2.

Pods start slowly under emulation, so the tests share them, and some rely on running in the order written.
They run on the kernel without mseal, since the device plugin's run on the other. FULL_LOAD=1 adds that one.
"""

import os
import signal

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

from harness import Rxe, listening, run, traffic
from harness.inspection import in_use, kill_worker, scaled
from harness.kubelet import kubernetes_node

# The timeout allows for an emulated kubelet on a busy host.
pytestmark = [
    pytest.mark.machine("cluster"),
    pytest.mark.needs("cluster", "runsc"),
    pytest.mark.timeout(1200),
]

KERNELS = [pytest.param(each, marks=pytest.mark.kernel(each)) for each in ["6.1", "6.12"][: scaled(1, 2)]]
CLAIMED = {"claims": [{"name": "rdma"}]}


def claim(node, name, **limits):
    """Makes a template for a claim on rxe0 with these limits, and returns a pod's fields that use it."""
    selector = {"cel": {"expression": 'device.attributes["rdmaproxy.io"].name == "rxe0"'}}
    devices = {
        "requests": [{"name": "nic", "exactly": {"deviceClassName": "rdma", "selectors": [selector]}}],
        "config": [{"opaque": {"driver": "rdmaproxy.io", "parameters": {"policy": {"limits": limits}}}}],
    }
    node.api.create("ResourceClaimTemplate", name, {"spec": {"devices": devices}})
    return {"resourceClaims": [{"name": "rdma", "resourceClaimTemplateName": name}]}


def published(node):
    """Returns the attributes of each device's first slot, by the device's name."""
    slots = (slot for each in node.api.items("ResourceSlice") for slot in each["spec"]["devices"])
    flat = ({key: next(iter(value.values())) for key, value in slot["attributes"].items()} for slot in slots)
    return {each["name"]: each for each in flat if each["slot"] == 0}


@pytest.fixture(scope="module")
def before():
    return traces()


@pytest.fixture(scope="module", params=KERNELS)
def node(before):
    with kubernetes_node() as node:
        yield node


@pytest.fixture(scope="module")
def driver(node):
    """The driver's pod, once the kubelet knows of it."""
    pod = node.install({"driver": "dra", **GVISOR})
    pod.wait_for_log("registered with the kubelet")
    return pod


@pytest.fixture(scope="module")
def server(node, driver):
    """A pod that serves one ping-pong, and then runs traffic on two queue pairs until it is deleted."""
    script = f"{SHOW} cat /proc/self/attr/current; {PINGPONG}; echo status $?; exec steady_traffic"
    return node.add("server", spec(container(script, CLAIMED), **claim(node, "server", qps=2)))


@pytest.fixture(scope="module")
def client(node, server):
    """The other end of the ping-pong. It then tries the same traffic, although it may have one queue pair."""
    node.wait_for(listening, "the server to listen")
    script = f"ibv_devinfo -d rxe0; {PINGPONG} 127.0.0.1; echo status $?; steady_traffic; exec sleep 86399"
    with traffic(100):
        pod = node.add(
            "client", spec(container(script, CLAIMED), restartPolicy="Always", **claim(node, "client", qps=1))
        )
        pod.wait_for_log("status")
    return pod


def test_a_pod_with_no_seccomp_profile_gets_its_device_under_apparmor(node, server):
    assert "sys rxe0\ndev uverbs0\nverbs rxe0\n" in server.wait_for_log("(enforce)")
    [stored] = node.api.get("Pod", "server")["spec"]["containers"]
    assert stored["securityContext"]["seccompProfile"] == OUR_PROFILE


def test_two_claims_on_one_nic_exchange_data_within_their_own_limits(server, client):
    assert_pingpong(server)
    assert_pingpong(client)
    client.wait_for_notice("qps: asked 1, used 1, limit 1")
    server.assert_steady()
    [grant], [other] = grants_of(server), grants_of(client)
    assert [each["resources"]["qps"]["limit"] for each in (grant, other)] == [2, 1]
    assert in_use(grant)["qps"] == 2 and grant["resources"]["pinned_bytes"]["limit"] == 16 << 30
    assert (grant["namespace"], grant["container"], grant["isolation"]) == ("default", "main", "strict")
    assert grant["claim"].startswith("server-rdma-")


def test_a_claim_cannot_raise_its_classs_limit(node, driver):
    pod = node.add("greedy", spec(container("true", CLAIMED), **claim(node, "greedy", pinned_bytes="17GiB")))
    pod.wait_for_event("pinned_bytes is 17 GiB, and the class allows 16 GiB")
    assert not grants_of(pod)
    pod.delete()


def test_the_example(node, driver):
    for each in shipped("example-claim"):
        if each["kind"] == "Pod":
            pod = node.add(each["metadata"]["name"], each["spec"])
        else:
            node.api.create(each["kind"], each["metadata"]["name"], each["spec"])
    pod.wait_for_log("hca_id:\trxe0")
    if os.environ["GUEST_KERNEL"] != "6.1":
        assert_runs_in_a_user_namespace(node, CLAIMED, **claim(node, "own-users"))


def test_a_gvisor_pod_moves_data_within_its_claims_limits(node, server, client):
    assert_moves_data_under_runsc(node, CLAIMED, **claim(node, "gvisor", qps=1))


def test_the_slices_follow_hot_plug_and_the_port(node, driver, request):
    expected = {"driver": "rxe", "linkLayer": "Ethernet", "numaNode": 1, "ifName": "eth0", "healthy": True}
    expected["resource.kubernetes.io/pcieRoot"] = "pci0000:80"
    assert published(node)["rxe0"].items() >= expected.items()

    def wait_for_health(health):
        node.wait_for(lambda: published(node).get("rxe2", {}).get("healthy") is health, f"health {health}")

    late = Rxe.add(2)
    request.addfinalizer(late.remove)
    wait_for_health(True)
    run("ip", "link", "set", late.netdev, "down")
    wait_for_health(False)
    late.remove()
    wait_for_health(None)


def test_a_restart_of_the_driver_leaves_pods_alone(node, driver, server):
    [grant] = grants_of(server)
    os.kill(int(run("pgrep", "-f", "^/opt/rdmaproxy/bin/rdmaproxy dra-driver").stdout), signal.SIGKILL)
    driver.wait_for_log("registered with the kubelet", restarts=1)
    server.assert_steady()
    assert [each["instance"] for each in grants_of(server)] == [grant["instance"]]


def test_status_shows_that_the_class_has_changed(node, server):
    def policy():
        return grants_of(server)[0]["policy"]

    assert (policy()["source"], policy()["state"]) == ("DeviceClass rdma", "unchanged")
    parameters = {"policy": {"limits": {"pinned_bytes": "8GiB"}}}
    config = [{"opaque": {"driver": "rdmaproxy.io", "parameters": parameters}}]
    node.api.patch("DeviceClass", "rdma", {"spec": {"config": config}})
    node.wait_for(lambda: policy()["state"] == "changed", "the change to show")
    assert policy()["changed_keys"] == ["pinned_bytes"]


def test_a_container_starts_again_after_its_worker_has_died(node, server, client):
    [old] = grants_of(client)
    kill_worker(old["worker_pid"])
    node.wait_for(
        lambda: [each for each in grants_of(client) if each["instance"] != old["instance"]], "a worker"
    )
    os.kill(int(run("pgrep", "-fx", "sleep 86399").stdout), signal.SIGKILL)
    client.wait_for_log("hca_id:\trxe0", restarts=1)
    client.wait_for_log("status", restarts=1)


def test_a_claim_is_prepared_again_as_after_a_reboot(node, driver, server, client):
    """One pod loses its processes and its grant while the kubelet is down. The other's traffic goes on."""
    [kept], [lost] = grants_of(server), grants_of(client)
    node.stop_kubelet()
    for task in node.ctr("containers", "ls", "-q", 'labels."io.kubernetes.pod.name"==client').split():
        if task in node.ctr("tasks", "ls", "-q"):
            node.ctr("tasks", "kill", "-s", "KILL", task)
    run("rdmaproxy", "grant", "remove", lost["name"])
    node.start_kubelet()
    client.wait_for_log("hca_id:\trxe0", restarts=2)
    [new] = grants_of(client)
    assert new["instance"] != lost["instance"] and new["resources"]["qps"]["limit"] == 1
    node.wait_for(lambda: "rxe0" in published(node), "the slices, which a new kubelet deletes")
    server.assert_steady()
    assert [each["instance"] for each in grants_of(server)] == [kept["instance"]]


def test_deleting_the_pods_leaves_nothing(node, before, server, client):
    assert traces() > before
    assert_deleting_pods_leaves(node, before)
    node.wait_for(lambda: not node.api.items("ResourceClaim"), "the claims to go")
