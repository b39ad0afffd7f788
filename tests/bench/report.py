"""Turns a guest's samples into figures with their spread, and those into Markdown."""

import math
import statistics
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from .plan import RUNTIMES

# The commit of which the targets for a share speak.
RELEASE = "6830ffc"
DEVICE_TITLES = {
    "rxe": "Soft-RoCE",
    "connectx": "The emulated ConnectX",
    "roce": "The emulated ConnectX on Ethernet",
}
MICROSECONDS = {"µs": 1, "ms": 1000}


@dataclass(frozen=True)
class Row:
    title: str
    unit: str = "µs"
    # The most time that it may add, as a share of what the release adds.
    share: float | None = None
    # The bound on proxied over bare, which is a lower one for a rate.
    ratio: float | None = None
    # The number of verbs in it, if it counts for the bound under runsc.
    verbs: int | None = None
    # The figure with fewer live objects, than which it should be no slower.
    flat_from: str | None = None


ROWS = {
    "system_call": Row("A system call, `getppid`"),
    "empty": Row("An ioctl that does nothing"),
    "query_port": Row("Query a port", share=0.6, verbs=1),
    "register_4k": Row("Register and deregister 4 KiB", share=0.5, verbs=2),
    "cq": Row("Make and destroy a CQ", share=0.25, verbs=2),
    "qp": Row("Make and destroy a QP", share=0.25, verbs=2),
    "address_handle": Row("Make and destroy an address handle", share=0.45, verbs=2),
    "open": Row("Open and close a device", share=0.5, verbs=2),
    "send_and_query": Row("Send with no ringer, and query a port"),
    "resolve": Row("Make an rdma_cm id, resolve an address, and destroy it"),
    "cm_id": Row("Make and destroy an rdma_cm id in another network namespace"),
    "sysfs": Row("Open, read and close a file in `/sys`"),
    "register_1m": Row("Register and deregister 1 MiB"),
    "register_32m": Row("Register and deregister 32 MiB"),
    "register_256m": Row("Register and deregister 256 MiB", ratio=1.1),
    "register_1024m": Row("Register and deregister 1 GiB"),
    "among_100": Row("Register and deregister 4 KiB among 100 live regions"),
    "among_10000": Row("The same among 10,000", flat_from="among_100"),
    "qp_among_10": Row("Make and destroy a QP among 10 live QPs"),
    "qp_among_100": Row("The same among 100"),
    "qp_among_10000": Row("The same among 10,000", flat_from="qp_among_100"),
    "one_thread": Row("32 registrations of 32 MiB, in one thread"),
    "eight_threads": Row("The same in eight threads"),
    "processes_1": Row("Each of 384 registrations of 4 KiB, in one process"),
    "processes_8": Row("The same in 8 processes at once"),
    "processes_64": Row("The same in 64"),
    "send": Row("From doorbell to completion", verbs=1),
    "send_while_registering": Row("The same while 400 MiB are being registered"),
    "bandwidth": Row("`ib_write_bw`, 64 KiB", "MB/s", ratio=0.95),
    "latency": Row("`ib_write_lat`, 2 bytes, median", ratio=1.6),
    "startup": Row("`ib_write_bw -R`, start to finish, 5 messages", "ms"),
    "allreduce": Row("Two-rank MPI allreduce, start to finish", "ms", ratio=1.15),
    "nixl": Row("Start of two NIXL agents from the wheel, and one write", "ms", ratio=1.5),
    "nccl": Row("`ncclCommInitRank`, two ranks", "ms", ratio=1.1),
    "preload": Row("Starting `/bin/true`, with the preload", "ms"),
    "runc": Row("A container's start under runc", "ms", ratio=1.2),
    "podman": Row("The same under podman", "ms"),
}

Spread = dict[str, float]


def over_rounds(formula: Callable[..., float], *sides: list[float] | None) -> Spread | None:
    """Takes the formula within each round. There is no figure unless each side ran in every round."""
    rounds = [side for side in sides if side]
    if len(rounds) != len(sides) or len(set(map(len, rounds))) != 1:
        return None
    values = [formula(*samples) for samples in zip(*rounds, strict=True)]
    if any(map(math.isnan, values)):
        return None
    return {"median": statistics.median(values), "least": min(values), "most": max(values)}


def quotient(dividend: float, divisor: float) -> float:
    return dividend / divisor if divisor > 0 else math.nan


def figure_of(samples: Any, runtime: str, name: str) -> dict[str, Any]:
    def of(build: str, runtime: str = runtime, name: str = name) -> list[float] | None:
        values: list[float] | None = samples.get(runtime, {}).get(name, {}).get(build)
        return values

    row = ROWS[name]
    bare, baseline, current = (
        of("bare", "runc" if runtime == "runsc" else runtime),
        of("baseline"),
        of("current"),
    )
    figure: dict[str, Any] = {
        "bare": over_rounds(float, bare),
        "baseline": over_rounds(float, baseline),
        "current": over_rounds(float, current),
        "baseline_over_bare": over_rounds(quotient, baseline, bare),
        "current_over_bare": over_rounds(quotient, current, bare),
        "current_over_baseline": over_rounds(quotient, current, baseline),
    }
    if scale := MICROSECONDS.get(row.unit):
        figure["baseline_adds_us"] = over_rounds(lambda a, b: (a - b) * scale, baseline, bare)
        figure["current_adds_us"] = over_rounds(lambda a, b: (a - b) * scale, current, bare)
        figure["share"] = over_rounds(lambda a, b, c: quotient(a - c, b - c), current, baseline, bare)
    if row.flat_from:
        figure["growth"] = over_rounds(quotient, current, of("current", name=row.flat_from))
        figure["bare_growth"] = over_rounds(quotient, bare, of("bare", name=row.flat_from))
    if runtime == "runsc":
        runc, system_call = of("current", "runc"), of("current", name="system_call")
        figure["more_than_runc"] = over_rounds(lambda a, b: a - b, current, runc)
        if row.verbs:
            figure["system_calls_more"] = over_rounds(
                lambda a, b, c: quotient(a - b, c), current, runc, system_call
            )
    return {"unit": row.unit} | {key: value for key, value in figure.items() if value}


