"""A stand-in for NVIDIA's container toolkit, which no distribution packages.

Like the toolkit's runtime, it edits the bundle's spec in place at `create`, and executes the first of its
`runtimes`. A container with NVIDIA_VISIBLE_DEVICES gets a node, a library and a hook. With NVIDIA_MOFED it
also gets every RDMA node. Run as a program, this file makes the edits, or is the hook.
"""

import json
import os
import shlex
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

CONFIG = Path("/etc/nvidia-container-runtime/config.toml")
# What a container finds: /dev/zero under another name, a mount, and a file that the hook has made.
GPU, LIBRARY, HOOK_MARK = "/dev/nvidia0", "/nvidia/libcuda.so", "/etc/nvidia-hook-ran"


def install(directory: Path) -> Path:
    """Writes the runtime. It is a shell script, since Python is slow to start in the guest."""
    path = directory / "nvidia-container-runtime"
    path.write_text(f"""#!/bin/sh
case " $* " in *" create "*) /usr/bin/python3 -IS {shlex.quote(__file__)} "$@" || exit ;; esac
exec "$(sed -n 's/^runtimes = ."\\([^"]*\\).*/\\1/p' {CONFIG})" "$@"
""")
    path.chmod(0o755)
    return path


def configure(runtime: str) -> None:
    CONFIG.parent.mkdir(exist_ok=True)
    CONFIG.write_text(f'[nvidia-container-runtime]\nruntimes = ["{runtime}"]\n')


def add_nodes(spec: Any, nodes: Iterable[tuple[str, int, int]]) -> None:
    """As CDI's library does: a node replaces any of the same path, and its rule is always appended."""
    linux = spec["linux"]
    for path, major, minor in nodes:
        number = {"type": "c", "major": major, "minor": minor}
        others = [device for device in linux.get("devices", []) if device["path"] != path]
        linux["devices"] = [*others, {"path": path, **number, "fileMode": 0o666}]
        linux["resources"]["devices"].append({"allow": True, **number, "access": "rwm"})


def edit(spec: Any) -> None:
    env = dict(entry.split("=", 1) for entry in spec["process"]["env"])
    if not env.get("NVIDIA_VISIBLE_DEVICES"):
        return
    add_nodes(spec, [(GPU, 1, 5)])
    spec["mounts"].append({"destination": LIBRARY, "source": __file__, "options": ["ro", "rbind"]})
    spec["mounts"].sort(key=lambda mount: mount["destination"].rstrip("/").count("/"))
    hook = {"path": "/usr/bin/python3", "args": ["python3", "-IS", __file__, "hook"]}
    spec.setdefault("hooks", {}).setdefault("createContainer", []).append(hook)
    if env.get("NVIDIA_MOFED") == "enabled":
        paths = [*sorted(Path("/dev/infiniband").glob("uverbs*")), Path("/dev/infiniband/rdma_cm")]
        numbers = {str(path): path.stat().st_rdev for path in paths}
        add_nodes(spec, [(path, os.major(number), os.minor(number)) for path, number in numbers.items()])


def main(words: list[str]) -> None:
    if words == ["hook"]:
        # The toolkit's hooks find the root in the same way.
        bundle = Path(json.load(sys.stdin)["bundle"])
        root = bundle / json.loads((bundle / "config.json").read_text())["root"]["path"]
        (root / HOOK_MARK.lstrip("/")).touch()
    else:
        file = Path(words[words.index("--bundle") + 1], "config.json")
        spec = json.loads(file.read_text())
        edit(spec)
        file.write_text(json.dumps(spec))


if __name__ == "__main__":
    main(sys.argv[1:])
