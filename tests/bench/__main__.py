"""Boots a guest for each device and number of CPUs, and prints what was measured there."""

import argparse
import json
import subprocess
import sys
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from harness.needs import ROOT, TARGET

from .plan import PART_NAMES, RUNTIMES, Guest, Selection
from .report import figures_of, markdown
from .sides import DEVICES

# The guest has this directory as /run/share.
OUTPUT = TARGET / "bench"


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/bench", usage="see scripts/bench --help")
    parser.add_argument("--current", type=Path, required=True)
    parser.add_argument("--baseline", type=Path)
    parser.add_argument("--baseline-name")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device", action="append", default=[], choices=DEVICES)
    parser.add_argument("--runtime", action="append", default=[], choices=RUNTIMES)
    parser.add_argument("--cpus", action="append", default=[], type=int, choices=(1, 2))
    parser.add_argument("--kernel", default="6.12", choices=("6.12", "6.1"))
    parser.add_argument("--all", action="store_true")
    parser.add_argument("parts", nargs="*")
    args = parser.parse_intermixed_args()
    if unknown := set(args.parts) - set(PART_NAMES):
        parser.error(f"no part is called {', '.join(unknown)}; there are {', '.join(PART_NAMES)}")
    if args.rounds < 1:
        parser.error("--rounds takes a positive number")
    return args


def measure(guest: Guest, programs: dict[str, str], rounds: int, kernel: str) -> Any:
    results: Any = {"samples": {}, "failures": []}
    if guest.parts:
        print(f"==> {guest.device}, CPUs: {guest.cpus}", file=sys.stderr, flush=True)
        (OUTPUT / "plan.json").write_text(
            json.dumps(asdict(guest) | {"programs": programs, "rounds": rounds})
        )
        command = [str(ROOT / "scripts/guest"), "--accel", "tcg", "--cpus", str(guest.cpus)]
        command += ["--machine", "plain" if guest.device == "rxe" else guest.device, "--timeout", "14400"]
        command += ["--kernel", kernel]
        command += ["--share", str(OUTPUT), "--env", f"PYTHONPATH={ROOT / 'tests'}", "--", sys.executable]
        command += ["-m", "bench.rounds", "/run/share/plan.json", "/run/share/samples.json"]
        if status := subprocess.run(command, stdout=sys.stderr).returncode:
            sys.exit(status)
        results = json.loads((OUTPUT / "samples.json").read_text())
    place = {"device": guest.device, "cpus": guest.cpus, "left_out": guest.left_out}
    return place | {"figures": figures_of(results["samples"])} | results


def main() -> None:
    args, begin = arguments(), time.monotonic()
    programs = {build: str(path) for build in ("baseline", "current") if (path := getattr(args, build))}
    selection = Selection(args.device, args.cpus, args.runtime, args.parts, list(programs), args.all)
    report = {"version": 2, "rounds": args.rounds, "baseline": args.baseline_name, "guests": []}
    report["kernel"], text = args.kernel, ""
    for guest in selection.guests():
        report["guests"].append(results := measure(guest, programs, args.rounds, args.kernel))
        lines = "".join(f"{line}\n" for line in markdown(results, args.baseline_name))
        print(lines, end="", flush=True)
        text += lines
        (OUTPUT / "results.md").write_text(text)
        (OUTPUT / "results.json").write_text(json.dumps(report, indent=2) + "\n")
    print(f"==> {time.monotonic() - begin:.0f} s in all", file=sys.stderr)
    if any(failure["build"] == "current" for guest in report["guests"] for failure in guest["failures"]):
        sys.exit("scripts/bench: this build failed a part")


if __name__ == "__main__":
    main()
