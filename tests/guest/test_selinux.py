"""Confined containers, with SELinux enforcing a stand-in for container-selinux."""

import json
from pathlib import Path

import pytest

from harness import bare, containers, pair, pingpong, prepared, run
from harness.rdma import ADDRESS, cm_listening

pytestmark = [pytest.mark.machine("selinux"), pytest.mark.needs("selinux")]

SELINUX = Path("/sys/fs/selinux")
FILES = "system_u:object_r:container_file_t:s0:c0"


def enforce(policy):
    if not SELINUX.is_mount():
        run("mount", "-t", "selinuxfs", "selinuxfs", SELINUX)
    # The kernel takes a policy in one write.
    with (SELINUX / "load").open("wb", buffering=0) as file:
        file.write((prepared("selinux") / policy).read_bytes())
    run("chcon", "system_u:object_r:infiniband_device_t:s0", *Path("/dev/infiniband").iterdir())
    (SELINUX / "enforce").write_text("1")


@pytest.fixture
def confined(leaves_nothing):
    """Makes a container with the labels that an engine gives it."""

    def make(*command, **options):
        container = bundle("runc", *command, **options)
        container.spec["process"]["selinuxLabel"] = "system_u:system_r:container_t:s0:c0"
        container.spec["linux"]["mountLabel"] = FILES
        (container.rootfs / "etc/ld.so.preload").write_text("libanl.so.1\n")
        run("chcon", "--recursive", "--no-dereference", FILES, container.rootfs)
        return container

    with containers.bundles() as bundle:
        yield make
    run("rdmaproxy", "grant", "remove", "job", check=False)


def doctors_finding():
    findings = json.loads(run("rdmaproxy", "doctor", "--json", check=False).stdout)["findings"]
    return next(finding for finding in findings if finding["check"] == "selinux")


def test_without_the_module_no_device_opens_and_doctor_says_why(confined):
    enforce("without-module")
    result = run(*confined("sh", "-c", "ls /dev/infiniband; ibv_devinfo").command(), check=False)
    assert "uverbs0" in result.stdout and "hca_id" not in result.stdout
    assert doctors_finding()["fix"].startswith("semodule -i")


def test_with_the_module_confined_containers_carry_traffic(confined):
    enforce("with-module")
    assert doctors_finding()["level"] == "ok"
    run("rdmaproxy", "grant", "create", "job")
    run("dmesg", "--clear")

    def by_cdi(*command):
        return confined(*command, nodes=[]).with_grant("job")

    def by_the_wrapper(*command):
        return confined(*command).command()

    pingpong(by_cdi, by_the_wrapper, "-e", rounds=100)
    rping = ["rping", "-a", ADDRESS, "-C", 3, "-V"]
    pair(by_the_wrapper(*rping, "-s"), bare(*rping, "-c"), ready=cm_listening)
    for launch in (by_cdi, by_the_wrapper):
        files = ["/dev/infiniband/uverbs0", "/etc/ld.so.preload"]
        labels = run(*launch("stat", "--format=%C", *files)).stdout.split()
        assert labels == ["system_u:object_r:container_file_t:s0"] * 2
    assert "denied" not in run("dmesg").stdout


def test_the_module_opens_no_node_of_the_host(confined):
    enforce("with-module")
    # With no grant, and with a device rule that allows the node.
    container = confined("head", "-c0", "/host/infiniband/uverbs0")
    container.spec["linux"]["devices"].clear()
    container.spec["mounts"].append(containers.bind("/dev", "/host"))
    assert "Permission denied" in run(*container.command(), check=False).stderr
