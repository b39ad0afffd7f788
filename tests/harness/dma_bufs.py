"""What becomes of the descriptors that a program registers as dma-bufs."""

import contextlib
import os
from pathlib import Path

from .inspection import answers
from .process import run, start
from .proxy import proxied


def holders() -> list[int]:
    """The pid of the process for each open descriptor of a dma-buf."""
    found = []
    for link in Path("/proc").glob("[0-9]*/fd/*"):
        with contextlib.suppress(OSError):
            if "dmabuf" in os.readlink(link):
                found.append(int(link.parts[2]))
    return found


def lend_descriptors() -> dict[str, str]:
    """Asserts that the worker and the delegate keep no descriptor that they were lent, and that the program
    gets the answers of the bare device. Gives those answers."""
    process = start(*proxied("dma_buf_descriptors"))
    process.wait_for_output("waiting")
    assert holders() == [process.pid]
    output = process.wait().stdout
    assert output == run("dma_buf_descriptors").stdout
    return answers(output)
