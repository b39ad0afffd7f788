"""The wrapper beside NVIDIA's container toolkit, judged against a made-up host."""

import shutil

import pytest
from oci_case import Case

from harness import nvidia, run
from harness.containers import list_device

ALL_NODES = [("uverbs0", 231, 192), ("uverbs1", 231, 193), ("rdma_cm", 10, 121)]


@pytest.fixture
def case(tmp_path):
    return Case(tmp_path)


def add_mofed(spec, nodes=ALL_NODES):
    spec["process"]["env"].append("NVIDIA_MOFED=enabled")
    nvidia.add_nodes(spec, [(nvidia.GPU, 195, 0)])
    nvidia.add_nodes(spec, [(f"/dev/infiniband/{name}", major, minor) for name, major, minor in nodes])


def reachable(config):
    """The numbers of the devices that a spec lists or allows."""
    linux = config["linux"]
    entries = linux["devices"] + [rule for rule in linux["resources"]["devices"] if rule["allow"]]
    return {(entry["major"], entry["minor"]) for entry in entries}


@pytest.mark.parametrize("kind", ["runc", "crun", "runsc-2024"])
def test_nvidia_mofed_adds_nothing_to_a_grant(case, kind):
    add_mofed(case.spec)
    result = case.rewritten(kind)
    assert "RDMAPROXY_DEVICES=mlx5_1" in result["config"]["process"]["env"]
    assert reachable(result["config"]) == {(195, 0), (231, 65536), (231, 65537)}
    assert "left out uverbs0, rdma_cm, since NVIDIA_MOFED" in result["notes"][-1]


@pytest.mark.parametrize("kind", ["runc", "crun", "runsc-2024", "runsc-2026"])
@pytest.mark.parametrize("nodes", [ALL_NODES, ALL_NODES[:1]], ids=["all", "stale-dev"])
def test_nvidia_mofed_alone_is_no_grant(case, kind, nodes):
    case.spec["linux"]["devices"].clear()
    case.spec["linux"]["resources"]["devices"].pop()
    add_mofed(case.spec, nodes)
    result = case.rewritten(kind)
    assert result["mode"] == "confined" and reachable(result["config"]) == {(195, 0)}
    assert "--rdmaproxy" not in result["command"]


def test_a_container_that_was_given_every_device_keeps_them(case):
    list_device(case.spec, "/dev/infiniband/uverbs0", 231, 192)
    add_mofed(case.spec)
    result = case.rewritten()
    assert "RDMAPROXY_DEVICES=mlx5_0,mlx5_1" in result["config"]["process"]["env"] and not result["notes"]


@pytest.mark.parametrize("name", ["nvidia-container-runtime.cdi", "link", "script"])
def test_the_wrapper_creates_nothing_through_nvidias_runtime(tmp_path, name):
    for file in ("nvidia-container-runtime.cdi", "script"):
        (tmp_path / file).write_text("#!/bin/sh\necho NVIDIA Container Runtime version 1.18.0\n")
        (tmp_path / file).chmod(0o755)
    (tmp_path / "link").symlink_to("nvidia-container-runtime.cdi")
    wrapper = ["rdmaproxy", "runtime", "--runtime", tmp_path / name]
    refused = run(*wrapper, "create", "--bundle", tmp_path, "job", check=False)
    assert refused.status == 1 and not refused.stdout and 'runtimes = ["rdmaproxy-runtime"]' in refused.stderr
    # A container that exists can still be stopped.
    assert "NVIDIA" in run(*wrapper, "kill", "job").stdout


def test_two_runtimes_that_name_each_other_end_with_an_error(tmp_path):
    other = tmp_path / "other"
    other.write_text(f'#!/bin/sh\nexec {shutil.which("rdmaproxy")} runtime --runtime "$0" "$@"\n')
    other.chmod(0o755)
    assert "runs rdmaproxy again" in run(other, "kill", "job", check=False).stderr
