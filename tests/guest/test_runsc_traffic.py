"""Unmodified programs carry traffic in a stock runsc, as uid 1000, with a bare peer or another sandbox."""

import re

import pytest

from harness import (
    ADDRESS,
    bare,
    cm_listening,
    listening,
    pair,
    perftest_by_cm,
    pingpong,
    run,
    start,
    traffic,
)
from harness.cards import combinations
from harness.sandbox import sandboxes

pytestmark = pytest.mark.needs("runsc")

ENDS = ["bare-peer", "two-sandboxes"]
PINGPONGS = {"rc": [], "ud": [], "srq": ["-q", 4]}
UCX = ["UCX_TLS=rc_verbs,ud_verbs,self", "UCX_NET_DEVICES=rxe0:1", "UCX_UD_VERBS_ETH_DGID_CHECK=n"]


@pytest.fixture(scope="module")
def both():
    with sandboxes(2) as made:
        yield made
        assert [sandbox.grant()["refusals"]["kinds"] for sandbox in made] == [[], []]


@pytest.fixture(autouse=True)
def end_programs_after_a_failure(both, request):
    failures = request.session.testsfailed
    yield
    for sandbox in both * (request.session.testsfailed > failures):
        sandbox.end_programs()


@pytest.fixture
def sandbox(both):
    return both[0]


@pytest.fixture(params=ENDS)
def ends(request, both):
    """The server's launch, and the client's."""
    return (bare, both[0]) if request.param == "bare-peer" else both


def usually(ends):
    """Runs a slow test for just this one of ENDS, or for both with FULL_LOAD=1."""
    return pytest.mark.parametrize(("ends",), combinations([(ends,)], ENDS), indirect=True)


@pytest.mark.parametrize("waiting", [[], ["-e"]], ids=["polled", "events"])
@pytest.mark.parametrize("transport", PINGPONGS)
def test_pingpong(ends, transport, waiting):
    pingpong(*ends, *PINGPONGS[transport], *waiting, program=f"ibv_{transport}_pingpong")


# Events are tried with reads: perftest 4.5's `ib_send_lat -e` can mix up the events of its two CQs.
@usually("bare-peer")
@pytest.mark.parametrize("benchmark", ["ib_write_bw -s 4096", "ib_read_bw -s 4096", "ib_read_lat -e"])
def test_perftest(ends, benchmark):
    server, client = ends
    command = [*benchmark.split(), "-d", "rxe0", "-x", 1, "-F", "-n", 100]
    with traffic(100):
        _, result = pair(server(*command), client(*command, "127.0.0.1"))
    assert re.search(r"^ *\d+ +100 +\d", result.stdout, re.MULTILINE), "no line of results"


@usually("bare-peer")
def test_perftest_by_rdma_cm(ends, both):
    server, client = ends
    command = ["ib_write_bw", "-d", "rxe0", "-F", "-n", 100, "-s", 4096, "-R"]
    with traffic(100):
        result = perftest_by_cm(server(*command), client(*command, ADDRESS), both[0].end_programs)
    assert re.search(r"^ *4096 +100 +\d", result.stdout, re.MULTILINE), "no line of results"


def test_rping(ends):
    server, client = ends
    command = ["rping", "-a", ADDRESS, "-C", 10, "-V", "-v"]
    with traffic(40):
        _, result = pair(server(*command, "-s"), client(*command, "-c"), cm_listening)
    assert result.stdout.count("ping data: rdma-ping-") == 10


@usually("two-sandboxes")
def test_ucx_perftest(ends):
    server, client = ends
    test = ["127.0.0.1", "-t", "tag_bw", "-s", 65536, "-n", 20, "-w", 2]
    with traffic(20 * 64):
        _, result = pair(
            server("env", *UCX, "ucx_perftest"),
            client("env", *UCX, "ucx_perftest", *test),
            lambda: listening(13337),
        )
    assert "Final:" in result.stdout and "ERROR" not in result.stdout


@usually("bare-peer")
def test_open_mpi_allreduce(ends):
    choice = {"btl": "self", "osc": "pt2pt", "pml": "ucx", "pml_ucx_tls": "any", "pml_ucx_devices": "any"}
    env = [*UCX, *(f"OMPI_MCA_{name}={value}" for name, value in choice.items())]
    # The ranks share no files with mpirun, and are not its user.
    env += ["PMIX_MCA_gds=hash", "PMIX_MCA_psec=none"]
    forward = 'mapfile -t own < <(env | grep -E "^(OMPI|PMIX|UCX)_"); exec "$@" "${own[@]}" mpi_allreduce'
    first, second = (["-np", 1, "bash", "-c", forward, "-", *launch("env")] for launch in ends)
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", *first, ":", *second]
    with traffic(256):
        result = run("env", *env, *mpirun, timeout=200)
    assert sorted(re.findall(r"rank (\d) of 2 has the sums", result.stdout)) == ["0", "1"]


@pytest.mark.parametrize(
    "scenario",
    [
        "lifecycle exit-without-closing",
        "lifecycle main-thread-ends",
        "lifecycle opening-thread-ends",
        "lifecycle fork",
        "lifecycle fork-with-registered-memory",
        "lifecycle system-and-wait",
        "lifecycle timer-signals",
        "descriptors channels-from-threads",
        "descriptors one-spare",
        "descriptors none-spare",
        "memory overwrite-mmap-first",
        "memory overwrite-mmap-later",
        "cm_calls waiting",
        "cm_calls migration",
        "cm_calls fork",
    ],
)
def test_an_ordinary_program_does_as_on_the_bare_device(sandbox, scenario):
    on_bare = run(*scenario.split()).stdout
    assert on_bare.endswith("done\n")
    assert run(*sandbox(*scenario.split())).stdout == on_bare


def test_asynchronous_events_arrive(sandbox):
    watcher = start(*sandbox("timeout", 60, "stdbuf", "-oL", "ibv_asyncwatch", "-d", "rxe0"))
    watcher.wait_for_output("async event FD")
    run("ip", "address", "add", "192.0.2.77/32", "dev", "d0")
    try:
        watcher.wait_for_output("IBV_EVENT_GID_CHANGE")
    finally:
        run("ip", "address", "delete", "192.0.2.77/32", "dev", "d0")
