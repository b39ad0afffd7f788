"""What the runtime wrapper makes of a spec, judged against a made-up host.

No runsc that has --rdmaproxy can be installed from a distribution, so a script stands in for its `flags`.
"""

import json
import os
import shutil

import pytest

from harness import run
from harness.containers import PROFILE, base_spec, bind, list_device

FUNCTION = "sys/devices/pci0000:00/0000:00:0{}.0"
POD_ROOT = {"io.kubernetes.cri.container-type": "sandbox"}


class Case:
    """A host with mlx5_0 and mlx5_1, and a spec that lists the second."""

    def __init__(self, directory):
        self.directory, self.root = directory, directory / "host"
        self.write("sys/class/infiniband_verbs/abi_version", "6")
        self.write("sys/class/misc/rdma_cm/dev", "10:121")
        for number in (0, 1):
            self.add_device(number, FUNCTION.format(number + 1))
        self.spec = base_spec(["true"])
        list_device(self.spec, "/dev/infiniband/uverbs1", 231, 193)
        (directory / "bundle/rootfs").mkdir(parents=True)
        self.settings, self.policy = "", ""

    def write(self, path, text):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_text(text + "\n")

    def link(self, path, target):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / target).mkdir(parents=True, exist_ok=True)
        (self.root / path).unlink(missing_ok=True)
        (self.root / path).symlink_to(os.path.relpath(self.root / target, (self.root / path).parent))

    def add_device(self, number, parent):
        name, node = f"mlx5_{number}", f"uverbs{number}"
        self.write(f"{parent}/infiniband/{name}/ports/1/gids/0", "fe80:0000:0000:0000:0000:0000:0000:0001")
        self.write(f"{parent}/infiniband_verbs/{node}/dev", f"231:{192 + number}")
        self.write(f"{parent}/infiniband_verbs/{node}/ibdev", name)
        self.write(f"dev/infiniband/{node}", "")
        self.link(f"sys/class/infiniband/{name}", f"{parent}/infiniband/{name}")
        self.link(f"sys/class/infiniband_verbs/{node}", f"{parent}/infiniband_verbs/{node}")
        if "pci" in parent:
            self.link(f"{parent}/infiniband/{name}/device", parent)
            self.link(f"{parent}/driver", "sys/bus/pci/drivers/mlx5_core")

    def runtime(self, kind):
        """Prints its arguments."""
        path = self.directory / kind / kind.removeprefix("new-")
        path.parent.mkdir(exist_ok=True)
        flags = "  -rdmaproxy" if kind == "new-runsc" else "  -rdmaproxy-not"
        path.write_text(f'#!/bin/sh\nif [ "$1" = flags ]; then echo "{flags}" >&2; else echo "$@"; fi\n')
        path.chmod(0o755)
        return path

    def attempt(self, kind):
        files = {"bundle/config.json": json.dumps(self.spec), "s.toml": self.settings, "p.toml": self.policy}
        for name, text in files.items():
            (self.directory / name).write_text(text)
        options = ["--runtime", self.runtime(kind), "--sysfs-root", self.root, "--settings", "s.toml"]
        command = ["rdmaproxy", "oci", "rewrite", *options, "--policy", "p.toml", "bundle"]
        return run(*command, check=False, cwd=self.directory)

    def rewritten(self, kind="runc"):
        result = self.attempt(kind)
        assert result.status == 0, result
        return json.loads(result.stdout)

    def refusal(self, kind="runc"):
        result = self.attempt(kind)
        assert result.status == 1 and not result.stdout, result
        return result.stderr


@pytest.fixture
def case(tmp_path):
    return Case(tmp_path)


def destinations(config):
    return [mount["destination"] for mount in config["mounts"]]


