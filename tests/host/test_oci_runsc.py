"""Which proxy the runtime wrapper chooses for runsc, and the spec and flags that it gives runsc for each.

A script stands in for each runsc's `flags`: no distribution has one with --rdmaproxy.
"""

import json
import shutil

import pytest
from oci_case import FUNCTION, Case, destinations

from harness.containers import base_spec, bind, list_device

OLD, STOCK, NEW = "runsc-2022", "runsc-2024", "runsc-2026"
POD_ROOT = {"io.kubernetes.cri.container-type": "sandbox"}
POD_MEMBER = {"io.kubernetes.cri.container-type": "container", "io.kubernetes.cri.sandbox-id": "ID"}
OURS, NATIVE = 'runsc_proxy = "rdmaproxy"', 'runsc_proxy = "runsc"'
OPEN_NODES, SMALL_PAGES = "--character-device-policy=prefer-emulated", "--app-huge-pages=false"


@pytest.fixture
def case(tmp_path):
    return Case(tmp_path)


def flags_of(result):
    return result["command"][1 : result["command"].index("create")]


def add_gpu(case):
    list_device(case.spec, "/dev/nvidiactl", 195, 255)


def set_huge_pages(case, setting):
    choices = "always within_size advise never deny force".replace(setting, f"[{setting}]")
    case.write("sys/kernel/mm/transparent_hugepage/shmem_enabled", choices)


@pytest.mark.parametrize(
    ("runsc", "settings", "given", "mode", "added"),
    [
        (STOCK, "", "", "tunnel", []),
        (NEW, "", "", "tunnel", [OPEN_NODES]),
        (NEW, "", "--platform kvm", "native", ["--rdmaproxy"]),
        (NEW, "", "-platform=ptrace", "native", ["--rdmaproxy"]),
        (NEW, "", "--platform=kvm --platform=systrap", "tunnel", [OPEN_NODES]),
        (NEW, NATIVE, "", "native", ["--rdmaproxy"]),
        (NEW, "", "--rdmaproxy", "native", []),
        (NEW, "", "--rdmaproxy=1", "native", []),
        (NEW, "", "--rdmaproxy=false", "tunnel", [OPEN_NODES]),
        (NEW, "", "--character-device-policy passthrough", "tunnel", []),
    ],
)
def test_the_choice_of_proxy(case, runsc, settings, given, mode, added):
    case.settings, case.flags = settings, given.split()
    result = case.rewritten(runsc)
    assert (result["mode"], flags_of(result), result["notes"]) == (mode, case.flags + added, [])


@pytest.mark.parametrize(
    ("runsc", "settings", "given", "fix"),
    [
        (OLD, "", "", "install runsc 20240729 or later, which has systrap"),
        (STOCK, "", "--platform=ptrace", "run it with --platform=systrap"),
        (NEW, OURS, "--platform=kvm", "run it with --platform=systrap"),
        (NEW, "", "--platform=kvm --rdmaproxy=false", "run it with --platform=systrap"),
    ],
)
def test_without_systrap_there_are_only_queries(case, runsc, settings, given, fix):
    case.settings, case.flags = settings, given.split()
    result = case.rewritten(runsc)
    (note,) = result["notes"]
    assert result["mode"] == "tunnel" and "move no data" in note and fix in note


def test_an_annotation_that_sets_the_platform_counts(case):
    case.spec["annotations"] = {"dev.gvisor.flag.platform": "kvm"}
    assert "platform is kvm" in case.rewritten(STOCK)["notes"][0]
    case.flags = ["--platform=kvm"]
    case.spec["annotations"] = {"dev.gvisor.bundle.experimental-high-performance": "true"}
    assert case.rewritten(STOCK)["notes"] == []


def test_the_flag_outranks_the_file_and_says_so(case):
    case.settings, case.flags = NATIVE, ["--rdmaproxy=false"]
    result = case.rewritten(NEW)
    assert result["mode"] == "tunnel"
    assert result["notes"] == ["--rdmaproxy=false overrides `runsc_proxy` in runtime.toml"]


