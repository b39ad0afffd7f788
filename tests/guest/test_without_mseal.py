"""Strict isolation on a kernel without mseal (tests/programs/guard_low.c). See docs/security.md."""

import json
import shutil
import socket
import subprocess
from pathlib import Path

import pytest

from harness import containers, pingpong, proxied, run
from harness.containers import Podman
from harness.inspection import answers, status, write_policy
from harness.sandbox import Sandbox

pytestmark = [pytest.mark.kernel("6.1"), pytest.mark.usefixtures("leaves_nothing")]

ATTEMPTS = ["guard_low", "attempts"]
NATIVE = {"mmap", "shmat", "munmap", "mremap from", "mremap to", "mremap with a length that wraps", "brk"}
NATIVE |= {"munmap with a tag", "mremap with an address that wraps"}
# These reach only a window that is low.
LOW_ONLY = {"i386 munmap", "i386 mmap", "i386 ipc", "i386 mremap", "io_destroy"}
EVERY_ATTEMPT = NATIVE | LOW_ONLY | {"remap_file_pages", "a map request"}
ALL_ARCHITECTURES = ["SCMP_ARCH_X86_64", "SCMP_ARCH_X86", "SCMP_ARCH_X32"]


@pytest.fixture
def make(leaves_nothing):
    with containers.bundles() as maker:
        yield maker


@pytest.fixture
def job(leaves_nothing):
    run("rdmaproxy", "grant", "create", "job")
    yield "job"
    run("rdmaproxy", "grant", "remove", "job")


def successes(command):
    """The attempts on the window that worked. The program also checks traffic, and the harmless calls."""
    outcomes = answers(run(*command).stdout)
    assert set(outcomes) == EVERY_ATTEMPT
    return {attempt for attempt, outcome in outcomes.items() if outcome == "ok"}


def assert_strict(grant):
    assert (grant["isolation"], grant["not_guaranteed"], grant["waived"]) == ("strict", [], [])


def test_exec_guards_the_window_and_runs_32_bit_programs():
    assert successes(proxied(*ATTEMPTS)) == set()
    assert answers(run(*proxied("guard_low", "i386-memory")).stdout) == {"i386 munmap": "ok"}


@pytest.mark.parametrize("runtime", ["runc", "crun"])
def test_a_container_is_strict_and_carries_traffic(make, runtime):
    sandbox = Sandbox.start(make, runtime=runtime)
    pingpong(sandbox, sandbox, "-e")
    # This process comes from the runtime's `exec`.
    assert successes(sandbox(*ATTEMPTS)) == set()
    assert_strict(sandbox.grant())
    assert "32-bit program" in sandbox.bundle.log()


@pytest.mark.parametrize("runtime", ["runc", "crun"])
@pytest.mark.parametrize("default", [None, "SCMP_ACT_LOG"], ids=["no-profile", "allowing-profile"])
def test_the_rules_win_over_a_containers_own(make, runtime, default):
    container = make(runtime, *ATTEMPTS)
    profile = container.spec["linux"].pop("seccomp")
    if default:
        profile["syscalls"] = profile["syscalls"][:1]
        container.spec["linux"]["seccomp"] = profile | {
            "defaultAction": default,
            "architectures": ALL_ARCHITECTURES,
        }
        del container.spec["linux"]["seccomp"]["defaultErrnoRet"]
    assert successes(container.command()) == set()


def test_every_attempt_works_without_its_guard(make, job, tmp_path):
    waived = make("crun", *ATTEMPTS)
    waived.options = ["--policy", write_policy(tmp_path, 'waive = ["window_guard"]')]
    assert successes(waived.command()) == NATIVE | {"a map request"}

    unfiltered = make("crun", *ATTEMPTS, nodes=[])
    del unfiltered.spec["linux"]["seccomp"]
    assert successes(unfiltered.with_grant(job, checked=False)) == EVERY_ATTEMPT - {"a map request"}


def test_a_standing_grant_refuses_a_profile_that_lacks_the_rules(make, job):
    said = run(*make("runc", "true", nodes=[]).with_grant(job), check=False).stderr
    assert "window_guard: its seccomp profile lacks" in said and "rdmaproxy oci seccomp" in said

    container = make("runc", *ATTEMPTS, nodes=[])
    container.spec["linux"]["seccomp"] = json.loads(run("rdmaproxy", "oci", "seccomp").stdout)
    assert successes(container.with_grant(job)) == set()
    assert_strict(*status()["grants"])