def test_the_hosts_nodes_are_swapped_and_unknown_fields_kept(case):
    list_device(case.spec, "/dev/infiniband/umad1", 231, 1)
    list_device(case.spec, "/dev/infiniband/rdma_cm", 10, 121)
    list_device(case.spec, "/dev/fuse", 10, 229)
    case.spec["mounts"].append(bind("data", "/sys/class/own") | {"future": 1})
    case.spec["future"] = case.spec["linux"]["devices"][-1]["future"] = {"largest": 2**64 - 1}
    case.spec["process"]["capabilities"]["bounding"].append("CAP_FUTURE")
    result = case.rewritten()
    config, linux = result["config"], result["config"]["linux"]

    assert result["mode"] == "proxy" and "RDMAPROXY_DEVICES=mlx5_1" in config["process"]["env"]
    assert result["notes"] == ['"/dev/infiniband/umad1" is left out: it is not proxied']
    assert linux["devices"] == case.spec["linux"]["devices"][-1:] and config["future"] == case.spec["future"]
    allowed = {(rule["major"], rule["minor"]) for rule in linux["resources"]["devices"] if rule["allow"]}
    assert allowed == {(10, 229), (231, 65536), (231, 65537)}
    order = destinations(config)
    assert order.index("/sys") < order.index("/sys/class") < order.index("/sys/class/own")
    own = config["mounts"][order.index("/sys/class/own")]
    assert own["source"] == str(case.directory / "bundle/data") and own["future"] == 1
    assert all("ro" in mount["options"] for mount in config["mounts"] if "/run/" in mount["source"])


def test_a_renamed_or_mounted_node_is_found(case):
    case.spec["linux"]["devices"][0]["path"] = "/dev/nic"
    assert "RDMAPROXY_DEVICES=mlx5_1" in case.rewritten()["config"]["process"]["env"]
    case.spec["linux"]["devices"] = []
    assert case.rewritten()["config"] == case.spec
    case.spec["mounts"].append(bind("/dev/infiniband", "/dev/infiniband"))
    assert "RDMAPROXY_DEVICES=mlx5_1" in case.rewritten()["config"]["process"]["env"]


def allow_all(spec):
    spec["linux"]["resources"]["devices"].append({"allow": True, "access": "rwm"})


def add_sys_admin(spec):
    spec["process"]["capabilities"]["bounding"].append("CAP_SYS_ADMIN")


@pytest.mark.parametrize(
    ("change", "fix"),
    [
        (allow_all, "drop --privileged"),
        (
            lambda spec: spec["linux"]["resources"]["devices"].append(
                {"allow": True, "type": "c", "major": 10}
            ),
            "wildcard",
        ),
        (add_sys_admin, "use a user namespace"),
        (lambda spec: spec["linux"]["namespaces"].pop(0), "give it its own"),
        (lambda spec: spec["linux"]["namespaces"][0].update(path="/proc/1/ns/pid"), "give it its own"),
        (lambda spec: spec.update(annotations={"run.oci.seccomp_bpf_data": ""}), "remove the annotation"),
    ],
)
def test_a_breach_is_refused_with_its_fix_unless_best_effort(case, change, fix):
    change(case.spec)
    assert fix in case.refusal()
    case.policy = 'isolation = "best-effort"'
    assert fix in case.rewritten()["notes"][0]


def test_a_privileged_container_passes_through_on_request(case):
    case.settings = 'privileged = "pass-through"'
    allow_all(case.spec)
    assert "drop --privileged" in case.refusal()
    add_sys_admin(case.spec)
    assert case.rewritten()["mode"] == "untouched"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda spec: spec["linux"]["devices"][0].update(minor=250), "231:250, which no RDMA device"),
        (lambda spec: spec["linux"]["devices"][0].update(minor="193"), "malformed at linux.devices[0]"),
        (
            lambda spec: spec["linux"]["devices"][0].update(path="/dev/infiniband/umad0", minor=0),
            "add a /dev/inf",
        ),
        (lambda spec: spec.update(Linux=spec.pop("linux")), 'write the key "Linux" as "linux"'),
        (lambda spec: spec.update(mounts=3), "malformed at mounts"),
        (lambda spec: spec.update(hooks=[]), "malformed"),
        (lambda spec: spec.pop("root"), "no root.path"),
        (lambda spec: spec["linux"].update(seccomp=[]), "no defaultAction"),
        (lambda spec: spec["linux"]["namespaces"].pop(1), "no mount namespace"),
        (lambda spec: spec.update(annotations={"rdmaproxy.io/netdevs": "eth0"}), "`netdevs` under [allow]"),
    ],
)
def test_a_wrong_spec_gets_a_clear_error(case, change, message):
    change(case.spec)
    assert message in case.refusal()


