"""Standing grants, and podman: by CDI, and through the wrapper."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest

from harness import containers, pingpong, run, start, wait_until, workers
from harness.containers import PROFILE, RUN_DIRECTORY, Podman

pytestmark = pytest.mark.usefixtures("leaves_nothing")

BY_CDI = ["--device", "rdmaproxy.io/grant=job"]


def listed():
    return {
        grant["name"]: grant
        for grant in json.loads(run("rdmaproxy", "grant", "list", "--json").stdout)["grants"]
    }


@pytest.fixture
def removes_job(leaves_nothing):
    yield
    run("rdmaproxy", "grant", "remove", "job", check=False)


@pytest.fixture(scope="module")
def podman(tmp_path_factory):
    return Podman(tmp_path_factory.mktemp("podman"))


@pytest.mark.needs("podman")
def test_pingpong_under_podman_by_cdi_and_by_the_wrapper(podman, removes_job, tmp_path):
    run("rdmaproxy", "grant", "create", "job", "--device", "rxe0")
    wrapper = tmp_path / "rdmaproxy-runtime"
    wrapper.symlink_to(shutil.which("rdmaproxy"))
    (podman.rootfs / "etc/ld.so.preload").write_text("libanl.so.1\n")
    # Each checks the image's list, and then is a PID 1 that reaps nothing.
    script = 'grep -q libanl /etc/ld.so.preload && [ ! -w /etc/ld.so.preload ] && exec cat < <(exec "$@")'
    first = ["bash", "-c", script, "-"]

    def by_cdi(*command):
        return podman.run("crun", [*BY_CDI, f"--security-opt=seccomp={PROFILE}"], *first, *command)

    def by_the_wrapper(*command):
        options = ["--device", "/dev/infiniband/uverbs0", f"--security-opt=seccomp={podman.default_profile}"]
        return podman.run(wrapper, options, *first, *command)

    pingpong(by_cdi, by_the_wrapper)


@pytest.mark.needs("podman")
def test_the_hook_refuses_podmans_own_profile(podman, removes_job):
    run("rdmaproxy", "grant", "create", "job")
    options = [*BY_CDI, f"--security-opt=seccomp={podman.default_profile}"]
    result = run(*podman.run("runc", options, "true"), check=False)
    assert result.status != 0
    for said in (result.stderr, Path(listed()["job"]["log"]).read_text()):
        assert "allows pidfd_getfd" in said and "rdmaproxy oci seccomp" in said


def test_a_grant_outlives_its_launchers_cgroup_and_binary(removes_job, tmp_path):
    unit, program = Path("/sys/fs/cgroup/unit"), tmp_path / "rdmaproxy"
    unit.mkdir()
    shutil.copy(shutil.which("rdmaproxy"), program)
    run("sh", "-c", f"echo $$ >{unit}/cgroup.procs; exec unshare --cgroup {program} grant create job")
    (unit / "cgroup.kill").write_text("1")
    unit.rmdir()
    program.unlink()

    grant = listed()["job"]
    assert grant["alive"] and grant["devices"] == ["rxe0"]
    assert Path(f"/proc/{grant['worker_pid']}/cgroup").read_text().startswith("0::/rdmaproxy/rdmaproxy-")
    spec = json.loads(Path(grant["cdi_spec"]).read_text())
    (hook,) = spec["devices"][0]["containerEdits"]["hooks"]
    assert spec["cdiVersion"] == "0.5.0" and "rdmaproxy" in run(hook["path"], "--version").stdout
    assert "exists" in run("rdmaproxy", "grant", "create", "job", check=False).stderr

    # A sandbox keeps its worker when the grant is removed.
    sandbox = start("rdmaproxy", "exec", "--mount", grant["directory"], "--", "sh")
    sandbox.write("echo ready\n")
    sandbox.wait_for_output("ready")
    run("rdmaproxy", "grant", "remove", "job")
    assert "job" not in listed() and not Path(grant["cdi_spec"]).exists()
    assert not Path(hook["path"]).exists()
    sandbox.write("ibv_devinfo\n")
    assert "hca_id" in sandbox.wait().stdout


def open_as_another_user(directory):
    node = directory / "dev/infiniband/uverbs0"
    assert node.is_char_device()
    return run("setpriv", "--reuid=1234", "--regid=1234", "--clear-groups", "head", "-c0", node, check=False)


def test_a_user_of_the_host_cannot_open_a_standing_grant(removes_job):
    run("rdmaproxy", "grant", "create", "job")
    directory = Path(listed()["job"]["directory"])
    assert "Permission denied" in open_as_another_user(directory).stderr
    inside = run("rdmaproxy", "exec", "--mount", directory, "--user", 1234, "--", "ibv_devinfo")
    assert "hca_id" in inside.stdout


def test_a_user_of_the_host_cannot_open_a_pods_grant():
    with containers.bundles() as bundle:
        container = bundle("runc", "sh", "-c", "echo ready; exec cat")
        # A pod's grant stays in its directory, for the pod's later containers.
        container.spec["annotations"] = {"io.kubernetes.cri.sandbox-id": "1234"}
        process = start(*container.command())
        process.wait_for_output("ready")
        (directory,) = RUN_DIRECTORY.glob("grants/pod-1234@*")
        assert "Permission denied" in open_as_another_user(directory).stderr
        process.wait()
    wait_until(lambda: not directory.exists(), "the grant to end")


@pytest.mark.needs("runsc")
def test_runsc_reaches_its_grant_from_a_user_namespace():
    with containers.bundles() as bundle:
        container = bundle("runsc", "ibv_devices")
        linux = container.spec["linux"]
        linux["namespaces"] += [{"type": "user"}, {"type": "network"}]
        linux["uidMappings"] = linux["gidMappings"] = [{"containerID": 0, "hostID": 100_000, "size": 65_536}]
        run("chown", "-R", "100000:100000", container.rootfs)
        assert "rxe0" in run(*container.command()).stdout


def test_a_dead_grant_is_listed_and_replaced(removes_job):
    run("rdmaproxy", "grant", "create", "job")
    dead = listed()["job"]["worker_pid"]
    os.kill(dead, signal.SIGKILL)
    wait_until(lambda: dead not in workers() and not listed()["job"]["alive"], "the worker to end")
    run("rdmaproxy", "grant", "create", "job")
    grant = listed()["job"]
    assert "hca_id" in run("rdmaproxy", "exec", "--mount", grant["directory"], "--", "ibv_devinfo").stdout


def test_a_failed_create_leaves_no_grant():
    result = run("rdmaproxy", "grant", "create", "job", "--device", "mlx5_9", check=False)
    assert "the devices are: rxe0" in result.stderr
    assert not (RUN_DIRECTORY / "grants/job").exists()
