"""A node's mailbox, through which a burst of calls passes (tests/programs/guard_mailbox.c)."""

import os
from pathlib import Path

import pytest

from harness import proxied, run, start
from harness.inspection import answers, child_of, grant_of, kill_worker
from harness.sandbox import sandboxes

pytestmark = pytest.mark.usefixtures("leaves_nothing")


def start_apart(scenario):
    """The program and the parser have a CPU each, so that the parser listens."""
    process = start(
        *proxied("sh", "-c", f"echo ready; read line; exec taskset -c 0 guard_mailbox {scenario}")
    )
    process.wait_for_output("ready")
    for thread in Path(f"/proc/{child_of(grant_of(process)['worker_pid'], 'parser')}/task").iterdir():
        os.sched_setaffinity(int(thread.name), {1})
    process.write("\n")
    return process


def test_only_a_call_that_needs_nothing_of_its_caller_is_made():
    assert answers(start_apart("by-hand").wait().stdout) == {
        "a call that needs no caller": "ok",
        "the same again": "ENOENT",
        "a call that needs its caller": "EBADRQC",
        "a pointer out of the message": "EBADRQC",
        "a call that depends on a namespace": "EBADRQC",
    }


@pytest.mark.parametrize("scenario", ["scribbled", "shared"])
def test_calls_get_their_own_answers(scenario):
    assert start_apart(scenario).wait().stdout.endswith("done\n")


@pytest.mark.needs("runsc")
def test_under_gvisor_too_each_thread_gets_its_own_answers():
    with sandboxes(1) as (sandbox,):
        assert run(*sandbox("guard_mailbox", "crowd"), timeout=180).stdout == "done\n"


def test_a_posted_call_fails_once_the_worker_is_dead():
    process = start(*proxied("guard_mailbox", "abandoned"))
    process.wait_for_output("waiting")
    kill_worker(grant_of(process)["worker_pid"])
    assert answers(process.wait().stdout) == {"a call": "ENOTCONN"}


def test_a_trace_shows_every_call():
    trace = run(*proxied("guard_mailbox", "shared", trace=True)).stderr
    assert trace.count("QUERY_PORT") >= 4100
