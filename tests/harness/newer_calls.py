"""Has rdma-core 65 make calls that the kernel or the cards lack. Mark the test `needs("newer-calls")`."""

import re

from .inspection import answers
from .needs import conda_env, prepared
from .process import Word, run, start, wait_until
from .proxy import proxied


def newer_calls(scenario: str) -> list[Word]:
    conda_env("rdma-core")
    return [prepared("newer-calls") / "newer_calls", scenario]


def passed_on(scenario: str, *methods: str) -> dict[str, str]:
    """Asserts that each method reaches the kernel, and that the program gets the answers of the bare device.
    Gives those answers."""
    process = start(*proxied(*newer_calls(scenario), trace=True))
    output = process.wait().stdout
    assert output == run(*newer_calls(scenario)).stdout
    # The worker may still be writing the trace.
    calls = re.compile(r"^\[\d+\] \w+ (\w+)\(.* = \w+ \((?:worker|delegate), ", re.M)
    wait_until(lambda: set(methods) <= set(calls.findall(process.stderr)), "the trace to show each method")
    assert not re.search(rf"refused \w*({'|'.join(methods)})\b", process.stderr)
    return answers(output)
