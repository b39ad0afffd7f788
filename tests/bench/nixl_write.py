"""Starts two NIXL agents, and has one write to the other's memory. Prints the milliseconds that this took.

    nixl_write.py PACKAGES

PACKAGES is where the wheel is installed. The agents have the settings of NIXL's `nixl_agent` class, which
itself needs NumPy, so this uses the bindings under it.
"""

import ctypes
import importlib
import os
import sys
import time
from pathlib import Path
from typing import Any

SIZE = 65536


class Agent:
    """An agent with the UCX backend, its progress thread, and one registered buffer."""

    def __init__(self, nixl: Any, name: str, contents: bytes) -> None:
        configuration = nixl.nixlAgentConfig()
        configuration.useProgThread = True
        self.agent = nixl.nixlAgent(name, configuration)
        self.backends = [self.agent.createBackend("UCX", {})]
        self.buffer = ctypes.create_string_buffer(contents, SIZE)
        span = (ctypes.addressof(self.buffer), SIZE, 0)
        regions, self.spans = nixl.nixlRegDList(nixl.DRAM_SEG), nixl.nixlXferDList(nixl.DRAM_SEG)
        regions.append((*span, ""))
        self.spans.append(span)
        self.agent.registerMem(regions, self.backends)


def main() -> None:
    packages = Path(sys.argv[1])
    # The wheel has a libibverbs of its own, and no provider for rxe. The system's provider registers with
    # whichever libibverbs is global.
    (verbs,) = packages.glob("*.libs/libibverbs-*")
    ctypes.CDLL(str(verbs), os.RTLD_GLOBAL)
    sys.path.append(str(packages / "nixl_cu12"))
    nixl = importlib.import_module("_bindings")
    contents = os.urandom(SIZE)

    begin = time.monotonic()
    source, target = Agent(nixl, "source", contents), Agent(nixl, "target", b"")
    agent = source.agent
    peer = agent.loadRemoteMD(target.agent.getLocalMD())
    request = agent.createXferReq(nixl.NIXL_WRITE, source.spans, target.spans, peer, "", source.backends)
    status = agent.postXferReq(request, "")
    while status == nixl.NIXL_IN_PROG:
        time.sleep(0.001)
        status = agent.getXferStatus(request)
    took = time.monotonic() - begin

    assert status == nixl.NIXL_SUCCESS and target.buffer.raw == contents, status
    print(f"nixl {took * 1e3:.1f}", flush=True)
    # The agents' teardown is no part of the figure.
    os._exit(0)


if __name__ == "__main__":
    main()
