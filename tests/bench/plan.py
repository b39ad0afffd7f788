"""Chooses the guests to boot, and which sides run which parts in each."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from .parts import PARTS

RUNTIMES = ("exec", "runc", "runsc")
PART_NAMES = (*PARTS, "idle")

# What runs unless parts are named, by device and then by runtime. It covers every target.
IN_CONTAINERS = ["calls", "control"]
USUAL_PARTS = {
    "rxe": {
        "exec": [name for name in PART_NAMES if name not in ("nccl", "sizes", "processes")],
        "runc": [*IN_CONTAINERS, "doorbell", "runc", "podman"],
        "runsc": [*IN_CONTAINERS, "doorbell"],
    },
    "connectx": {
        "exec": ["calls", "control", "large", "objects", "nccl"],
        "runc": IN_CONTAINERS,
        "runsc": IN_CONTAINERS,
    },
    # Only on Ethernet does mlx5 ask the kernel for an address handle.
    "roce": {"exec": ["control"], "runc": [], "runsc": []},
}
# Unless they are named, these leave out the baseline, which is slow at them and no part of their targets.
WITHOUT_BASELINE = ("objects", "queues", "nixl")


@dataclass
class Guest:
    device: str
    cpus: int
    # By part: the runtime and the build of each side.
    parts: dict[str, list[tuple[str, str]]] = field(default_factory=dict)
    # By part: why the device cannot run it.
    left_out: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Selection:
    """An empty sequence stands for the usual choice, or for everything if `is_wide`."""

    devices: Sequence[str]
    cpus: Sequence[int]
    runtimes: Sequence[str]
    parts: Sequence[str]
    builds: Sequence[str]
    is_wide: bool

    def guests(self) -> list[Guest]:
        guests = []
        for device in self.devices or USUAL_PARTS:
            usual_cpus = (2, 1) if self.is_wide else (2,)
            for cpus in (self.cpus or usual_cpus) if device == "rxe" else (1,):
                guests.append(guest := Guest(device, cpus))
                for name in self.parts or PART_NAMES:
                    self._add(guest, name)
        return guests

    def _add(self, guest: Guest, name: str) -> None:
        part = PARTS.get(name)
        if part and part.device and part.device[0] != guest.device:
            if self.parts or self.is_wide:
                guest.left_out[name] = part.device[1]
        elif runtimes := self._runtimes(guest.device, name):
            has_baseline = name not in WITHOUT_BASELINE or self.is_wide or bool(self.parts)
            guest.parts[name] = [
                (runtime, build)
                for runtime in runtimes
                for build in ("bare", *self.builds)
                # gVisor has no device without the proxy.
                if (runtime, build) != ("runsc", "bare") and (build != "baseline" or has_baseline)
            ]

    def _runtimes(self, device: str, name: str) -> list[str]:
        only = PARTS[name].runtime if name in PARTS else "exec"
        possible = [only] if only else RUNTIMES
        usual = [runtime for runtime in possible if name in USUAL_PARTS[device][runtime]]
        if self.is_wide or (self.parts and self.runtimes):
            usual = list(possible)
        elif self.parts:
            usual = usual or [possible[0]]
        chosen = {runtime for runtime in usual if runtime in (self.runtimes or RUNTIMES)}
        # runsc's figures are set beside runc's.
        return [
            runtime for runtime in RUNTIMES if runtime in chosen or (runtime == "runc" and "runsc" in chosen)
        ]