@pytest.mark.parametrize(
    ("runsc", "settings", "given", "message"),
    [
        (STOCK, NATIVE, "", "`runsc_proxy` in runtime.toml asks for runsc's own proxy"),
        (STOCK, "", "--rdmaproxy", "this runsc has none"),
        (STOCK, "", "--app-huge-pages", "--app-huge-pages=true allows huge pages"),
        (NEW, "", "--character-device-policy=emulated-only", "emulated-only keeps runsc from opening"),
        (NEW, 'runsc_proxy = "gvisor"', "", "expected one of `auto`, `rdmaproxy`, `runsc`"),
    ],
)
def test_what_cannot_be_honoured_is_refused(case, runsc, settings, given, message):
    case.settings, case.flags = settings, given.split()
    assert message in case.refusal(runsc)


def add_gpu_hook(case):
    case.spec["hooks"] = {"prestart": [{"path": "/usr/bin/nvidia-container-runtime-hook"}]}
    case.spec["process"]["env"].append("NVIDIA_VISIBLE_DEVICES=all")


@pytest.mark.parametrize("add", [add_gpu, add_gpu_hook])
def test_gpus_take_runscs_proxy_unless_it_would_drop_a_limit(case, add):
    add(case)
    assert case.rewritten(NEW)["mode"] == "native"
    assert "GPU memory cannot be registered" in case.rewritten(STOCK)["notes"][0]
    case.policy = '[limits]\nqps = 4\npinned_bytes = "unlimited"'
    assert "would drop the policy's limits on qps; in runtime.toml" in case.refusal(NEW)
    case.settings = NATIVE
    assert "applies none of the policy's limits" in case.rewritten(NEW)["notes"][0]
    case.settings = OURS
    assert case.rewritten(NEW)["mode"] == "tunnel"


def test_an_images_gpu_variable_alone_is_no_gpu(case):
    case.spec["process"]["env"].append("NVIDIA_VISIBLE_DEVICES=all")
    assert case.rewritten(NEW)["mode"] == "tunnel"


@pytest.mark.parametrize(
    ("setting", "given", "added"),
    [
        ("never", [], []),
        ("deny", ["--host-settings=adjust"], []),
        ("never", ["--host-settings=adjust"], [SMALL_PAGES]),
        ("advise", [], [SMALL_PAGES]),
        ("always", [], [SMALL_PAGES]),
        ("always", [SMALL_PAGES], []),
    ],
)
def test_huge_pages_are_turned_off_where_the_host_has_them(case, setting, given, added):
    set_huge_pages(case, setting)
    case.flags = given
    assert flags_of(case.rewritten(STOCK)) == given + added
    assert flags_of(case.rewritten(OLD)) == given


def test_a_pods_root_with_no_device_gets_the_flags_and_is_never_refused(case):
    set_huge_pages(case, "advise")
    case.spec = base_spec(["pause"])
    assert case.rewritten(NEW)["mode"] == "untouched"
    case.spec["annotations"] = POD_ROOT
    case.policy = "not a policy"
    result = case.rewritten(NEW)
    assert (result["mode"], flags_of(result)) == ("pod-root", [SMALL_PAGES, OPEN_NODES])
    assert destinations(result["config"]) == destinations(case.spec)
    case.flags = ["--app-huge-pages=true", "--character-device-policy=emulated-only"]
    assert flags_of(case.rewritten(NEW)) == case.flags


def test_a_pod_that_may_have_gpus_takes_runscs_proxy_if_it_names_a_device(case):
    case.spec = base_spec(["pause"]) | {"annotations": POD_ROOT}
    case.flags, case.settings = ["--nvproxy"], 'allow.devices = ["mlx5_*"]'
    assert flags_of(case.rewritten(NEW)) == ["--nvproxy", OPEN_NODES]
    case.spec["annotations"] = POD_ROOT | {"rdmaproxy.io/devices": "mlx5_0"}
    assert flags_of(case.rewritten(NEW)) == ["--nvproxy", "--rdmaproxy"]


