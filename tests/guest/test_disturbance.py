"""Programs carry checked traffic while signals, stops, kills, forks, pauses and a tight limit on tasks arrive
at random (tests/programs/disturbed.c). FULL_LOAD=1 runs it for 20 minutes."""

import random
import time

import pytest

from harness import containers, resources, run, start, wait_until
from harness.containers import Cgroup
from harness.inspection import in_use, scaled

SEED = 14


@pytest.mark.timeout(scaled(400, 1800))
@pytest.mark.parametrize("runtime", ["runc", pytest.param("runsc", marks=pytest.mark.needs("runsc"))])
def test_nothing_hangs_no_byte_is_wrong_and_nothing_is_left(leaves_nothing, runtime):
    chance, before = random.Random(SEED), resources()
    with containers.bundles() as make:
        container = make(runtime, "disturbed", nodes=["uverbs0", "rdma_cm"])
        container.spec["process"]["env"].append(f"SEED={SEED}")
        container.spec["process"]["rlimits"] = [{"type": "RLIMIT_MEMLOCK", "soft": 1 << 26, "hard": 1 << 26}]
        if runtime == "runsc":
            container.flags = ["--network=host", "--ignore-cgroups"]
        cgroup = Cgroup.of(container)
        process = start(*container.command())

        def goes_on():
            rounds = process.stdout.count(".")
            process.wait_for(lambda: process.stdout.count(".") > rounds, "another round")

        def pause():
            if runtime == "runsc":
                run(*container.wrapper("pause", container.id))
                run(*container.wrapper("resume", container.id))
                return
            with cgroup.frozen():
                time.sleep(chance.random() / 2)

        def crowd():
            cgroup.write("pids.max", int(cgroup.read("pids.current")) + chance.randint(-2, 2))
            time.sleep(chance.random() * 2)
            cgroup.write("pids.max", "max")

        goes_on()
        end, disturbances = time.monotonic() + scaled(20, 1200), 0
        while time.monotonic() < end:
            chance.choice([pause, pause, crowd, goes_on] if runtime == "runc" else [pause, goes_on])()
            time.sleep(chance.random() / 2)
            disturbances += 1
        process.write("\n")
        process.wait_for_output("waiting")
        print(f"{process.stdout.count('.')} rounds, through {disturbances} pauses, crowds and waits")

        wait_until(lambda: resources() == before, "the kernel's objects to be freed")
        wait_until(lambda: not in_use(container.grant()), "the books to be empty")
        if runtime == "runc":
            assert cgroup.members() == [container.pid()]
        assert "failed: " not in process.stderr, process
        process.wait()
