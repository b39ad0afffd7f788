"""Runs in a guest: has the sides take turns at each part of a plan, and writes their samples."""

import json
import re
import statistics
import sys
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from harness import ROOT
from harness.process import end_since, started_count

from .idle import idle_grant
from .parts import PARTS, Figures, Part
from .sides import DEVICES, Side

# By figure, and then by side.
Samples = dict[str, dict[Side, list[float]]]


def new_samples() -> Samples:
    return defaultdict(lambda: defaultdict(list))


class Contest:
    """One part, and its sides. A side that fails drops out, and `failures` says why."""

    def __init__(self, part: Part, sides: list[Side]) -> None:
        self.part, self.sides = part, sides
        self.failures: dict[Side, str] = {}

    def turn_of(self, side: Side) -> Figures:
        with side.turn():
            return self._measure(side)

    def _measure(self, side: Side) -> Figures:
        kept = started_count()
        try:
            return self.part.measure(side)
        except AssertionError as error:
            side.end_programs()
            print(f"{side.build} under {side.runtime}: {error}", file=sys.stderr, flush=True)
            lines = ["no reason was given", *re.findall(r".*\w.*", str(error))]
            self.failures[side] = lines[-1].strip().replace(f"{ROOT}/", "")
            self.sides.remove(side)
            return {}
        finally:
            end_since(max(kept, side.kept))

    def turns(self, count: int) -> Samples:
        """Every other turn goes backwards, so that no side is always first."""
        samples = new_samples()
        for _ in range(count):
            for side in list(self.sides):
                for name, values in self.turn_of(side).items():
                    samples[name][side] += values
            self.sides.reverse()
        return samples

    def rounds(self, count: int) -> Samples:
        """A sample for each round."""
        if self.part.is_slow:
            return self.turns(1)
        # This fills the guest's file cache and the emulator's, which would count against the first round.
        # The first side is the bare one, which favours neither build.
        if self.part.needs_warming:
            self.turn_of(self.sides[0])
        samples = new_samples()
        for _ in range(count):
            for name, by_side in self.turns(self.part.turns).items():
                for side, values in by_side.items():
                    samples[name][side].append(statistics.median(values))
        return samples


def measure(plan: Any, stack: ExitStack) -> Any:
    device, programs = DEVICES[plan["device"]], {name: Path(path) for name, path in plan["programs"].items()}
    sides = {
        (runtime, build): Side(runtime, build, programs.get(build), device, stack)
        for runtime in ("exec", "runc", "runsc")
        for build in ("bare", *programs)
    }
    results: Any = {"samples": {}, "failures": [], "seconds": {}}
    for name, labels in plan["parts"].items():
        begin = time.monotonic()
        if name == "idle":
            results["idle"] = idle_grant(programs["current"], device)
        else:
            contest = Contest(PARTS[name], [sides[runtime, build] for runtime, build in labels])
            for figure, by_side in contest.rounds(plan["rounds"]).items():
                for side, values in by_side.items():
                    results["samples"].setdefault(side.runtime, {}).setdefault(figure, {})[side.build] = (
                        values
                    )
            results["failures"] += [
                {"part": name, "runtime": side.runtime, "build": side.build, "reason": reason}
                for side, reason in contest.failures.items()
            ]
        results["seconds"][name] = round(time.monotonic() - begin, 1)
        print(f"==> {name}: {results['seconds'][name]} s", file=sys.stderr, flush=True)
    return results


def main() -> None:
    plan, output = map(Path, sys.argv[1:])
    with ExitStack() as stack:
        output.write_text(json.dumps(measure(json.loads(plan.read_text()), stack)))


if __name__ == "__main__":
    main()