@pytest.mark.parametrize("text", ['{"linux": {', "[]", "", "[" * 100_000], ids=len)
def test_a_malformed_bundle_is_left_as_it_was(case, text):
    bundle = case.directory / "bundle"
    (bundle / "config.json").write_text(text)
    result = run(
        "rdmaproxy", "runtime", "--runtime", case.runtime("runc"), "create", "x", check=False, cwd=bundle
    )
    assert (result.status, result.stdout) == (1, "") and "config.json is malformed" in result.stderr
    assert (bundle / "config.json").read_text() == text and len(list(bundle.iterdir())) == 2


def test_other_commands_reach_the_runtime_as_they_came(case):
    link = case.directory / "rdmaproxy-crun"
    link.symlink_to(shutil.which("rdmaproxy"))
    path = {"PATH": case.runtime("crun").parent}
    for line in ("--version", "--root /r --debug exec -t x ls --policy -h -- y", "delete --force x"):
        assert run(link, *line.split(), env=path).stdout == line + "\n"


def test_a_profile_loses_only_pidfd_getfd(tmp_path):
    profile = json.loads(run("rdmaproxy", "oci", "seccomp").stdout)
    assert profile == json.loads(PROFILE.read_text()) and "pidfd_getfd" not in PROFILE.read_text()
    profile["syscalls"][0]["names"].append("pidfd_getfd")
    (tmp_path / "base.json").write_text(json.dumps(profile))
    derived = run("rdmaproxy", "oci", "seccomp", tmp_path / "base.json").stdout
    assert json.loads(derived) == json.loads(PROFILE.read_text())


def test_an_older_runsc_gets_the_view_and_no_way_to_the_hosts_nodes(case):
    result = case.rewritten("runsc")
    assert result["mode"] == "tunnel" and "--rdmaproxy" not in result["command"]
    assert {"/sys/class/infiniband", "/dev/infiniband"} <= set(destinations(result["config"]))
    writable = [mount for mount in result["config"]["mounts"] if "ro" not in mount["options"]]
    assert destinations({"mounts": writable})[:3] == ["/proc", "/dev", "/dev/infiniband/uverbs1"]
    case.spec["mounts"].append(bind("/dev", "/host/dev"))
    assert "leads to the host's own RDMA nodes" in case.refusal("runsc")


def test_a_newer_runsc_gets_the_flag_the_hosts_nodes_and_none_of_our_mounts(case):
    mounts = destinations(case.spec)
    case.spec["linux"]["devices"][0]["path"] = "/dev/infiniband/uverbs0"
    list_device(case.spec, "/dev/infiniband/rdma_cm", 10, 121)
    case.spec["mounts"].append(bind("/sys/class/infiniband", "/sys/class/infiniband"))
    result = case.rewritten("new-runsc")
    assert result["command"][1:3] == ["--rdmaproxy", "create"]
    (device,) = result["config"]["linux"]["devices"]
    assert (device["path"], device["major"], device["minor"]) == ("/dev/infiniband/uverbs1", 231, 193)
    assert destinations(result["config"]) == mounts and "LD_PRELOAD" not in json.dumps(result)
    assert any("rdma_cm" in note for note in result["notes"])


def test_a_pods_root_container_gets_the_devices_that_the_node_allows(case):
    case.spec = base_spec(["pause"]) | {"annotations": POD_ROOT}
    case.spec["linux"]["namespaces"].append({"type": "network"})
    assert case.rewritten("new-runsc")["mode"] == "untouched"
    case.spec["annotations"] = POD_ROOT | {
        "rdmaproxy.io/devices": "mlx5_0, mlx5_1",
        "rdmaproxy.io/netdevs": "ib0",
    }
    case.settings = 'allow = { devices = ["mlx5_0"], netdevs = ["ib0"] }'
    assert '"mlx5_1", which this node does not allow' in case.refusal("new-runsc")
    case.settings = case.settings.replace("mlx5_0", "mlx5_*")
    result = case.rewritten("new-runsc")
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
            lambda case: case.link(f"{FUNCTION.format(2)}/driver", "sys/bus/pci/drivers/efa"),
            'driver is "efa"',
        ),
    ],
)
def test_what_a_newer_runsc_cannot_use_is_refused_beforehand(case, change, message):
    change(case)
    assert message in case.refusal("new-runsc")
