"""Limits, the memlock lift and the isolation level (tests/programs/quotas.c)."""

import re

import pytest

from harness import pingpong, proxied, run, start, wait_until
from harness.inspection import answers, grant_of, in_use, write_policy

pytestmark = pytest.mark.usefixtures("leaves_nothing")

COUNTS = {"pds": 3, "cqs": 4, "qps": 5, "mrs": 6, "srqs": 2, "ahs": 7, "other_objects": 8}
LIMITS = "[limits]\n" + "".join(f"{key} = {count}\n" for key, count in COUNTS.items())


def test_counts_are_exact_and_come_back(tmp_path):
    result = run(*proxied("quotas", "counts", policy=write_policy(tmp_path, LIMITS + "open_files = 3")))
    twice = [f"{key}: {count}, then ENOMEM" for key, count in COUNTS.items() for _ in range(2)]
    assert result.stdout.splitlines() == [*twice, "open_files: 3", "done"]
    for key, count in (COUNTS | {"open_files": 3}).items():
        assert f"{key}: asked 1, used {count}, limit {count}" in result.stderr


def test_queries_report_the_limits(tmp_path):
    policy = write_policy(tmp_path, LIMITS + "pinned_bytes = '1 MiB'")
    line = "pds=3 cqs=4 qps=5 mrs=6 srqs=2 ahs=7 max_mr_size=1048576\n"
    assert run(*proxied("quotas", "maxima", policy=policy)).stdout == 2 * line + "done\n"
    assert run(*proxied("quotas", "maxima")).stdout == run("quotas", "maxima").stdout


def test_pinned_bytes_lifts_a_low_memlock_limit_without_ipc_lock(tmp_path):
    def register(policy):
        return run("prlimit", "--memlock=65536", *proxied("quotas", "mebibytes", policy=policy, user="1000"))

    assert answers(register(None).stdout) == {"MiB": "0, then ENOMEM"}
    result = register(write_policy(tmp_path, "limits.pinned_bytes = '3MiB'"))
    assert result.stdout == 2 * "MiB: 3, then ENOMEM\n" + "done\n"
    assert re.match(
        r'rdmaproxy: exec-(\d+): refused REG_MR on rxe0 for \1 \("quotas"\) with ENOMEM: '
        r"pinned_bytes: asked 1048576, used 3145728, limit 3145728",
        result.stderr,
    )


def test_bytes_are_shared_by_processes_and_come_back_when_one_dies(tmp_path):
    process = start(
        *proxied("quotas", "shared", policy=write_policy(tmp_path, "limits.pinned_bytes = '5MiB'"))
    )
    process.wait_for_output("waiting")
    wait_until(lambda: "pinned_bytes" not in in_use(grant_of(process)), "the child's bytes to come back")
    assert answers(process.wait().stdout) == {
        "beside the child": "2, then ENOMEM",
        "after its death": "5, then ENOMEM",
    }


def test_delegates_are_limited(tmp_path):
    result = run(*proxied("quotas", "delegates", policy=write_policy(tmp_path, "limits.delegates = 1")))
    assert answers(result.stdout) == {"a second process": "ok"}
    result = run(*proxied("ibv_devinfo", policy=write_policy(tmp_path, "limits.delegates = 0")), check=False)
    assert "delegates: asked 1, used 0, limit 0" in result.stderr


def test_a_bad_policy_runs_nothing(tmp_path):
    policy = write_policy(tmp_path, "[limits]\nqp = 1")
    result = run(*proxied("echo", "ran", policy=policy), check=False)
    assert (result.status, result.stdout) == (1, "")
    assert result.stderr == f'rdmaproxy: {policy}:2: unknown key "qp" in [limits]; did you mean qps?\n'


@pytest.mark.kernel("6.1")
def test_best_effort_carries_traffic_and_says_what_it_lacks(tmp_path):
    policy = write_policy(tmp_path, "isolation = 'best-effort'")

    def launch(*command):
        return proxied(*command, policy=policy)

    pingpong(launch, launch, "-e")
    process = start(*launch("load", "stream"))
    process.wait_for(lambda: "." in process.stdout, "traffic")
    grant = grant_of(process)
    _of_exec, lack = grant["not_guaranteed"]
    assert (grant["isolation"], grant["waived"], "mseal" in lack) == ("best-effort", ["window_guard"], True)
    assert lack in process.stderr
    assert f"not guaranteed  {lack}" in run("rdmaproxy", "status", "--timeout", 60).stdout
    process.wait()
