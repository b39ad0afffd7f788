"""What an operator installs: the packages, and the host check."""

import json
from pathlib import Path

import pytest

from harness import bare, pingpong, prepared, proxied, run, start, wait_until
from harness.containers import Cgroup, bundles
from harness.inspection import grant_of


def doctor(*prefix, options=()):
    result = run(*prefix, "rdmaproxy", "doctor", "--json", *options, check=False)
    return result.status, json.loads(result.stdout)


def problems(report):
    return {finding["check"]: finding for finding in report["findings"] if finding["level"] != "ok"}


def test_doctor_passes_a_good_host():
    status, report = doctor()
    assert status == 0
    assert not problems(report).keys() & {"kernel", "cuse", "fuse", "mseal", "device", "port", "rdma_cm"}
    assert "rxe0 is uverbs0, with the rxe schema" in [finding["found"] for finding in report["findings"]]


def test_doctors_fix_for_a_port_works(add_rxe):
    device = add_rxe()
    run("ip", "link", "set", device.netdev, "down")
    status, report = doctor(options=["--strict"])
    assert status == 1
    assert problems(report)["port"]["found"] == f"{device.name}/1 is DOWN"
    run("sh", "-c", problems(report)["port"]["fix"].partition(",")[0])
    assert "port" not in problems(doctor()[1])


def test_doctor_fails_a_user():
    status, report = doctor("setpriv", "--reuid=1000")
    assert status == 1
    assert "sudo" in problems(report)["privileges"]["fix"]


def test_workers_run_in_the_packages_slice_once_that_is_active(leaves_nothing):
    # As systemd does when it starts the slice.
    ours = Path("/sys/fs/cgroup/system.slice/system-rdmaproxy.slice")
    ours.mkdir(parents=True)
    try:
        for parent in (ours.parents[1], ours.parent):
            Cgroup(parent).write("cgroup.subtree_control", "+cpu +memory")
        process = start(*proxied("sh", "-c", "echo ready; exec cat"))
        process.wait_for_output("ready")
        grant = grant_of(process)
        cgroup = Cgroup(ours / "rdmaproxy" / grant["instance"])
        wait_until(
            lambda: (cgroup.path / "cpu.max").exists() and "max" not in cgroup.read("cpu.max"), "a limit"
        )
        assert grant["worker_pid"] in cgroup.members() and cgroup.read("memory.max").isdigit()
        process.wait()
    finally:
        remove = ["find", ours.parent, "-depth", "-type", "d", "-delete"]
        wait_until(
            lambda: run(*remove, check=False).status == 0 or not ours.parent.exists(), "the slice to empty"
        )


@pytest.mark.needs("packages")
def test_the_deb_runs_a_container(tmp_path):
    (deb,) = prepared("packages").glob("*.deb")
    # A database of its own: reading this machine's takes long under emulation.
    (tmp_path / "updates").mkdir()
    (tmp_path / "status").touch()
    dpkg = ["dpkg", "--admindir", tmp_path, "--force-depends"]
    run(*dpkg, "--install", deb)
    try:
        with bundles() as make:

            def contained(*command):
                wrapped = make("runc", *command).command()
                assert wrapped[:2] == ["rdmaproxy", "runtime"]
                return ["env", "PATH=/usr/bin:/usr/sbin", "rdmaproxy-runtime", *wrapped[2:]]

            pingpong(contained, bare)
    finally:
        run(*dpkg, "--purge", "rdmaproxy")
