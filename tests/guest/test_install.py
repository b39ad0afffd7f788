"""What an operator installs: the packages, and the host check."""

import json

import pytest

from harness import bare, pingpong, prepared, run
from harness.containers import bundles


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
