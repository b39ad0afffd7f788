"""The preload answers a walk of the GID table itself, and never after the table has changed."""

import functools
import re
from pathlib import Path

import pytest

from harness import bare, nccl, proxied, run, start, traffic, wait_until


def test_a_walk_finds_what_it_finds_on_the_bare_device():
    on_bare = run("gid_table", "walk")
    assert "1 is filled" in on_bare.stdout and "past the end: EINVAL" in on_bare.stdout
    assert run(*proxied("gid_table", "walk")) == on_bare


def test_a_walk_seldom_reaches_the_worker():
    assert int(run(*proxied("gid_table", "sleeps")).stdout.split()[0]) < 256


def test_a_trace_has_one_line_for_the_queries_that_it_lacks():
    trace = run(*proxied("gid_table", "sleeps", trace=True)).stderr
    assert "EMPTY_GID_SLOTS(port=1 empty=1022) = ok" in trace and 0 < trace.count("QUERY_GID_ENTRY") < 256


def test_a_walk_seldom_reaches_the_worker_from_a_namespace_with_no_gid():
    trace = run(*proxied("unshare", "--net", "gid_table", "none-of-its-own", trace=True)).stderr
    assert 0 < trace.count("QUERY_GID_ENTRY") < 256


def test_repeated_queries_for_one_slot_seldom_reach_the_worker():
    trace = run(*proxied("gid_table", "one-slot", trace=True)).stderr
    assert 0 < trace.count("QUERY_GID_ENTRY") < 256


@pytest.mark.needs("nccl")
def test_nccl_connects_over_roce_under_a_trace():
    traced = functools.partial(proxied, trace=True)
    commands = (nccl.command(traced, "nccl_transport", role, "host") for role in ("receive", "send"))
    with traffic(at_least=1024):
        ends = nccl.transfer(*commands)
    nccl.finish(ends)
    for end in ends:
        assert "host: 1157025 bytes" in end.stdout and 0 < end.stderr.count("QUERY_GID_ENTRY") < 256


@pytest.mark.needs("nccl")
def test_nccls_gin_type_is_left_alone_on_a_device_without_devx():
    assert run(*nccl.command(proxied, "nccl_transport", "gin-type")).stdout == "-1\n"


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
    def opened(launch):
        command = ["strace", "-f", "-e", "trace=openat", "--seccomp-bpf", "ucx_info", "-d"]
        result = run(*launch(*command), env={"UCX_TLS": "rc_verbs"})
        assert "Transport: rc_verbs" in result.stdout
        return set(map(int, re.findall(r"gid_attrs/types/(\d+)", result.stderr)))

    assert len(opened(bare)) == 1024
    assert {0, 1} <= (few := opened(proxied)) and len(few) < 256
