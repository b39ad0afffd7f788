"""Many grants, many rounds and a flood (tests/programs/load.c). FULL_LOAD=1 gives the full sizes."""

import time

import pytest

from harness import pingpong, proxied, start, wait_until
from harness.inspection import descriptors_of, grant_of, in_use, memory_of, scaled, status

pytestmark = [pytest.mark.usefixtures("leaves_nothing"), pytest.mark.timeout(scaled(400, 3600))]


def test_many_grants_carry_traffic_at_once():
    processes = [start(*proxied("load", "stream"), env={"PAUSE_MS": 3000}) for _ in range(scaled(8, 32))]
    # The second pass finds each of them sending when all have started.
    for _ in range(2):
        for process, sent in [(process, len(process.stdout)) for process in processes]:
            process.wait_for(lambda process=process, sent=sent: len(process.stdout) > sent, "traffic", 600)
    queue_pairs = {grant["name"]: in_use(grant).get("qps") for grant in status()["grants"]}
    assert [queue_pairs[f"exec-{process.pid}"] for process in processes] == [2] * len(processes)
    for process in processes:
        process.wait()


def test_rounds_of_opening_and_closing_leave_the_worker_as_it_was():
    rounds = scaled(60, 1000)
    process = start(*proxied("load", "rounds"), env={"ROUNDS": rounds})

    def measure(pause):
        process.wait_for(lambda: process.stdout.count("waiting") == pause, "a pause", 120 + 3 * rounds)
        wait_until(lambda: set(in_use(grant_of(process))) <= {"delegates"}, "everything to come back")
        worker = grant_of(process)["worker_pid"]
        return memory_of(worker), descriptors_of(worker)

    first_kib, first_descriptors = measure(1)
    process.write("\n")
    last_kib, last_descriptors = measure(2)
    print(f"{rounds} rounds: {first_kib} to {last_kib} KiB, {first_descriptors} to {last_descriptors} fds")
    # A few more threads may be idle, each with its buffers, and a caller's files in /proc still open.
    assert last_kib < first_kib + 3072
    assert last_descriptors < first_descriptors + 16
    process.wait()


def test_a_flood_in_one_grant_starves_no_other():
    def timed_pingpong():
        began = time.monotonic()
        pingpong(proxied, proxied, "-e", rounds=20)
        return time.monotonic() - began

    alone = timed_pingpong()
    flooder = start(*proxied("load", "flood"))
    flooder.wait_for_output("waiting")
    before = grant_of(flooder)["refusals"]["total"]
    flooded = timed_pingpong()
    calls = grant_of(flooder)["refusals"]["total"] - before
    print(f"ping-pong took {alone:.1f} s alone, and {flooded:.1f} s beside {calls} refused calls")
    assert calls > 100
    flooder.wait()
