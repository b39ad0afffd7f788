"""Tests the chart, the DRA driver and the webhook against a real API server and scheduler, with no kubelet.

The driver and the webhook run on this machine, with the rights that the chart gives their pods.
"""

import base64
import http.client
import json
import re
import shlex
import signal
import ssl

import pytest
from pci_trees import BRIDGE, Function, write_tree

from harness import ROOT, conda_env, run, start, wait_until
from harness.api_server import ApiError, ApiServer, parse_yaml, path_of
from harness.control_plane import ControlPlane
from harness.service_proxy import service_proxy

CHART = ROOT / "packaging/helm/rdmaproxy"
DOCS = {name: (ROOT / f"docs/{name}.md").read_text() for name in ("kubernetes", "dra")}
PCIE_ROOT = "resource.kubernetes.io/pcieRoot"
OUR_PROFILE = {"type": "Localhost", "localhostProfile": "rdmaproxy/default.json"}
TIMEOUT_S = 120


def blocks(page, language):
    """Returns the code blocks of one language on a page of the manual."""
    return re.findall(rf"```{language}\n(.*?)```", DOCS[page], re.DOTALL)


def tool(plane, name, *arguments):
    program = conda_env("kubernetes-lint" if name == "helm" else "cluster") / "bin" / name
    return run(
        program, *arguments, env={"KUBECONFIG": plane.api.kubeconfig, "HOME": plane.directory}, cwd=ROOT
    )


def run_documented(plane, page, prefix):
    """Runs each command of the page that starts with `prefix`, as it is written."""
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    commands = [shlex.split(line, comments=True) for line in lines if line.startswith(prefix)]
    assert commands
    return [tool(plane, *command).stdout for command in commands]


def eventually(condition, what):
    return wait_until(condition, what, TIMEOUT_S)


def succeeds(request):
    """Returns the result of `request`, or None if the API server refuses it."""
    try:
        return request()
    except ApiError:
        return None


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    plane = ControlPlane(tmp_path_factory.mktemp("cluster") / "plane")
    try:
        plane.start()
        yield plane
    finally:
        plane.stop()


@pytest.fixture(scope="module")
def api(plane):
    """The API server, with the node `one`."""
    node = plane.api.create("Node", "one", {})
    capacity = {"cpu": "8", "memory": "8Gi", "pods": "100"}
    node["status"] = {"capacity": capacity, "allocatable": capacity}
    plane.api.request("PUT", path_of("Node", "one") + "/status", node)
    return plane.api


def kubeconfig_of(plane, account):
    """Returns a kubeconfig with the token that a pod of this service account would have on the node `one`."""
    spec = {"nodeName": "one", "serviceAccountName": account, "containers": [{"name": "a", "image": "a"}]}
    pod = plane.api.get("Pod", account, "kube-system") or plane.api.create(
        "Pod", account, spec, "kube-system"
    )
    bound = {"kind": "Pod", "apiVersion": "v1", "name": account, "uid": pod["metadata"]["uid"]}
    path = path_of("ServiceAccount", account, "kube-system") + "/token"
    token = plane.api.request("POST", path, {"spec": {"boundObjectRef": bound}})["status"]["token"]
    return plane.write_kubeconfig(account, token)


@pytest.fixture
def start_webhook(plane, api, tmp_path):
    """Gives a function that starts the release's webhook with some options, and returns its port."""
    ports = []

    def start_it(*options):
        for name, data in api.get("Secret", "rdmaproxy-webhook", "kube-system")["data"].items():
            (tmp_path / name).write_bytes(base64.b64decode(data))
        webhook = start("rdmaproxy", "admission-webhook", "--tls-dir", tmp_path, "--port", 0, *options)
        webhook.wait_for_output("listening on")
        ports.append(int(re.search(r"127.0.0.1:(\d+)", webhook.stderr)[1]))
        return ports[-1]

    with service_proxy(plane.address, lambda *_: ("127.0.0.1", ports[-1])):
        yield start_it


def container(name="main", **fields):
    return {"name": name, "image": "any", **fields}


def profiles(api, **spec):
    """Returns the seccomp profile with which each container of this pod would be stored, by its name."""
    stored = api.create("Pod", "trial", spec, dry_run=True)["spec"]
    every = stored.get("initContainers", []) + stored["containers"]
    return {each["name"]: each.get("securityContext", {}).get("seccompProfile") for each in every}


