"""mlx5's calls that Linux 6.12 or the emulated ConnectX lacks, which the proxy must pass on."""

import pytest

from harness import proxied, run
from harness.inspection import answers, write_policy
from harness.newer_calls import newer_calls, passed_on

pytestmark = [pytest.mark.machine("connectx"), pytest.mark.needs("newer-calls")]


def test_methods_newer_than_the_kernel_reach_it():
    passed_on("mlx5", "QUERY_PORT_SPEED", "DMAH_ALLOC", "REG_MR", "DMAH_FREE", "DMABUF_ALLOC")


def test_data_direct_reaches_the_driver():
    assert (
        passed_on("data-direct", "MLX5_IB_METHOD_GET_DATA_DIRECT_SYSFS_PATH", "REG_DMABUF_MR")["path"]
        == "ENODEV"
    )


def test_with_data_direct_off_the_path_fails_as_on_a_card_without_it(tmp_path):
    """NCCL gives up on any other error."""
    policy = write_policy(tmp_path, "[features]\ndata_direct = false\n")
    denied = answers(run(*proxied(*newer_calls("data-direct"), policy=policy)).stdout)
    assert (denied["path"], denied["region"]) == ("ENODEV", "EOPNOTSUPP")
