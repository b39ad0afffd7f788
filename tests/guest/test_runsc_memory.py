"""Under gVisor, the device and the program see the same bytes or the device gets an error, and no device can
reach a page that the sentry has given away (tests/programs/pinned.c)."""

import signal

import pytest

from harness import resources, run, start, wait_until
from harness.inspection import answers, in_use
from harness.sandbox import sandboxes

pytestmark = pytest.mark.needs("runsc")


@pytest.fixture(scope="module")
def shared():
    with sandboxes(1) as (sandbox,):
        yield sandbox


@pytest.fixture
def sandbox(shared):
    """After each test, nothing is left of its programs."""
    before = resources()
    yield shared
    wait_until(lambda: resources() == before and not shared.delegates(), "the host to hold nothing")
    wait_until(lambda: not in_use(shared.grant()) and not shared.zombies(), "the books to be empty")


@pytest.mark.parametrize(
    "scenario", ["fork-with-heap-buffer", "fork-from-a-thread", "fork-with-other-memory", "bare-clone"]
)
def test_a_fork_leaves_the_parent_its_pages_and_gives_the_child_a_copy(sandbox, scenario):
    log = sandbox.bundle.log()
    assert run("pinned", scenario).stdout == run(*sandbox("pinned", scenario)).stdout == "done\n"
    assert sandbox.bundle.log() == log


@pytest.mark.parametrize(
    "scenario", ["write-to-unmapped", "deregister-late", "change-mappings", "grow-the-heap"]
)
def test_a_region_whose_pages_go_is_revoked(sandbox, scenario):
    assert run(*sandbox("pinned", scenario)).stdout == "done\n"
    assert "was revoked, because its memory was unmapped" in sandbox.bundle.log()
    assert sandbox.grant()["refusals"]["total"] == 0


def test_memory_that_cannot_be_pinned_fails_as_on_the_bare_device(sandbox):
    on_bare = answers(run("pinned", "register-odd-memory").stdout)
    assert list(on_bare.values()) == ["ok", "EFAULT", "EFAULT", "ok", "EFAULT"]
    assert answers(run(*sandbox("pinned", "register-odd-memory")).stdout) == on_bare


def test_a_queue_that_the_sentry_has_unmapped_is_a_crash_and_no_stale_memory(sandbox):
    assert run(*sandbox("pinned", "protect-a-queue"), check=False).status == 128 + signal.SIGSEGV


@pytest.mark.parametrize(
    ("key", "sign", "contexts"), [("x", "executed", 0), ("f", "forked", 2)], ids=["exec", "exit"]
)
def test_a_programs_end_unpins_its_memory_though_its_context_may_live_on(sandbox, key, sign, contexts):
    before = resources()
    program = start(*sandbox("pinned", "hold"))
    program.wait_for_output("waiting")
    assert resources()["mr"] == before["mr"] + 2
    program.write(key)
    wait_until(lambda: sign in program.stdout, sign)
    wait_until(lambda: "pinned_bytes" not in in_use(sandbox.grant()), "the memory to be unpinned")
    assert resources()["mr"] == before["mr"]
    wait_until(lambda: resources()["ctx"] == before["ctx"] + contexts, f"{contexts} contexts")
    program.close_stdin()
