"""Standing grants, and podman: by CDI, and through the wrapper."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest

from harness import pingpong, run, start, wait_until, workers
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
