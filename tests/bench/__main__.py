"""Runs the parts in alternating rounds, and reports medians with their spread."""

import argparse
import json
import statistics
import sys
from collections import defaultdict
from contextlib import nullcontext
from pathlib import Path

from harness.process import end_since, started_count

from .parts import GVISOR, OWN_WORKERS, PARTS, TURNS, Side, idle_worker, mounted

# By figure: what it is, and its unit.
TITLES = {
    "empty": ("An ioctl that does nothing", "µs"),
    "query_port": ("Query a port", "µs"),
    "register_4k": ("Register and deregister 4 KiB", "µs"),
    "cq": ("Make and destroy a CQ", "µs"),
    "qp": ("Make and destroy a QP", "µs"),
    "address_handle": ("Make and destroy an address handle", "µs"),
    "open": ("Open and close a device", "µs"),
    "send_and_query": ("Send with no ringer, and query a port", "µs"),
    "resolve": ("Make an rdma_cm id, resolve an address, and destroy it", "µs"),
    "cm_id": ("Make and destroy an rdma_cm id in another network namespace", "µs"),
    "sysfs": ("Open, read and close a file in `/sys`", "µs"),
    "register_256m": ("Register and deregister 256 MiB", "µs"),
    "among_100": ("The same for 4 KiB, among 100 live regions", "µs"),
    "among_10000": ("The same for 4 KiB, among 10,000", "µs"),
    "one_thread": ("32 registrations of 32 MiB, in one thread", "µs"),
    "eight_threads": ("The same in eight threads", "µs"),
    "send": ("From doorbell to completion", "µs"),
    "send_while_registering": ("The same while 400 MiB are being registered", "µs"),
    "bandwidth": ("`ib_write_bw`, 64 KiB", "MB/s"),
    "latency": ("`ib_write_lat`, 2 bytes, median", "µs"),
    "startup": ("`ib_write_bw -R`, start to finish, 5 messages", "ms"),
    "allreduce": ("Two-rank MPI allreduce, start to finish", "ms"),
    "runc": ("A container's start under runc, with the wrapper", "ms"),
    "podman": ("The same under podman", "ms"),
    "preload": ("Starting `/bin/true`, with the preload", "ms"),
}


def summary(values: list[float]) -> dict[str, float]:
    return {"median": statistics.median(values), "least": min(values), "most": max(values)}


def cell(figure: dict[str, float], digits: int) -> str:
    median, least, most = (f"{figure[key]:,.{digits}f}" for key in ("median", "least", "most"))
    return f"{median} ({least} to {most})"


Samples = dict[str, dict[str, list[float]]]


def new_samples() -> Samples:
    """By figure, and then by side."""
    return defaultdict(lambda: defaultdict(list))


def one_round(part: str, sides: list[tuple[str, Side]]) -> Samples:
    """Reverses `sides` after each turn, so that neither is always first."""
    samples, kept = new_samples(), started_count()
    for _ in range(TURNS.get(part, 1)):
        for label, side in sides:
            for name, value in PARTS[part](side).items():
                samples[name][label].append(value)
            end_since(kept)
        sides.reverse()
    return samples


def measure(parts: list[str], rounds: int, baseline: Path | None) -> Samples:
    """With `baseline`, a mount that this other build of rdmaproxy serves takes the bare device's place."""
    samples = new_samples()
    with mounted() as mount, mounted(baseline) if baseline else nullcontext() as other:
        sides = [("bare", Side(other)), ("proxied", Side(mount))]
        for part in parts:
            print(f"==> {part}", file=sys.stderr, flush=True)
            # Fills the guest's file cache and the emulator's, which would count against the first round.
            for _, side in sides:
                PARTS[part](side)
            for _ in range(rounds):
                for name, figure in one_round(part, sides).items():
                    for label, values in figure.items():
                        samples[name][label].append(statistics.median(values))
    return samples


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench")
    parser.add_argument("--json", type=Path, required=True)
    parser.add_argument("--rounds", type=int, default=5, choices=range(1, 100), metavar="N")
    parser.add_argument("--baseline", type=Path, metavar="PROGRAM")
    parser.add_argument("parts", nargs="*")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"no part is called {', '.join(unknown)}; there are {', '.join(PARTS)}")
    parts = args.parts or [part for part in PARTS if not (args.baseline and part in OWN_WORKERS)]
    if args.baseline and OWN_WORKERS & set(parts):
        parser.error(f"--baseline does not work with {', '.join(sorted(OWN_WORKERS))}")

    results = {}
    heading = "Baseline | This build" if args.baseline else "Bare | Proxied"
    tables = defaultdict(list)
    for name, sides in measure(parts, args.rounds, args.baseline).items():
        ratios = [proxied / bare for bare, proxied in zip(sides["bare"], sides["proxied"], strict=True)]
        bare, proxied, ratio = summary(sides["bare"]), summary(sides["proxied"]), summary(ratios)
        title, unit = TITLES[name.removeprefix(GVISOR)]
        results[name] = {"unit": unit, "bare": bare, "proxied": proxied, "ratio": ratio}
        digits = 0 if bare["median"] >= 100 else 1
        tables["runc | runsc" if name.startswith(GVISOR) else heading].append(
            f"| {title} | {unit} | {cell(bare, digits)} | {cell(proxied, digits)} | {cell(ratio, 2)} |"
        )

    idle = idle_worker()
    for sides_named, rows in tables.items():
        print(f"| Work | Unit | {sides_named} | Ratio |", "|---|---|---|---|---|", *rows, "", sep="\n")
    print(
        f"An idle worker has {idle['private_mib']:.1f} MiB of its own,",
        f"and {idle['proportional_mib']:.1f} MiB with its share of the program's pages.",
        f"It used {idle['cpu_ms']:.0f} ms of CPU in 5 s.",
    )
    report = {"version": 1, "rounds": args.rounds, "figures": results, "idle_worker": idle}
    args.json.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()