class TestDevicePlugin:
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def release(cls, plane, api):
        run_documented(plane, "kubernetes", "helm install")
        yield
        tool(plane, "helm", "uninstall", "rdmaproxy", "--namespace", "kube-system")

    @pytest.fixture
    def webhook(self, api, start_webhook, tmp_path):
        config = tmp_path / "config.json"
        config.write_text(api.get("ConfigMap", "rdmaproxy", "kube-system")["data"]["config.json"])
        port = start_webhook("--config", config)
        asks = container(resources={"limits": {"rdma/hca": 1}})
        eventually(lambda: profiles(api, containers=[asks])["main"], "the API server to call the webhook")
        return port

    def test_only_containers_that_ask_for_rdma_and_name_no_profile_get_ours(self, api, webhook):
        hca, own = {"limits": {"rdma/hca": 1}}, {"type": "Unconfined"}
        containers = [
            container("plain", resources=hca),
            container("capable", resources=hca, securityContext={"capabilities": {"add": ["IPC_LOCK"]}}),
            container("own", resources=hca, securityContext={"seccompProfile": own}),
            container("privileged", resources=hca, securityContext={"privileged": True}),
            container("none", resources={"limits": {"rdma/hca": 0}}),
            container("gpu", resources={"limits": {"example.com/gpu": 1}}),
            container("sidecar"),
        ]
        found = profiles(api, containers=containers, initContainers=[container("init", resources=hca)])
        ours = dict.fromkeys(["init", "plain", "capable"], OUR_PROFILE)
        assert {name: profile for name, profile in found.items() if profile} == ours | {"own": own}
        of_pod = {"seccompProfile": {"type": "RuntimeDefault"}}
        assert profiles(api, containers=containers[:1], securityContext=of_pod) == {"plain": None}

    def test_a_debug_container_that_joins_an_rdma_container_is_confined(self, plane, api, webhook):
        containers = [container(resources={"limits": {"rdma/hca": 1}}), container("sidecar")]
        of_pod = {"seccompProfile": {"type": "RuntimeDefault"}}
        api.create("Pod", "debugged", {"containers": containers, "securityContext": of_pod})

        def debug(target, profile):
            options = ["--image=any", f"--target={target}", f"--profile={profile}"]
            tool(plane, "kubectl", "debug", "debugged", *options)
            return api.get("Pod", "debugged")["spec"]["ephemeralContainers"][-1]["securityContext"]

        assert debug("main", "general")["seccompProfile"] == OUR_PROFILE
        assert debug("sidecar", "sysadmin") == {"privileged": True}
        with pytest.raises(AssertionError, match="leave out --target"):
            debug("main", "sysadmin")

    def test_the_webhook_outlasts_bad_requests(self, api, webhook, tmp_path):
        def post(body):
            context = ssl.create_default_context(cafile=tmp_path / "tls.crt")
            context.check_hostname = False
            connection = http.client.HTTPSConnection("127.0.0.1", webhook, context=context, timeout=60)
            connection.request("POST", "/", body)
            response = connection.getresponse()
            return response.status, response.read().decode()

        for body in ("", "[" * 100_000, "{}", '{"request": 1}'):
            assert post(body)[0] == 400
        for spec in (1, {"containers": 1}, {"containers": [1, {"resources": {"limits": 1, "claims": [1]}}]}):
            status, text = post(json.dumps({"request": {"uid": "u", "object": {"spec": spec}}}))
            assert (status, json.loads(text)["response"]) == (200, {"uid": "u", "allowed": True})

    def test_pods_are_created_while_the_webhook_is_down(self, api):
        assert profiles(api, containers=[container(resources={"limits": {"rdma/hca": 1}})]) == {"main": None}

    def test_an_upgrade_keeps_the_certificate(self, plane, api):
        before = api.get("Secret", "rdmaproxy-webhook", "kube-system")["data"]
        run_documented(plane, "kubernetes", "helm upgrade")
        assert api.get("Secret", "rdmaproxy-webhook", "kube-system")["data"] == before
        assert "rdmaproxy-runsc" in tool(plane, "kubectl", "get", "runtimeclass", "gvisor-rdma").stdout