def join_pod(case, **root):
    """Makes the spec a pod's member. Its root's record has the fields that 0.1 wrote, and `root`."""
    command = case.rewritten(STOCK)["command"]
    record = {"version": 1, "bundle": "/", "holds": None, "limits": {}, "netdevs": [], "lender": None} | root
    case.write(command[command.index("--bundle") + 1].lstrip("/") + "/rdmaproxy.json", json.dumps(record))
    case.spec["annotations"] = POD_MEMBER


def sandbox(**fields):
    return {"root": "", "is_native": False, "platform": "systrap", "has_huge_pages": False} | fields


def test_a_member_follows_a_root_that_has_runscs_proxy(case):
    join_pod(case, mode="native", devices=["mlx5_1"])
    assert flags_of(case.rewritten(NEW)) == ["--rdmaproxy"]
    case.flags = ["--rdmaproxy=false"]
    assert "the pod uses runsc's proxy, and --rdmaproxy=false asks for the other" in case.refusal(NEW)
    case.flags = []
    list_device(case.spec, "/dev/infiniband/uverbs0", 231, 192)
    assert "mlx5_0 is not among them; name it in the pod's annotation" in case.refusal(NEW)


def test_a_member_follows_a_root_that_has_our_proxy(case):
    join_pod(case, mode="pod-root", devices=[], sandbox=sandbox())
    set_huge_pages(case, "advise")
    add_gpu(case)
    result = case.rewritten(NEW)
    assert (result["mode"], flags_of(result)) == ("tunnel", [OPEN_NODES])
    case.settings = NATIVE
    assert "the pod uses rdmaproxy's proxy" in case.refusal(NEW)


def test_a_member_has_its_roots_platform(case):
    join_pod(case, mode="pod-root", devices=[], sandbox=sandbox(platform="kvm"))
    assert "platform is kvm" in case.rewritten(STOCK)["notes"][0]


def test_a_member_of_a_pod_that_the_wrapper_did_not_create(case):
    case.spec["annotations"] = POD_MEMBER
    assert case.rewritten(NEW)["mode"] == "tunnel"
    set_huge_pages(case, "advise")
    assert "create the pod again" in case.refusal(NEW)
    case.settings = NATIVE
    assert "mlx5_1 is not among them" in case.refusal(NEW)


def test_a_runsc_that_may_open_host_devices_gets_a_hook_that_closes_all_but_ours(case):
    def exceptions():
        (hook,) = case.rewritten(NEW)["config"]["hooks"]["createContainer"]
        assert hook["args"][:5] == ["rdmaproxy", "oci", "nodev", "--", str(case.directory / "bundle/rootfs")]
        return hook["args"][5:]

    case.spec["mounts"].append(bind("/dev/fuse", "/dev/fuse"))
    assert "/dev/infiniband/uverbs1" in exceptions()
    assert all(path.startswith("/dev/infiniband/") for path in exceptions())
    case.flags = [OPEN_NODES]
    assert "/dev/fuse" in exceptions()
    assert "createContainer" not in case.rewritten(STOCK)["config"]["hooks"]
    case.spec["annotations"] = {"dev.gvisor.spec.rootfs.type": "erofs"}
    assert "runs no createContainer hook" in case.refusal(NEW)


def test_a_root_in_which_an_images_nodes_would_open_is_refused(case):
    # /dev is a mount that allows nodes on every host.
    case.spec["root"] = {"path": "/dev"}
    assert case.rewritten(STOCK)["notes"] == []
    case.flags = ["--overlay2", "none"]
    assert "would open a device node in its image" in case.refusal(STOCK)
    assert case.rewritten(NEW)["notes"] == []


def test_runscs_proxy_takes_efa(case):
    case.settings = NATIVE
    case.link(f"{FUNCTION.format(2)}/driver", "sys/bus/pci/drivers/efa")
    assert case.rewritten(NEW)["mode"] == "native"


