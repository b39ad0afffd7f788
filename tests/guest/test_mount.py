"""`rdmaproxy mount`, and the preload that it provides."""

import os
import re
import signal
from pathlib import Path

import pytest

from harness import conda_env, cuse_nodes, prepared, proxied, run, start, wait_until

pytestmark = pytest.mark.usefixtures("leaves_nothing")

PRELOAD = "lib/librdmaproxy-preload.so"


def example_of(server):
    """The command that `mount` suggests: the indented lines of its output."""
    return "\n".join(re.findall(r"^ +(\S.*)\n", server.stdout + server.stderr, re.MULTILINE))


def mount(directory):
    server = start("rdmaproxy", "mount", directory, "--device", "rxe0")
    server.wait_for(lambda: "ibv_dev" in example_of(server), "an example command")
    return server


def mounts_under(directory):
    return [line for line in Path("/proc/self/mounts").read_text().splitlines() if str(directory) in line]


def test_the_printed_command_runs_against_the_mount(add_rxe, tmp_path):
    other = add_rxe()
    result = run("sh", "-ec", example_of(mount(tmp_path / "with space")))
    assert "rxe0" in result.stdout
    assert other.name not in result.stdout
    assert result.stderr == ""


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL], ids=lambda s: s.name)
def test_no_mount_or_node_is_left(tmp_path, ending):
    nodes_before = cuse_nodes()
    node = tmp_path / "dev/infiniband/uverbs0"
    server = mount(tmp_path)
    assert os.listdir(tmp_path / "sys/class/infiniband") == ["rxe0"]
    assert node.is_char_device()
    assert mounts_under(tmp_path)
    assert cuse_nodes() - nodes_before

    server.signal(ending)
    server.wait(check=ending != signal.SIGKILL)
    wait_until(lambda: not mounts_under(tmp_path), "the mounts to go")
    wait_until(lambda: cuse_nodes() <= nodes_before, "the CUSE devices to go")
    wait_until(lambda: not node.exists(), "the node to go")


def test_preload_depends_on_no_library_and_exports_no_mmap(tmp_path):
    mount(tmp_path)
    dynamic = run("readelf", "--dynamic", tmp_path / PRELOAD).stdout
    assert "(SYMTAB)" in dynamic
    assert "(NEEDED)" not in dynamic
    assert "(VERNEED)" not in dynamic
    assert "@" not in run("nm", "--dynamic", tmp_path / PRELOAD).stdout

    exported = set(run("nm", "--dynamic", "--defined-only", "-j", tmp_path / PRELOAD).stdout.split())
    assert exported >= {"fstat", "fstat64", "__fxstat", "__fxstat64"}
    assert not [name for name in exported if re.fullmatch(r"_*mmap(64)?", name)]


def test_preload_makes_no_system_call_in_a_process_without_rdma(tmp_path):
    mount(tmp_path)

    def calls_after_loading(*options):
        lines = run("strace", *options, "cat", "/dev/null").stderr.splitlines()
        names = [line.partition("(")[0].replace("newfstatat", "fstat") for line in lines]
        # The loader ends by unmapping its cache of library paths.
        return names[names.index("munmap") :]

    assert calls_after_loading("-E", f"LD_PRELOAD={tmp_path / PRELOAD}") == calls_after_loading()


@pytest.mark.needs("other-libcs")
@pytest.mark.parametrize("libc", ["system", "musl", "glibc-2.17"])
def test_preload_reports_the_hosts_device_number(libc):
    if libc == "glibc-2.17":
        conda_env(libc)
    program = "device_number" if libc == "system" else prepared("other-libcs") / libc
    command = [program, "/dev/infiniband/uverbs0"]
    on_bare = run(*command)
    assert run(*proxied(*command)) == on_bare
    assert run(*proxied("env", "-u", "LD_PRELOAD", *command)).stdout != on_bare.stdout
