"""With the default policy, only a program that wants DEVX hears that it is off, and none causes a refusal."""

import pytest

from harness import proxied, run, start
from harness.inspection import grant_of, notices, write_policy

pytestmark = pytest.mark.machine("connectx")

FIX = "set `devx = true` under [features]"


def output_of(script, **options):
    """Runs a shell script in a grant of both cards, which must refuse nothing and log nothing."""
    process = start(*proxied("sh", "-c", f"exec 2>&1; {script}; echo ended; cat", **options))
    process.wait_for_output("ended\n")
    assert grant_of(process)["refusals"] == {"total": 0, "kinds": []}
    assert process.wait().stderr == ""
    return process.stdout


def test_libmlx5_falls_back_without_a_word():
    output = output_of("ibv_devinfo")
    assert output.count("PORT_ACTIVE") == 2 and "rdmaproxy" not in output


def test_a_trace_still_shows_its_request():
    assert "= EOPNOTSUPP (devx is off" in run(*proxied("ibv_devinfo", trace=True)).stderr


def test_ucx_is_told_once_that_it_can_be_slower():
    output = output_of("ucx_info -d")
    assert "Device: mlx5_0:1" in output and "Device: mlx5_1:1" in output
    (notice,) = (line for line in output.splitlines() if "rdmaproxy: " in line)
    assert "UCX goes on without DEVX, and can be slower" in notice and FIX in notice


def test_ucx_is_told_nothing_if_it_wants_no_devx():
    output = output_of("UCX_IB_MLX5_DEVX=n ucx_info -d")
    assert "Device: mlx5_0:1" in output and "rdmaproxy" not in output


def test_a_program_that_insists_is_told_why_it_fails(grant):
    result = run(*grant("mlx5_0")("devx_open"))
    is_bare = grant.way == "bare"
    assert result.stdout == ("open: ok\n" if is_bare else "open: EOPNOTSUPP\n")
    assert [FIX in line for line in notices(result)] == ([] if is_bare else [True])


def test_with_devx_it_is_told_nothing(tmp_path):
    policy = write_policy(tmp_path, "[features]\ndevx = true\n")
    assert output_of("devx_open", policy=policy) == "open: ok\nended\n"
