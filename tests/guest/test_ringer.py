"""A program that keeps sending rings rxe's doorbell without the worker (tests/programs/ringer.c)."""

import os
import re
from pathlib import Path

import pytest

from harness import children, proxied, run, start, traffic, wait_until
from harness.inspection import answers, grant_of, in_use, kill_worker, requests_served, write_policy

pytestmark = pytest.mark.usefixtures("leaves_nothing")


def requests_for_200_messages(scenario="steady", **options):
    process = start(*proxied("ringer", scenario, **options))
    process.wait_for_output("waiting")
    wait_until(lambda: in_use(grant_of(process))["open_files"] == 1, "the other files to be closed")
    worker = grant_of(process)["worker_pid"]
    before = requests_served(worker)
    with traffic(200):
        process.write("\n")
        process.wait_for_output("sent")
    count = requests_served(worker) - before
    process.wait()
    return count


def test_steady_traffic_sends_no_request():
    assert requests_for_200_messages() == 0


def test_a_ringer_in_a_reused_window_outlives_the_close_of_another_file():
    assert requests_for_200_messages("second-ringer") == 0


def test_a_trace_shows_every_doorbell():
    assert run(*proxied("ringer", "steady", trace=True)).stderr.count("POST_SEND") == 300


def test_a_ringer_does_not_take_the_last_delegate(tmp_path):
    assert requests_for_200_messages(policy=write_policy(tmp_path, "limits.delegates = 2")) >= 200


def test_a_doorbell_that_the_kernel_would_refuse_fails(launch):
    assert answers(run(*launch("ringer", "reset")).stdout) == {"a post after a reset": "EINVAL"}


@pytest.mark.parametrize("scenario", ["reused-number", "forked", "signalled"])
def test_traffic_goes_on(launch, scenario):
    assert run(*launch("ringer", scenario)).stdout == "done\n"


def test_closing_the_device_ends_its_ringer():
    process = start(*proxied("ringer", "closed"))
    process.wait_for_output("waiting")
    assert in_use(grant_of(process))["delegates"] == 1
    process.wait()


def test_a_ringer_has_a_short_slice_and_the_programs_priority():
    process = start(*proxied("nice", "-n", 5, "ringer", "steady"))
    process.wait_for_output("waiting")
    ringer = children(process.pid)[-1]
    assert re.search(r"^se.slice +: +100000$", Path(f"/proc/{ringer}/sched").read_text(), re.MULTILINE)
    assert os.getpriority(os.PRIO_PROCESS, ringer) == 5


def test_doorbells_fail_once_the_worker_is_dead():
    process = start(*proxied("ringer", "after-the-worker"))
    process.wait_for_output("waiting")
    assert len(children(process.pid)) == 2
    kill_worker(grant_of(process)["worker_pid"])
    wait_until(lambda: not children(process.pid), "the delegate and the ringer to die")
    assert answers(process.wait().stdout) == {"a post": "ENOTCONN"}


def test_a_ringer_that_runs_the_tenants_code_can_only_ring():
    outcomes = answers(run(*proxied("ringer", "hostile")).stdout)
    assert len(outcomes) == 15
    let_through = {"the first request": "ENOENT", "the last request": "ENOENT", "writing a request": "EFAULT"}
    assert outcomes == dict.fromkeys(outcomes, "EPERM") | let_through
