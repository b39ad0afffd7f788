"""Fixtures for all tests, and the records that scripts/test plans and counts from."""

import os
from collections.abc import Callable, Generator, Iterator
from itertools import zip_longest
from pathlib import Path

import pytest

from harness import Launch, Rxe, bare, cards, cuse_nodes, process, proxied, resources, wait_until, workers

STARTED_BEFORE = pytest.StashKey[int]()


@pytest.fixture(params=[bare, proxied])
def launch(request: pytest.FixtureRequest) -> Launch:
    """Runs the test twice: `run(*launch("ibv_devices"))` is bare, then behind `rdmaproxy exec`."""
    chosen: Launch = request.param
    return chosen


@pytest.fixture(
    scope="module", params=["bare", "exec", "runc", pytest.param("runsc", marks=pytest.mark.needs("runsc"))]
)
def grant(request: pytest.FixtureRequest) -> Iterator[cards.Grants]:
    """Runs the test four times: `run(*grant("mlx5_0")("ibv_devices"))` is bare, then under each runtime."""
    with cards.grants(request.param) as made:
        yield made


@pytest.fixture
def add_rxe() -> Iterator[Callable[..., Rxe]]:
    """Each call adds a device (rxe1, rxe2, ... unless it is given a name) for this test."""
    added: list[Rxe] = []
    started_before = process.started_count()

    def add(name: str | None = None) -> Rxe:
        added.append(Rxe.add(len(added) + 1, name))
        return added[-1]

    yield add
    # Removing a device waits for its users.
    process.end_since(started_before)
    for device in added:
        device.remove()


@pytest.fixture
def leaves_nothing() -> Iterator[None]:
    """Once the test's commands have ended, so must their workers, nodes and kernel objects."""
    started_before = process.started_count()
    workers_before, nodes_before, held_before = workers(), cuse_nodes(), resources()
    yield
    process.end_since(started_before)
    wait_until(lambda: workers() <= workers_before, "the workers to end")
    wait_until(lambda: cuse_nodes() <= nodes_before, "the CUSE nodes to go")
    wait_until(lambda: resources() <= held_before, "the kernel's objects to be freed")


@pytest.fixture(autouse=True)
def _end_processes(request: pytest.FixtureRequest) -> Iterator[None]:
    """Commands that wider-scoped fixtures started come earlier, and are theirs to end."""
    request.node.stash[STARTED_BEFORE] = started_before = process.started_count()
    yield
    process.end_since(started_before)


def record(variable: str, *fields: str) -> None:
    if path := os.environ.get(variable):
        with open(path, "a") as file:
            print(*fields, sep="\t", file=file)


def guest_of(item: pytest.Item) -> tuple[str, str]:
    kernel, machine = item.get_closest_marker("kernel"), item.get_closest_marker("machine")
    return kernel.args[0] if kernel else "6.12", machine.args[0] if machine else "plain"


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    if "GUEST_KERNEL" in os.environ:
        this_guest = os.environ["GUEST_KERNEL"], os.environ["GUEST_MACHINE"]
        items[:] = [item for item in items if guest_of(item) == this_guest]


def pytest_collection_finish(session: pytest.Session) -> None:
    for item in session.items:
        needs = [name for marker in item.iter_markers("needs") for name in marker.args]
        record("TEST_PLAN", item.nodeid, " ".join(guest_of(item)), " ".join(needs))


def claim(claims: Path, file: str) -> bool:
    """Whether this guest is the first to ask for the file."""
    try:
        (claims / file).mkdir(parents=True)
    except FileExistsError:
        return False
    return True


def pytest_runtestloop(session: pytest.Session) -> bool | None:
    """Guests that run side by side each take the next file that no other has taken."""
    if "TEST_CLAIMS" not in os.environ or session.testsfailed or session.config.option.collectonly:
        return None
    files: dict[str, list[pytest.Item]] = {}
    for item in session.items:
        files.setdefault(item.nodeid.partition("::")[0], []).append(item)
    for file, items in files.items():
        if claim(Path(os.environ["TEST_CLAIMS"]), file):
            for item, following in zip_longest(items, items[1:]):
                item.config.hook.pytest_runtest_protocol(item=item, nextitem=following)
                if session.shouldfail:
                    return True
    return True


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if report.failed and STARTED_BEFORE in item.stash:
        report.sections.append(("Commands", process.transcripts_since(item.stash[STARTED_BEFORE])))
    return report


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if report.when == "call" or not report.passed:
        record("TEST_RESULTS", report.nodeid, report.outcome)