def test_our_proxy_gives_the_view_and_no_way_to_the_hosts_nodes(case):
    result = case.rewritten(STOCK)
    assert result["mode"] == "tunnel" and "--rdmaproxy" not in result["command"]
    assert {"/sys/class/infiniband", "/dev/infiniband"} <= set(destinations(result["config"]))
    writable = [mount for mount in result["config"]["mounts"] if "ro" not in mount["options"]]
    assert destinations({"mounts": writable})[:3] == ["/proc", "/dev", "/dev/infiniband/uverbs1"]
    case.spec["mounts"].append(bind("/dev", "/host/dev"))
    assert "leads to the host's own RDMA nodes" in case.refusal(STOCK)


def test_runscs_proxy_gets_the_flag_the_hosts_nodes_and_none_of_our_mounts(case):
    case.settings = NATIVE
    mounts = destinations(case.spec)
    case.spec["linux"]["devices"][0]["path"] = "/dev/infiniband/uverbs0"
    list_device(case.spec, "/dev/infiniband/rdma_cm", 10, 121)
    case.spec["mounts"].append(bind("/sys/class/infiniband", "/sys/class/infiniband"))
    result = case.rewritten(NEW)
    assert result["command"][1:3] == ["--rdmaproxy", "create"]
    (device,) = result["config"]["linux"]["devices"]
    assert (device["path"], device["major"], device["minor"]) == ("/dev/infiniband/uverbs1", 231, 193)
    assert destinations(result["config"]) == mounts and "LD_PRELOAD" not in json.dumps(result)
    assert any("rdma_cm" in note for note in result["notes"])


def test_a_pods_root_container_gets_the_devices_that_the_node_allows(case):
    case.spec = base_spec(["pause"]) | {"annotations": POD_ROOT}
    case.spec["linux"]["namespaces"].append({"type": "network"})
    case.flags = ["--rdmaproxy"]
    assert case.rewritten(NEW)["mode"] == "pod-root"
    case.spec["annotations"] = POD_ROOT | {
        "rdmaproxy.io/devices": "mlx5_0, mlx5_1",
        "rdmaproxy.io/netdevs": "ib0",
    }
    case.settings = 'allow = { devices = ["mlx5_0"], netdevs = ["ib0"] }'
    assert '"mlx5_1", which this node does not allow' in case.refusal(NEW)
    case.settings = case.settings.replace("mlx5_0", "mlx5_*")
    result = case.rewritten(NEW)
    assert [device["minor"] for device in result["config"]["linux"]["devices"]] == [192, 193]
    assert "--rdmaproxy" in result["command"] and len(result["config"]["hooks"]["createRuntime"]) == 1


def give_a_dynamic_major(case):
    case.write(f"{FUNCTION.format(2)}/infiniband_verbs/uverbs1/dev", "240:193")
    case.spec["linux"]["devices"][0]["major"] = 240


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (give_a_dynamic_major, "runsc takes only 231"),
        (lambda case: (case.root / "dev/infiniband/uverbs1").unlink(), "has no /dev/infiniband/uverbs1"),
        (lambda case: case.write("sys/class/infiniband_verbs/abi_version", "5"), "needs verbs ABI 6"),
        (lambda case: case.write("sys/module/ib_core/parameters/netns_mode", "N"), "netns_mode=1"),
        (lambda case: case.add_device(1, "sys/devices/virtual"), "not under /sys/devices/pci"),
        (
            lambda case: shutil.rmtree(case.root / "sys/class/infiniband/mlx5_1/ports/1/gids"),
            "no port with a GID",
        ),
        (
            lambda case: case.link(f"{FUNCTION.format(2)}/driver", "sys/bus/pci/drivers/bnxt_en"),
            'driver is "bnxt_en"',
        ),
    ],
)
def test_what_runscs_proxy_cannot_use_is_refused_beforehand(case, change, message):
    case.settings = NATIVE
    change(case)
    assert message in case.refusal(NEW)
