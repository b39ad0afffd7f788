"""`rdmaproxy exec`: its status, its environment, its trace, its errors and its clean-up."""

import os
import re
import signal
from pathlib import Path

import pytest

from harness import cuse_nodes, proxied, run, start, wait_until, workers
from harness.inspection import child_of, task_status

pytestmark = pytest.mark.usefixtures("leaves_nothing")


def test_exits_with_the_commands_status_and_adds_no_output():
    result = run(*proxied("sh", "-c", "lifecycle traffic; exit 42"), check=False)
    assert (result.status, result.stdout, result.stderr) == (42, "done\n", "")


@pytest.mark.parametrize(
    ("asked", "granted"), [([], ["rxe0", "rxe1"]), (["rxe1"], ["rxe1"])], ids=["all", "one"]
)
def test_only_granted_devices_show(add_rxe, asked, granted):
    nodes = {"rxe0": "uverbs0", "rxe1": add_rxe().uverbs}

    def inside(*command):
        return run(*proxied(*command, devices=asked)).stdout

    assert inside("printenv", "RDMAPROXY_DEVICES") == ",".join(granted) + "\n"
    assert sorted(re.findall(r"rxe\d", inside("ibv_devices"))) == granted
    assert inside("ls", "/sys/class/infiniband").split() == granted
    assert re.findall(r"uverbs\d+", inside("ls", "/dev/infiniband")) == [nodes[name] for name in granted]


def test_trace_decodes_each_call():
    result = run(*proxied("bad_calls", "bad-pointer", trace=True))
    assert result.stdout == run("bad_calls", "bad-pointer").stdout

    def calls(method):
        lines = (line for line in result.stderr.splitlines() if line.startswith("["))
        return [line for line in lines if re.search(rf"(?<![A-Z]){method}\b", line)]

    # Two rounds of traffic register two buffers each, and one registration fails.
    assert len(calls("REG_MR")) == 5
    assert ["EFAULT" in line for line in calls("REG_MR")] == [False, False, True, False, False]
    for line in calls("REG_MR"):
        assert "delegate" in line
        assert re.search(r"\d ?(ns|us|µs|ms|s)\b", line), "no time"
    assert re.search(r"\b(8192|0x2000)\b", calls("REG_MR")[0]), "no length"
    assert any("worker" in line and "PORT_NUM" in line.upper() for line in calls("QUERY_PORT"))


@pytest.mark.parametrize("victim", ["application", "worker"])
def test_nothing_is_left_after_a_kill(victim):
    mounts, workers_before, nodes_before = Path("/proc/self/mounts").read_text(), workers(), cuse_nodes()
    process = start(*proxied("descriptors", "nothing-hidden"))
    process.wait_for_output("waiting")
    (worker,) = workers() - workers_before
    assert cuse_nodes() - nodes_before

    os.kill(worker if victim == "worker" else process.pid, signal.SIGKILL)
    process.wait(check=False)
    wait_until(lambda: cuse_nodes() <= nodes_before, "the nodes to go")
    assert Path("/proc/self/mounts").read_text() == mounts


def test_the_worker_and_its_supervisor_keep_nothing_of_their_launchers(tmp_path):
    before = workers()
    holding = ["sh", "-c", 'exec env --ignore-signal=CHLD --block-signal=USR1 "$@" 7>"$0"', tmp_path / "held"]
    process = start(*holding, *proxied("descriptors", "nothing-hidden"))
    process.wait_for_output("waiting")
    (worker,) = workers() - before
    roles = {role: child_of(worker, role) for role in ("parser", "broker")}
    roles |= {"worker": worker, "supervisor": task_status(Path(f"/proc/{worker}"))["PPid"]}
    for role, pid in roles.items():
        directory = Path(f"/proc/{pid}")
        status = task_status(directory)
        assert status["Name"] == f"rdma-{role}"
        assert (directory / "cmdline").read_text().rstrip("\0") == f"rdmaproxy\0{role}"
        assert not int(status["SigIgn"], 16) & 1 << (signal.SIGCHLD - 1)
        assert not int(status["SigBlk"], 16) & 1 << (signal.SIGUSR1 - 1)
        assert tmp_path / "held" not in [link.resolve() for link in (directory / "fd").iterdir()]


def expect_error(command, cause, fix):
    result = run(*command, check=False)
    assert result.status != 0
    assert result.stdout == ""
    (line,) = result.stderr.splitlines()
    assert line.startswith("rdmaproxy: ")
    assert re.search(cause, line), "the cause is not named"
    assert re.search(fix, line), "the fix is not named"


def with_empty(directories, command):
    """The command, on a host where these directories are empty."""
    mounts = "".join(f"mount -t tmpfs tmpfs {directory} && " for directory in directories)
    return ["unshare", "--mount", "sh", "-c", mounts + 'exec "$@"', "sh", *command]


def test_unknown_device_is_explained():
    expect_error(proxied("echo", "ran", devices=["mlx5_7"]), cause="mlx5_7", fix="rxe0")


def test_host_without_devices_is_explained():
    command = with_empty(["/sys/class/infiniband", "/sys/class/infiniband_verbs"], proxied("echo", "ran"))
    expect_error(command, cause="(?i)no RDMA device", fix="rdma link add|modprobe")


def test_missing_uverbs_module_is_explained():
    command = with_empty(["/sys/class/infiniband_verbs", "/dev/infiniband"], proxied("echo", "ran"))
    expect_error(command, cause="uverbs", fix="modprobe ib_uverbs")


def test_missing_cuse_module_is_explained():
    wait_until(lambda: run("rmmod", "cuse", check=False).status == 0, "cuse to be unused")
    try:
        command = with_empty(["/lib/modules"], proxied("echo", "ran"))
        expect_error(command, cause="(?i)cuse", fix="modprobe cuse")
    finally:
        run("modprobe", "cuse")


@pytest.mark.parametrize(
    ("dropped", "cause"),
    [
        ("--reuid=1000", "CAP_SYS_ADMIN|root"),
        ("--bounding-set=-sys_admin", "CAP_SYS_ADMIN"),
        ("--bounding-set=-sys_ptrace", "CAP_SYS_PTRACE"),
    ],
)
def test_missing_privilege_is_explained(dropped, cause):
    expect_error(["setpriv", dropped, *proxied("echo", "ran")], cause, fix="sudo|as root")


def test_missing_command_is_explained():
    result = run(*proxied("no-such-program"), check=False)
    assert result.status == 127
    assert re.fullmatch(r"rdmaproxy: .*no-such-program.*\n", result.stderr)