def test_the_plain_manifests_apply(plane, api):
    created = "".join(run_documented(plane, "kubernetes", "kubectl apply"))
    assert "daemonset.apps/rdmaproxy created" in created and "configmap/rdma-devices created" in created
    tool(plane, "kubectl", "delete", "daemonset", "rdmaproxy", "--namespace", "kube-system")


def test_the_example_pod_meets_the_restricted_level_of_pod_security(api):
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    api.request("POST", path_of("Namespace"), {"metadata": {"name": "restricted", "labels": labels}})
    [pod] = parse_yaml((ROOT / "packaging/kubernetes/example-pod.yaml").read_text())

    def create(**fields):
        return api.create("Pod", "trial", pod["spec"] | fields, "restricted", dry_run=True)

    eventually(lambda: succeeds(create), "the namespace's service account")
    with pytest.raises(ApiError, match="hostNetwork"):
        create(hostNetwork=True)


def machine(nics=(0, 1)):
    """Returns the PCI functions of a machine that has mlx5_N under its own PCIe root, on NUMA node N."""
    functions = []
    for number in nics:
        port = Function(f"0000:{number}0:01.0", None, number, (16.0, 16), BRIDGE)
        ids = (0x15B3, 0x101B, 0, 0)
        nic = Function(f"0000:{number}1:00.0", port, number, (16.0, 16), 0x020700, ids, [f"mlx5_{number}"])
        functions += [port, nic]
    return functions


def write_machine(root, nics):
    """Adds NICs to the sysfs tree at `root`, with all that makes them healthy."""
    write_tree(root, machine(nics))
    for number, function in zip(nics, machine(nics)[1::2], strict=True):
        here = root / "sys" / function.directory
        (here / f"infiniband/mlx5_{number}/ports/1/link_layer").write_text("InfiniBand\n")
        (here / "driver").symlink_to("../../../../bus/pci/drivers/mlx5_core")
        uverbs = here / f"infiniband_verbs/uverbs{number}"
        uverbs.mkdir(parents=True)
        (uverbs / "ibdev").write_text(f"mlx5_{number}\n")
        (uverbs / "dev").write_text(f"231:{192 + number}\n")
        link = root / f"sys/class/infiniband_verbs/uverbs{number}"
        link.parent.mkdir(exist_ok=True)
        link.symlink_to(f"../../{function.directory}/infiniband_verbs/uverbs{number}")


def slices(api):
    return [each for each in api.items("ResourceSlice") if each["spec"]["driver"] == "rdmaproxy.io"]


def published(api):
    """Returns each slot's attributes by its name, or {} while the pool is incomplete."""
    found = slices(api)
    pools = {
        (each["spec"]["pool"]["generation"], each["spec"]["pool"]["resourceSliceCount"]) for each in found
    }
    if [count for _, count in pools] != [len(found)]:
        return {}
    slots = (slot for each in found for slot in each["spec"]["devices"])
    return {
        slot["name"]: {key: next(iter(value.values())) for key, value in slot["attributes"].items()}
        for slot in slots
    }


def wait_for_slots(api, count):
    eventually(lambda: len(published(api)) == count, f"{count} slots")


def allocate(api, name, devices):
    """Creates a claim and a pod that uses it."""
    api.create("ResourceClaim", name, {"devices": devices})
    claims = [{"name": "all", "resourceClaimName": name}]
    api.create("Pod", name, {"containers": [container()], "resourceClaims": claims})


def allocated(api, name):
    """Waits for the scheduler, and returns the names of the claim's devices."""
    status = eventually(
        lambda: api.get("ResourceClaim", name)["status"].get("allocation"), f"{name}'s devices"
    )
    return [result["device"] for result in status["devices"]["results"]]


