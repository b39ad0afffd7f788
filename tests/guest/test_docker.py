"""A real Docker daemon in front of the wrapper, alone and behind a stand-in for NVIDIA's toolkit."""

import json
import shutil
import tempfile
from pathlib import Path

import pytest

from harness import bare, nvidia, pingpong, run, start, traffic, wait_until
from harness.containers import RUN_DIRECTORY, Cgroup
from harness.docker import daemon
from harness.inspection import status

pytestmark = [pytest.mark.needs("docker"), pytest.mark.usefixtures("leaves_nothing")]

RUNTIMES = {"rdmaproxy": {"path": "rdmaproxy-runtime"}, "nvidia": {"path": "nvidia-container-runtime"}}
# The host's own nodes are then in /host/infiniband.
WITH_HOST_DEV = "--volume=/dev:/host:ro"


@pytest.fixture(scope="module")
def docker():
    # A short path, since the daemon's sockets are in it.
    with tempfile.TemporaryDirectory(prefix="d") as name:
        wrapper = Path("/usr/local/bin/rdmaproxy-runtime")
        wrapper.symlink_to(shutil.which("rdmaproxy"))
        toolkit = nvidia.install(wrapper.parent)
        nvidia.configure(wrapper.name)
        try:
            with daemon(Path(name), {"runtimes": RUNTIMES}) as client:
                yield client
        finally:
            for path in (wrapper, toolkit, nvidia.CONFIG):
                path.unlink()


def wait_for_traffic(process):
    """Waits until `steady_traffic` has made a whole round that began after this call."""
    rounds = process.stdout.count("round")
    with traffic():
        process.wait_for(lambda: process.stdout.count("round") >= rounds + 2, "checked traffic")


def test_run_exec_pause_update_restart_and_stop(docker):
    def instances():
        return [grant["instance"] for grant in status()["grants"] if grant["name"].startswith(id_[:32])]

    def in_job(*command):
        return docker.command("exec", "job", *command)

    options = ["--name=job", "--runtime=rdmaproxy", "--device=/dev/infiniband/uverbs0", WITH_HOST_DEV]
    job = start(*docker.run(options, "steady_traffic"))
    wait_for_traffic(job)
    id_ = docker("inspect", "--format={{.Id}}", "job").stdout.strip()
    cgroup = Cgroup(Path("/sys/fs/cgroup/docker", id_))
    (first,) = instances()

    pingpong(in_job, bare, "-e")

    docker("pause", "job")
    assert "frozen 1" in cgroup.read("cgroup.events")
    docker("unpause", "job")
    wait_for_traffic(job)

    docker("update", "--pids-limit=77", "--cpu-shares=512", "job")
    assert cgroup.read("pids.max") == "77"
    after = run(*in_job("sh", "-c", "ibv_devinfo; cat /host/infiniband/uverbs0"), check=False)
    assert "hca_id:\trxe0" in after.stdout and "Operation not permitted" in after.stderr
    wait_for_traffic(job)

    docker("restart", "--time=0", "job")
    # Docker killed the program. It had not failed by itself.
    assert job.wait(check=False).stderr == ""
    again = start(*docker.command("logs", "--follow", "--tail=0", "job"))
    wait_for_traffic(again)
    wait_until(lambda: len(now := instances()) == 1 and now != [first], "a new worker in place of the first")

    docker("stop", "--time=0", "job")
    assert again.wait().stderr == ""
    docker("rm", "job")
    wait_until(lambda: not instances(), "the worker to end")
    assert not list(RUN_DIRECTORY.glob(f"bundles/{id_[:32]}*"))


def behind_nvidia(docker, *options):
    """Gives the launch of a container that asks for a GPU and, by its variable, for every RDMA node."""
    variables = ["--env=NVIDIA_VISIBLE_DEVICES=all", "--env=NVIDIA_MOFED=enabled"]
    all_options = ["--rm", "--runtime=nvidia", *variables, WITH_HOST_DEV, *options]
    script = f"""head -c1 {nvidia.GPU} {nvidia.LIBRARY} {nvidia.HOOK_MARK} >/dev/null || exit
        for node in /host/infiniband/*; do head -c0 $node 2>&1 | grep -q 'not permitted' || exit; done
        exec "$@" """
    return lambda *command: docker.run(all_options, "sh", "-c", script, "-", *command)


def test_behind_nvidias_toolkit_a_container_has_its_gpu_and_only_its_own_nic(docker, add_rxe):
    other = add_rxe()
    launch = behind_nvidia(docker, "--device=/dev/infiniband/uverbs0")
    script = f'[ ! -e /dev/infiniband/{other.uverbs} ] && [ $(ls /sys/class/infiniband) = rxe0 ] && exec "$@"'
    pingpong(lambda *command: launch("sh", "-c", script, "-", *command), bare)


def test_nvidia_mofed_alone_gives_no_device(docker):
    result = run(*behind_nvidia(docker)("ls", "/dev"))
    assert "nvidia0" in result.stdout and "infiniband" not in result.stdout
    assert "NVIDIA_MOFED=enabled grants no device" in result.stderr


def test_doctor_tells_the_order(docker):
    def levels():
        findings = json.loads(run("rdmaproxy", "doctor", "--json").stdout)["findings"]
        return [(it["check"], it["level"]) for it in findings if it["check"] in ("engine", "nvidia")]

    assert ("engine", "ok") in levels() and ("nvidia", "ok") in levels()
    nvidia.configure("runc")
    try:
        assert ("nvidia", "warning") in levels()
    finally:
        nvidia.configure("rdmaproxy-runtime")
