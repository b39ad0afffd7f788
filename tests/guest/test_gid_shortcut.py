"""The preload answers for empty GID slots itself, and never after the table has changed."""

from pathlib import Path

import pytest

from harness import proxied, run, start, wait_until


def test_a_walk_finds_what_it_finds_on_the_bare_device():
    on_bare = run("gid_table", "walk")
    assert "1 is filled" in on_bare.stdout and "past the end: EINVAL" in on_bare.stdout
    assert run(*proxied("gid_table", "walk")) == on_bare


def test_a_walk_seldom_reaches_the_worker_unless_it_is_traced():
    assert int(run(*proxied("gid_table", "sleeps")).stdout.split()[0]) < 256
    assert run(*proxied("gid_table", "sleeps", trace=True)).stderr.count("QUERY_GID_ENTRY") == 1024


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