class TestDra:
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def release(cls, plane, api):
        run_documented(plane, "dra", "helm install")
        yield
        tool(plane, "helm", "uninstall", "rdmaproxy", "--namespace", "kube-system")

    @pytest.fixture
    def start_driver(self, plane, api, tmp_path):
        """Gives a function that starts the driver of the node `one`, which has two NICs."""
        api.delete("ResourceSlice")
        write_machine(tmp_path, [0, 1])
        options = ["--kubeconfig", kubeconfig_of(plane, "rdmaproxy"), "--node-name", "One"]
        options += ["--sysfs-root", tmp_path, "--kubelet-dir", tmp_path / "kubelet"]
        yield lambda *more: start("rdmaproxy", "dra-driver", *options, *more)
        api.request("DELETE", path_of("Pod") + "?gracePeriodSeconds=0")
        api.delete("ResourceClaim")
        eventually(lambda: not api.items("ResourceClaim"), "the claims to go")

    def test_devices_are_published_with_no_kubelet_and_follow_hot_plug(
        self, plane, api, start_driver, tmp_path
    ):
        driver = start_driver()
        wait_for_slots(api, 64)
        assert published(api)["mlx5-1-31"] == {
            "name": "mlx5_1",
            "slot": 31,
            "healthy": True,
            "driver": "mlx5_core",
            "linkLayer": "InfiniBand",
            "numaNode": 1,
            "vendor": "15b3",
            "deviceID": "101b",
            "resource.kubernetes.io/pciBusID": "0000:11:00.0",
            PCIE_ROOT: "pci0000:10",
        }
        assert slices(api)[0]["metadata"]["ownerReferences"][0]["name"] == "one"
        assert "rdmaproxy.io" in run_documented(plane, "dra", "kubectl get resourceslices")[0]

        write_machine(tmp_path, [2, 3, 4])
        wait_for_slots(api, 160)
        assert len(slices(api)) == 2
        (tmp_path / "sys/class/infiniband/mlx5_0/ports/1/state").write_text("1: DOWN\n")
        (tmp_path / "sys/devices/pci0000:40").rename(tmp_path / "unplugged")
        eventually(lambda: published(api).get("mlx5-0-0", {}).get("healthy") is False, "the port to be down")
        wait_for_slots(api, 128)

        # A kubelet deletes the slices when it starts.
        api.delete("ResourceSlice")
        wait_for_slots(api, 128)
        assert "waiting for the kubelet" in driver.stderr and not (tmp_path / "kubelet").exists()

    def test_a_restart_changes_no_slice(self, api, start_driver):
        first = start_driver()
        wait_for_slots(api, 64)
        first.signal(signal.SIGTERM)
        first.wait()
        before = slices(api)
        start_driver().wait_for_output("publishing 32 slots each of mlx5_0, mlx5_1")
        allocate(api, "meanwhile", {"requests": [{"name": "nic", "exactly": {"deviceClassName": "rdma"}}]})
        assert allocated(api, "meanwhile") == ["mlx5-0-0"] and slices(api) == before

    def test_claims_share_the_nics_evenly_until_the_slots_are_taken(self, api, start_driver, tmp_path):
        (tmp_path / "config.json").write_text('{"slots": 2}')
        start_driver("--config", tmp_path / "config.json")
        wait_for_slots(api, 4)
        one_nic = {"requests": [{"name": "nic", "exactly": {"deviceClassName": "rdma"}}]}
        got = []
        for name in ("a", "b", "c", "d"):
            allocate(api, name, one_nic)
            got += allocated(api, name)
        assert got == ["mlx5-0-0", "mlx5-1-0", "mlx5-0-1", "mlx5-1-1"]
        [config] = api.get("ResourceClaim", "a")["status"]["allocation"]["devices"]["config"]
        assert config["opaque"]["parameters"] == {"policy": {"limits": {"pinned_bytes": "16GiB"}}}
        allocate(api, "fifth", one_nic)
        eventually(
            lambda: "cannot allocate all claims" in str(api.get("Pod", "fifth")["status"]), "a refusal"
        )

    def test_the_documented_claims_get_the_right_nics(self, api, start_driver):
        """The GPU is a stand-in: a slice with no driver behind it. Its root is that of the second NIC."""
        start_driver()
        wait_for_slots(api, 64)
        gpu = {"name": "gpu-0", "attributes": {PCIE_ROOT: {"string": "pci0000:10"}}}
        pool = {"name": "one", "generation": 1, "resourceSliceCount": 1}
        api.create(
            "ResourceSlice", "gpu", {"driver": "gpu", "nodeName": "one", "pool": pool, "devices": [gpu]}
        )
        api.create(
            "DeviceClass",
            "gpu.nvidia.com",
            {"selectors": [{"cel": {"expression": 'device.driver == "gpu"'}}]},
        )
        claims = [parse_yaml(block)[0] for block in blocks("dra", "yaml") if block.startswith("devices:")]
        aligned, two_nics = (claim["devices"] for claim in claims)
        allocate(api, "aligned", aligned)
        assert allocated(api, "aligned") == ["gpu-0", "mlx5-1-0"]
        allocate(api, "two", two_nics)
        assert allocated(api, "two") == ["mlx5-0-1", "mlx5-1-1"]
        api.delete("ResourceSlice", "gpu")

    def test_the_configuration_is_reloaded_and_a_bad_one_is_not(self, api, start_driver, tmp_path):
        config = tmp_path / "config.json"
        [documented] = blocks("dra", "json")
        config.write_text("\ufeff" + documented.replace("\n", "\r\n"))
        driver = start_driver("--config", config)
        wait_for_slots(api, 2 * json.loads(documented)["slots"])
        config.write_text('{"selectors": {"rdmaDevice": ["mlx5_1"]}}')
        driver.wait_for_output("did you mean rdmaDevices?")
        config.write_text('{"slots": 3, "selectors": {"rdmaDevices": ["mlx5_1"]}}')
        eventually(lambda: set(published(api)) == {"mlx5-1-0", "mlx5-1-1", "mlx5-1-2"}, "the new slots")

    def test_the_documented_classes_install(self, plane, api, tmp_path):
        [values] = (block for block in blocks("dra", "yaml") if block.startswith("driver: dra"))
        (tmp_path / "values.yaml").write_text(values)
        tool(
            plane, "helm", "upgrade", "rdmaproxy", CHART, "-n", "kube-system", "-f", tmp_path / "values.yaml"
        )
        spec = api.get("DeviceClass", "infiniband-devx")["spec"]
        assert len(spec["selectors"]) == 2 and spec["config"][0]["opaque"]["parameters"]["policy"]["features"]

    def test_the_driver_may_touch_only_its_own_slices(self, plane, api):
        driver = ApiServer(kubeconfig_of(plane, "rdmaproxy"))

        def create(client, name="rdmaproxy.io", node="one", dry_run=True):
            pool = {"name": node, "generation": 1, "resourceSliceCount": 1}
            spec = {"driver": name, "nodeName": node, "pool": pool}
            return succeeds(lambda: client.create("ResourceSlice", "trial", spec, dry_run=dry_run))

        eventually(lambda: not create(driver, node="two"), "the admission policy to be in force")
        assert create(driver) and not create(driver, name="gpu")
        create(api, node="two", dry_run=False)
        with pytest.raises(ApiError, match="the driver may change only"):
            driver.delete("ResourceSlice", "trial")
        api.delete("ResourceSlice", "trial")
        for kind in ("Pod", "Secret", "ResourceClaim", "Node"):
            with pytest.raises(ApiError, match="403"):
                driver.items(kind)

    def test_only_containers_that_use_our_claims_get_the_profile(self, plane, api, start_webhook):
        start_webhook("--dra", "--kubeconfig", kubeconfig_of(plane, "rdmaproxy-webhook"))
        api.create(
            "DeviceClass", "other", {"selectors": [{"cel": {"expression": 'device.driver == "other"'}}]}
        )
        nic, gpu = ({"name": name, "exactly": {"deviceClassName": name}} for name in ("rdma", "other"))
        api.create("ResourceClaimTemplate", "both", {"spec": {"devices": {"requests": [gpu, nic]}}})
        api.create("ResourceClaim", "gpu", {"devices": {"requests": [gpu]}})
        uses = {
            "both": {"name": "both"},
            "its-nic": {"name": "both", "request": "rdma"},
            "its-gpu": {"name": "both", "request": "other"},
            "gpu": {"name": "gpu"},
            "late": {"name": "late"},
        }
        spec = {
            "containers": [container(name, resources={"claims": [claim]}) for name, claim in uses.items()],
            "resourceClaims": [
                {"name": "both", "resourceClaimTemplateName": "both"},
                {"name": "gpu", "resourceClaimName": "gpu"},
                {"name": "late", "resourceClaimName": "not-there-yet"},
            ],
        }
        expected = dict.fromkeys(uses) | dict.fromkeys(["both", "its-nic", "late"], OUR_PROFILE)
        eventually(lambda: profiles(api, **spec) == expected, "the webhook's changes")
        assert "pod/rdma-example created" in run_documented(plane, "dra", "kubectl apply")[0]
        [stored] = api.get("Pod", "rdma-example")["spec"]["containers"]
        assert stored["securityContext"]["seccompProfile"] == OUR_PROFILE
