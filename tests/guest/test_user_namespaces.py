"""A standing grant in a user namespace with id-mapped mounts, as the kubelet has for `hostUsers: false`."""

import json
import os
import signal

import pytest

from harness import bare, conda_env, containers, pingpong, run, start
from harness.containers import ID_MAP, RUN_DIRECTORY
from harness.inspection import child_of, status


@pytest.fixture
def contained(leaves_nothing):
    """Gives the command line of a container with the grant. Debian's runc cannot id-map a mount."""
    runc = conda_env("runc") / "bin/runc"
    profile = json.loads(run("rdmaproxy", "oci", "seccomp").stdout)

    def command_line(*command, own_network=False, id_mapped=True):
        container = bundle("runc", *command, nodes=[])
        container.program = runc
        container.spec["linux"]["seccomp"] = profile
        if own_network:
            container.join_network()
        container.add_user_namespace()
        words = container.with_grant("job")
        for mount in container.spec["mounts"]:
            if id_mapped and mount["source"].startswith(str(RUN_DIRECTORY)):
                mount |= {"uidMappings": [ID_MAP], "gidMappings": [ID_MAP]}
        container.command()
        return words

    run("rdmaproxy", "grant", "create", "job", "--device", "rxe0")
    with containers.bundles() as bundle:
        yield command_line
    run("rdmaproxy", "grant", "remove", "job")


def test_traffic_through_id_mapped_mounts(contained):
    pingpong(contained, bare, "-e")


def test_an_id_mapped_view_is_filtered_and_outlives_its_parser(contained, add_rxe):
    add_rxe()
    script = """stat -c %u:%g /sys/class/infiniband /dev/infiniband/uverbs0; ls /sys/class/net
        ls /sys/class/infiniband; echo ready; read line; cat /sys/class/infiniband/*/node_type"""
    process = start(*contained("sh", "-c", script, own_network=True))
    process.wait_for_output("ready")
    (worker,) = (grant["worker_pid"] for grant in status()["grants"] if grant["name"] == "job")
    parser = child_of(worker, "parser")
    os.kill(parser, signal.SIGKILL)
    process.wait_for(lambda: child_of(worker, "parser") not in (parser, None), "the next parser")
    lines = process.wait().stdout.splitlines()
    # Without the mapping, the owner would be 65534.
    assert lines[:2] == ["0:0", "0:0"]
    assert "lo" in lines and "d1" not in lines and "rxe1" not in lines
    assert lines[-3:] == ["rxe0", "ready", "1: CA"]


@pytest.mark.kernel("6.1")
def test_an_older_kernel_serves_a_user_namespace_only_without_id_mapping(contained):
    refused = run(*contained("true"), check=False)
    assert refused.status != 0 and "MOUNT_ATTR_IDMAP" in refused.stderr
    assert "hca_id:\trxe0" in run(*contained("ibv_devinfo", id_mapped=False)).stdout
