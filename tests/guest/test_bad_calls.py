"""Malformed calls get the kernel's errno, and the next call works (tests/programs/bad_calls.c)."""

import pytest

from harness import run, traffic

ERRNOS = {
    "unknown": {
        "method": "EPROTONOSUPPORT",
        "object": "EPROTONOSUPPORT",
        "mandatory attribute": "EPROTONOSUPPORT",
        "optional attribute": "ok",
        "driver": "EINVAL",
        "handle": "ENOENT",
        "written command": "EOPNOTSUPP",
    },
    "tunnel": {"frame": "EINVAL"},
    "truncated": {
        "header cut by the end of memory": "EFAULT",
        "attributes cut by the end of memory": "EFAULT",
        "length short of the attributes": "EINVAL",
        "required attribute left out": "EINVAL",
        "length short of the header": "EINVAL",
        "written header": "EINVAL",
        "written request": "ENOSPC",
    },
    "bad-pointer": {
        "header": "EFAULT",
        "output": "EFAULT",
        "input": "EFAULT",
        "response to a write": "EFAULT",
        "memory to register": "EFAULT",
    },
    "foreign-descriptor": {
        "another context's channel": "EBADF",
        "the event file": "EBADF",
        "the device itself": "EBADF",
        "an ordinary file": "EBADF",
        "a closed number": "EBADF",
    },
}


@pytest.mark.usefixtures("leaves_nothing")
@pytest.mark.parametrize("kind", ERRNOS)
def test_errno(launch, kind):
    with traffic():
        *lines, last = run(*launch("bad_calls", kind)).stdout.splitlines()
    assert dict(line.split(": ") for line in lines) == ERRNOS[kind]
    assert last == "done"
