"""The preload answers a walk of the GID table itself, and never after the table has changed."""

import re
from pathlib import Path

import pytest

from harness import proxied, run, start, wait_until


def test_a_walk_finds_what_it_finds_on_the_bare_device():
    on_bare = run("gid_table", "walk")
    assert "1 is filled" in on_bare.stdout and "past the end: EINVAL" in on_bare.stdout
    assert run(*proxied("gid_table", "walk")) == on_bare


def test_a_walk_seldom_reaches_the_worker_unless_it_is_traced():
    assert int(run(*proxied("gid_table", "sleeps")).stdout.split()[0]) < 256
    assert run(*proxied("gid_table", "sleeps", trace=True)).stderr.count("QUERY_GID_ENTRY") == 2048


@pytest.mark.parametrize("scenario", ["event-pending", "event-read"])
def test_no_answer_outlives_the_event(scenario):
    slot = Path("/sys/class/infiniband/rxe0/ports/1/gids/2")
    before = slot.read_text()
    follower = start(*proxied("gid_table", scenario))
    follower.wait_for_output("waiting")
    run("ip", "address", "add", "198.51.100.7/32", "dev", "d0")
    try:
        follower.wait()
    finally:
        run("ip", "address", "delete", "198.51.100.7/32", "dev", "d0")
        wait_until(lambda: slot.read_text() == before, "the slot to be emptied")


def test_no_answer_follows_a_thread_to_another_network_namespace():
    assert run(*proxied("gid_table", "elsewhere")).stdout == "done\n"


def test_a_filled_slot_does_not_outlive_its_address():
    slot = Path("/sys/class/infiniband/rxe0/ports/1/gids/2")
    run("ip", "address", "add", "198.51.100.7/32", "dev", "d0")
    try:
        wait_until(lambda: slot.read_text().endswith("c633:6407\n"), "the slot to be filled")
        follower = start(*proxied("gid_table", "emptied"))
        follower.wait_for_output("waiting")
    finally:
        run("ip", "address", "delete", "198.51.100.7/32", "dev", "d0")
    follower.wait()


def test_ucx_reads_only_the_filled_slots_types_from_the_view():
    def opened(trace):
        command = ["strace", "-f", "-e", "trace=openat", "--seccomp-bpf", "ucx_info", "-d"]
        result = run(*proxied(*command, trace=trace), env={"UCX_TLS": "rc_verbs"})
        assert "Transport: rc_verbs" in result.stdout
        return set(map(int, re.findall(r"gid_attrs/types/(\d+)", result.stderr)))

    assert len(opened(trace=True)) == 1024
    assert {0, 1} <= (few := opened(trace=False)) and len(few) < 256
