"""The kernel confirms the handle of a new UMEM or queue, without listing all the others."""

import pytest

from harness import proxied, run
from harness.inspection import answers, calls_in_the_kernel, write_policy

pytestmark = pytest.mark.machine("connectx")

LIST, OPEN = (f"ib_uverbs_handler_UVERBS_METHOD_{name}" for name in ("INFO_HANDLES", "GET_CONTEXT"))


def test_nothing_is_listed_and_nothing_destroyed(tmp_path):
    # A queue's handle is verified only under a limit.
    policy = write_policy(tmp_path, '[features]\ndevx = true\n[limits]\npinned_bytes = "1GiB"\n')
    with calls_in_the_kernel(LIST, OPEN) as calls:
        said = answers(
            run(*proxied("sh", "-c", "connectx_devx objects && connectx queues", policy=policy)).stdout
        )
    assert {said[step] for step in ["UMEM", "freeing it afterwards", "CQ", "QP", "SRQ", "destroy"]} == {"ok"}
    assert calls[OPEN] > 0 and calls[LIST] == 0