def test_the_check_at_open_reads_the_profile_and_lists_what_it_waives(make, request):
    # As the device plugin asks for a grant.
    policy = {"isolation": "strict", "waive": ["pid_namespace", "capabilities"], "limits": {}, "features": []}
    wanted = {"name": "pod", "devices": [], "policy": policy, "filter": "checked-at-open"}
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with ours, theirs:
        ours.send(json.dumps(wanted | {"cdi": True, "trace": False, "workload": {}}).encode())
        subprocess.run(["rdmaproxy", "grant", "create-requested"], stdin=theirs, check=True, timeout=60)
    request.addfinalizer(lambda: run("rdmaproxy", "grant", "remove", "pod"))
    guarding = json.loads(run("rdmaproxy", "oci", "seccomp").stdout)

    def in_pod(digit, *command, profile=guarding, capabilities=()):
        """The worker finds its spec as under conmon: by the id in its cgroup, and its parent's `--bundle`."""
        container = containers.Bundle(make.directory / (digit * 64), "crun", command, [])
        containers.Cgroup.of(container)
        container.spec["annotations"] = {"io.kubernetes.pod.name": "job"}
        container.spec["linux"]["seccomp"] = profile
        container.spec["process"]["capabilities"]["bounding"] += capabilities
        return container.with_grant("pod", checked=False)

    result = run(*in_pod("a", "ibv_devinfo", profile=json.loads(containers.PROFILE.read_text())), check=False)
    assert "hca_id" not in result.stdout
    assert "window_guard: its seccomp profile lacks" in result.stderr and "Localhost" in result.stderr
    assert successes(in_pod("b", *ATTEMPTS)) == set()
    assert_strict(*status()["grants"])

    assert "hca_id" in run(*in_pod("c", "ibv_devinfo", capabilities=["CAP_SYS_MODULE"])).stdout
    (grant,) = status()["grants"]
    assert (grant["isolation"], grant["waived"]) == ("best-effort", ["capabilities"])


@pytest.mark.needs("podman")
def test_podman_is_strict_by_cdi_and_by_the_wrapper(job, tmp_path, tmp_path_factory):
    podman = Podman(tmp_path_factory.mktemp("podman"))
    wrapper, profile = tmp_path / "rdmaproxy-runtime", tmp_path / "profile.json"
    wrapper.symlink_to(shutil.which("rdmaproxy"))
    profile.write_text(run("rdmaproxy", "oci", "seccomp", podman.default_profile).stdout)
    # Each makes the attempts first.
    first = ["sh", "-c", 'guard_low attempts >/dev/shm/said && ! grep ": ok" /dev/shm/said && exec "$@"', "-"]

    def by_the_wrapper(*command):
        options = ["--device=/dev/infiniband/uverbs0", f"--security-opt=seccomp={podman.default_profile}"]
        return podman.run(wrapper, options, *first, *command)

    def by_cdi(*command):
        options = [f"--device=rdmaproxy.io/grant={job}", f"--security-opt=seccomp={profile}"]
        # The server is running when the client starts.
        script = f'rdmaproxy status --json --timeout 60 >{tmp_path}/status.json && exec "$@"'
        return ["sh", "-c", script, "-", *podman.run("crun", options, *first, *command)]

    pingpong(by_the_wrapper, by_cdi)
    seen = json.loads((tmp_path / "status.json").read_text())["grants"]
    assert len(seen) == 2
    for grant in [*seen, *status()["grants"]]:
        assert_strict(grant)


def test_one_window_is_enough_and_none_is_explained():
    assert run(*proxied("guard_low", "one-window")).stdout == "done\n"
    assert run(*proxied("guard_linked_low")).stdout == "done\n"
    result = run(*proxied("guard_low", "no-window"), check=False)
    assert result.status == 1 and "needs addresses below 2 MiB" in result.stderr


def test_a_host_that_maps_address_0_is_refused():
    def doctor():
        findings = json.loads(run("rdmaproxy", "doctor", "--json", check=False).stdout)["findings"]
        return next(finding for finding in findings if finding["check"] == "mseal")

    setting = Path("/proc/sys/vm/mmap_min_addr")
    before = setting.read_text()
    setting.write_text("0")
    try:
        result = run(*proxied("echo", "ran"), check=False)
        assert (result.status, result.stdout) == (1, "")
        assert "window_guard: " in result.stderr and "vm.mmap_min_addr is 0" in result.stderr
        finding = doctor()
        assert finding["level"] == "failure"
        run("sh", "-c", finding["fix"])
        assert doctor()["level"] == "ok"
    finally:
        setting.write_text(before)
