"""Conditions of isolation that a policy waives by name, and what `rdmaproxy status` says of them."""

import json
from pathlib import Path

import pytest

from harness import containers, run, wait_until
from harness.containers import RUN_DIRECTORY, list_device
from harness.inspection import status, write_policy

pytestmark = pytest.mark.usefixtures("leaves_nothing")

WAIVERS = 'waive = ["PID_Namespace", "capabilities", "window_guard"]'


@pytest.fixture
def make(leaves_nothing):
    with containers.bundles() as maker:
        yield maker
    run("rdmaproxy", "grant", "remove", "job", check=False)
    wait_until(
        lambda: not status()["grants"] and not list(RUN_DIRECTORY.glob("workers/*.waived")),
        "the records to go with their workers",
    )


def isolation(grant):
    names = [sentence.partition(":")[0] for sentence in grant["not_guaranteed"]]
    assert names == grant["waived"]
    return grant["isolation"], names


def with_sys_module(container):
    container.spec["process"]["capabilities"]["bounding"].append("CAP_SYS_MODULE")
    return container


def test_the_wrapper_lists_only_what_is_unmet(make, tmp_path):
    container = with_sys_module(make("crun", "sleep", "infinity"))
    container.options = ["--policy", write_policy(tmp_path, WAIVERS)]
    container.launch()
    assert isolation(container.grant()) == ("best-effort", ["capabilities"])
    assert "not guaranteed  capabilities: it has CAP_SYS_MODULE" in run("rdmaproxy", "status").stdout
    metrics = run("rdmaproxy", "status", "--metrics").stdout.splitlines()
    (line,) = (line for line in metrics if line.startswith("rdmaproxy_waived_condition_info"))
    assert line.endswith('condition="capabilities"} 1')


def test_a_standing_grant_is_strict_until_a_container_needs_a_waiver(make, tmp_path):
    run("rdmaproxy", "grant", "create", "job", "--policy", write_policy(tmp_path, WAIVERS))
    refused = with_sys_module(make("runc", "true", nodes=[]))
    del refused.spec["linux"]["seccomp"]
    said = run(*refused.with_grant("job"), check=False).stderr
    assert "isolated: pidfd_getfd: " in said and "CAP_SYS_MODULE" not in said
    assert isolation(*status()["grants"]) == ("strict", [])

    run(*with_sys_module(make("crun", "true", nodes=[])).with_grant("job"))
    assert isolation(*status()["grants"]) == ("best-effort", ["capabilities"])


def test_a_record_from_before_waivers_keeps_its_level(make, tmp_path):
    run(
        "rdmaproxy", "grant", "create", "job", "--policy", write_policy(tmp_path, 'isolation = "best-effort"')
    )
    path = RUN_DIRECTORY / "grants/job/grant.json"
    record = json.loads(path.read_text())
    del record["waive"], record["manifest"]["has_low_windows"]
    path.write_text(json.dumps(record))
    run(*with_sys_module(make("crun", "true", nodes=[])).with_grant("job"))
    assert isolation(*status()["grants"]) == ("best-effort", ["capabilities"])


def test_udmabuf_is_refused_unless_the_kernel_is_seen_to_respect_seals(make):
    container = make("crun", "true")
    major, minor = Path("/sys/class/misc/udmabuf/dev").read_text().split(":")
    list_device(container.spec, "/dev/udmabuf", int(major), int(minor))
    container.command()
    rewrite = ["rdmaproxy", "oci", "rewrite", "--runtime", "crun", container.directory]
    assert json.loads(run(*rewrite).stdout)["notes"] == []
    hidden = ["unshare", "--mount", "sh", "-c", 'mount --bind /dev/null /dev/udmabuf && exec "$@"', "-"]
    assert "udmabuf: it may open /dev/udmabuf" in run(*hidden, *rewrite, check=False).stderr
