"""Pods under runsc, whose root container lists no device."""

import pytest

from harness import containers, listening, run, traffic, wait_until, workers
from harness.inspection import in_use, status, write_policy

pytestmark = [pytest.mark.usefixtures("leaves_nothing"), pytest.mark.needs("runsc")]

PINGPONG = "ibv_rc_pingpong -d rxe0 -g 1 -n 50 -c"


@pytest.fixture
def bundle(leaves_nothing):
    with containers.bundles() as make:
        yield make


def launch_member(bundle, root, script, **options):
    """Starts a member that prints its script's exit status, and gives its output."""
    return bundle.member(root, "sh", "-c", f"{script}; echo status $?", **options).launch()


def outcome(member):
    wait_until(lambda: "status " in member.stdout, "a member to end", timeout=180)
    return member.stdout + member.stderr


def test_two_members_exchange_traffic_through_one_worker(bundle):
    before = workers()
    root = bundle.pod_root("runsc")
    root.flags = ["--network=host", "--ignore-cgroups"]
    root.launch()
    assert workers() <= before
    with traffic(at_least=100):
        server = launch_member(bundle, root, PINGPONG)
        wait_until(listening, "the server to listen", timeout=180)
        client = launch_member(bundle, root, f"{PINGPONG} -e 127.0.0.1")
        for output in map(outcome, (server, client)):
            assert "50 iters in" in output and "status 0" in output and "invalid data" not in output
    assert len(workers() - before) == 1

    sibling = launch_member(bundle, root, "ls /dev/infiniband/*", nodes=[])
    assert "No such file" in outcome(sibling)


def test_members_share_their_limits_and_another_pod_does_not(bundle, tmp_path):
    def new_pod():
        root = bundle.pod_root("runsc")
        root.options = ["--policy", write_policy(tmp_path, "[limits]\nqps = 3")]
        root.launch()
        return root

    def queue_pairs():
        return sorted(in_use(grant).get("qps", 0) for grant in status()["grants"])

    def start_traffic(root):
        """The program holds two queue pairs."""
        member = bundle.member(root, "steady_traffic")
        output = member.launch()
        wait_until(lambda: "round 1" in output.stdout, "traffic", timeout=180)
        return member

    root = new_pod()
    first = start_traffic(root)
    assert "status 1" in outcome(launch_member(bundle, root, "steady_traffic"))
    (log,) = (containers.RUN_DIRECTORY / "logs").glob(f"pod-{root.id}@*.log")
    assert "qps: asked 1, used 3, limit 3" in log.read_text()
    start_traffic(new_pod())
    wait_until(lambda: queue_pairs() == [2, 2], "each pod to hold two queue pairs")

    # What a member held is its pod's again when it ends.
    run(*first.wrapper("kill", first.id, "KILL"))
    wait_until(lambda: queue_pairs() == [0, 2], "the member's queue pairs to be freed")
    start_traffic(root)