def figures_of(samples: Any) -> dict[str, dict[str, Any]]:
    """By runtime, and then by name."""

    def is_shown(runtime: str, name: str) -> bool:
        # The sentry answers the empty ioctl itself, and no other runtime has a part in a system call.
        return name in samples[runtime] and name != ("empty" if runtime == "runsc" else "system_call")

    return {
        runtime: {name: figure_of(samples, runtime, name) for name in ROWS if is_shown(runtime, name)}
        for runtime in RUNTIMES
        if runtime in samples
    }


def cell(spread: Spread | None) -> str:
    if not spread:
        return "-"
    size = abs(spread["median"])
    digits = 0 if size >= 100 else 1 if size >= 10 else 2
    median, least, most = (f"{spread[key]:,.{digits}f}" for key in ("median", "least", "most"))
    return median if least == most else f"{median} ({least} to {most})"


def verdict(subject: str, spread: Spread | None, bound: float, is_least: bool = False) -> str:
    if not spread:
        return f"{subject} {bound}, not measured"
    is_met = spread["median"] >= bound if is_least else spread["median"] <= bound
    doubt = " within the spread" if spread["least"] < bound < spread["most"] else ""
    return f"{subject} {bound}, {'met' if is_met else 'missed'}{doubt}"


def target(row: Row, figure: Any, is_release: bool) -> str:
    if row.share and is_release:
        return verdict("Share", figure.get("share"), row.share)
    if row.ratio:
        return verdict("Ratio", figure.get("current_over_bare"), row.ratio, is_least=row.unit == "MB/s")
    if "growth" in figure:
        return f"Flat: {cell(figure['growth'])} times that among 100; bare, {cell(figure.get('bare_growth'))}"
    return ""


def table(columns: dict[str, str], figures: Any, last: Callable[[Row, Any], str]) -> Iterator[str]:
    """`columns` has the heading of each key. One that no figure has is left out."""
    keys = [key for key in columns if any(key in figure for figure in figures.values())]

    def line(cells: Iterable[str]) -> str:
        return f"| {' | '.join(cells)} |"

    yield line(["Work", "Unit", *(columns[key] for key in keys), "Target"])
    yield "|---" * (len(keys) + 3) + "|"
    for name, figure in figures.items():
        row = ROWS[name]
        yield line([row.title, row.unit, *(cell(figure.get(key)) for key in keys), last(row, figure)])
    yield ""


COLUMNS = {
    "bare": "Bare",
    "baseline_adds_us": "Baseline adds, µs",
    "current_adds_us": "This build adds, µs",
    "share": "Share",
    "baseline_over_bare": "Baseline over bare",
    "current_over_bare": "This build over bare",
    "current_over_baseline": "Over baseline",
}
RUNSC_COLUMNS = {
    "bare": "Bare, under runc",
    "current": "This build",
    "baseline_adds_us": "Baseline adds, µs",
    "current_adds_us": "This build adds, µs",
    "share": "Share",
    "more_than_runc": "More than under runc",
    "system_calls_more": "The same in system calls",
}


def runsc_target(row: Row, figure: Any) -> str:
    return verdict("System calls:", figure.get("system_calls_more"), row.verbs) if row.verbs else ""


def markdown(guest: Any, baseline: str | None) -> Iterator[str]:
    """The lines for one guest."""
    is_release = bool(baseline and baseline.startswith(RELEASE))
    place = f"{DEVICE_TITLES[guest['device']]}, {'one CPU' if guest['cpus'] == 1 else 'two CPUs'}"
    for runtime, figures in guest["figures"].items():
        yield from (f"### {place}, `{runtime}`", "")
        if runtime == "runsc":
            yield from table(RUNSC_COLUMNS, figures, runsc_target)
        else:
            yield from table(COLUMNS, figures, lambda row, figure: target(row, figure, is_release))
    notes = [f"`{part}` does not run here: {reason}." for part, reason in guest["left_out"].items()]
    notes += [
        "`{part}` failed under {runtime} ({build}): {reason}".format(**each) for each in guest["failures"]
    ]
    if idle := guest.get("idle"):
        notes.append(
            "An idle grant used {cpu_ms:.1f} ms of CPU in {seconds} s. Its worker has"
            " {private_mib:.1f} MiB of its own, and {proportional_mib:.1f} MiB with its share of the"
            " program's pages.".format(**idle)
        )
    if notes:
        yield from (f"{place}:", "", *(f"- {note}" for note in notes), "")
