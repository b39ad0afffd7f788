"""Runs rdma-core's own tests, and prints each one's outcome by name, as JSON on the last line.

Usage: python3 rdma_core_suite.py SUITE_DIR DEVICE GID_INDEX [TEST]...
"""

import json
import random
import sys
import unittest
from pathlib import Path

directory, device, gid_index, *names = sys.argv[1:]
suite_dir = Path(directory)
sys.path[:0] = [str(suite_dir.parent), str(suite_dir)]
sys.argv[1:] = ["--dev", device, "--gid", gid_index]
__import__("args_parser").parser.parse_args()


class Outcomes(unittest.TestResult):
    def __init__(self):
        super().__init__()
        self.passed = []

    def startTest(self, test):
        print(test.id(), flush=True)  # After a hang or a crash, the last line names the test.
        random.seed(test.id())  # Many draw their parameters, and both runs must draw the same.
        super().startTest(test)

    def addSuccess(self, test):
        self.passed.append(test)


result = Outcomes()
loader = unittest.defaultTestLoader
(loader.loadTestsFromNames(names) if names else loader.loadTestsFromModule(__import__("tests"))).run(result)
outcomes = {test.id(): "passed" for test in result.passed}
outcomes |= {test.id(): f"skipped: {reason}" for test, reason in result.skipped}
outcomes |= {test.id(): f"failed: {trace}" for test, trace in result.failures + result.errors}
print(f"\n{json.dumps(outcomes)}")
