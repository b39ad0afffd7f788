"""The runtime wrapper, in front of runc and crun."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest

from harness import containers, nvidia, pingpong, run, start, wait_until, workers
from harness.containers import RUN_DIRECTORY, bind

pytestmark = pytest.mark.usefixtures("leaves_nothing")
both = pytest.mark.parametrize("runtime", ["runc", "crun"])

PRELOAD = "/dev/rdmaproxy/librdmaproxy-preload.so"
# A PID 1 that reaps nothing, and ends when the program's output does.
UNREAPED = ["bash", "-c", 'exec cat < <(exec "$@")', "-"]
# Prints the errno of a system call that is given no valid argument.
ERRNO_OF = "perl -e 'syscall({}, -1, -1, -1); print $!+0, qq(\\n)'"
PIDFD_GETFD, MSEAL = ERRNO_OF.format(438), ERRNO_OF.format(462)


@pytest.fixture
def bundle(leaves_nothing):
    with containers.bundles() as make:
        yield make
    wait_until(lambda: not list(RUN_DIRECTORY.glob("grants/*@*")), "the grants' directories to go")
    assert not list(RUN_DIRECTORY.glob("bundles/*"))


def waiting(container):
    """Starts a container whose command is `sh`, and returns once that reads its input."""
    process = start(*container.command())
    process.write("echo ready\n")
    process.wait_for_output("ready")
    return process


@both
def test_pingpong_between_two_containers(bundle, runtime):
    def server(*command):
        return bundle(runtime, *UNREAPED, *command).command()

    def client(*command):
        container = bundle(runtime, *command)
        container.add_user_namespace()
        return container.command()

    pingpong(server, client, "-e")


@both
def test_what_a_container_sees(bundle, runtime, add_rxe):
    other = add_rxe()
    script = f"""ls /dev/infiniband /sys/class/infiniband; ibv_devices; echo "$RDMAPROXY_DEVICES $LD_PRELOAD"
        cat /etc/ld.so.preload; echo mseal $({MSEAL}); echo getfd $({PIDFD_GETFD})
        true </host/infiniband/uverbs0; true </host/infiniband/{other.uverbs}; true >/dev/infiniband/new
        env -i ibv_devinfo"""
    container = bundle(runtime, "bash", "-c", script, nodes=[other.uverbs])
    container.spec["mounts"] += [bind("/dev/infiniband", "/dev/infiniband"), bind("/dev", "/host")]
    container.spec["process"]["env"].append("LD_PRELOAD=libm.so.6")
    container.spec["linux"]["seccomp"]["syscalls"][0]["names"].append("pidfd_getfd")
    (container.rootfs / "etc/ld.so.preload").write_text("libanl.so.1")
    command = container.command()
    written = (container.directory / "config.json").read_bytes()

    result = run(*command)
    assert "rxe0" not in result.stdout and "uverbs0" not in result.stdout
    assert f"{other.name} libm.so.6:{PRELOAD}\nlibanl.so.1\n{PRELOAD}\nmseal 38\ngetfd 38\n" in result.stdout
    assert f"hca_id:\t{other.name}" in result.stdout
    assert result.stderr.count("Operation not permitted") == 2, result
    assert "new: Read-only file system" in result.stderr
    for said in (result.stderr, container.log()):
        assert 'the mount on "/dev/infiniband" is replaced' in said
    assert (container.directory / "config.json").read_bytes() == written


@both
def test_exec_and_rdma_limits(bundle, runtime, tmp_path):
    container = bundle(runtime, "sh")
    del container.spec["linux"]["seccomp"]
    container.spec["linux"]["cgroupsPath"] = f"/{container.id}"
    container.spec["linux"]["resources"]["rdma"] = {"rxe0": {"hcaHandles": 1, "hcaObjects": 50}}
    process = waiting(container)
    assert "rxe0 hca_handle=1 hca_object=50" in Path("/sys/fs/cgroup", container.id, "rdma.max").read_text()

    # As an engine does it: from the spec that it wrote.
    script = f"echo $RDMAPROXY_DEVICES $({PIDFD_GETFD}); ibv_devinfo"
    spec = tmp_path / "process.json"
    spec.write_text(json.dumps(container.spec["process"] | {"args": ["sh", "-c", script]}))
    in_container = container.wrapper("exec", "--process", spec, container.id)
    assert run(*in_container).stdout.startswith("rxe0 1\nhca_id:\trxe0")

    process.write("ibv_asyncwatch &\n")
    process.wait_for_output("async event FD")
    assert "Failed to open device" in run(*in_container, check=False).stderr
    process.wait()


@both
@pytest.mark.parametrize("source", ["file", "stdin"])
def test_an_update_leaves_the_device_rules_alone(bundle, runtime, source, tmp_path):
    container = bundle(runtime, "sh")
    container.spec["linux"]["cgroupsPath"] = f"/{container.id}"
    container.spec["mounts"].append(bind("/dev", "/tmp"))
    process = waiting(container)
    # As an engine does it: from the spec that it wrote.
    resources = json.dumps(container.spec["linux"]["resources"] | {"pids": {"limit": 77}})
    (tmp_path / "resources.json").write_text(resources)
    option = ["--resources", tmp_path / "resources.json"] if source == "file" else ["-r", "-"]
    update = start(*container.wrapper("update", *option, container.id))
    update.write(resources)
    update.wait()
    assert Path("/sys/fs/cgroup", container.id, "pids.max").read_text() == "77\n"
    process.write("ibv_devinfo; cat /tmp/infiniband/uverbs0\n")
    result = process.wait(check=False)
    assert "hca_id" in result.stdout and "Operation not permitted" in result.stderr


@pytest.mark.parametrize(
    "path",
    ["/sys/devices", "/sys/devices/virtual", "/sys/devices/virtual/infiniband", "/sys/bus/../devices/"],
)
def test_a_volume_of_the_hosts_sysfs_shows_no_other_device(bundle, add_rxe, path):
    add_rxe()
    container = bundle("crun", "ls", "/sys/devices/virtual/infiniband", "/sys/class/infiniband/rxe0/ports")
    container.spec["mounts"].append(bind(path, path))
    listed = run(*container.command()).stdout.split()
    assert "rxe0" in listed and "1" in listed and "rxe1" not in listed


@pytest.fixture
def admit(leaves_nothing, tmp_path):
    """Gives what a standing grant's hook says of a spec that uses the grant, once `change` has edited it."""

    def said(change):
        spec = containers.base_spec(["true"])
        served = RUN_DIRECTORY / "grants/job"
        spec["mounts"].append(bind(served / "dev/infiniband", "/dev/infiniband"))
        spec["mounts"].append(bind(served / "sys/devices/virtual", "/sys/devices/virtual"))
        change(spec)
        (tmp_path / "config.json").write_text(json.dumps(spec))
        hook = start("rdmaproxy", "oci", "admit", "job")
        hook.write(json.dumps({"id": "x", "pid": os.getpid(), "bundle": str(tmp_path)}))
        return hook.wait(check=False).stderr

    containers.make_rootfs(tmp_path / "rootfs")
    run("rdmaproxy", "grant", "create", "job")
    assert said(lambda spec: None) == ""
    yield said
    run("rdmaproxy", "grant", "remove", "job")


def test_a_standing_grant_refuses_a_volume_over_its_view(admit):
    for path in ("/sys/devices", "/sys/devices/virtual/infiniband"):
        said = admit(lambda spec, path=path: spec["mounts"].append(bind(path, path)))
        assert f'mount on "{path}" shows the host\'s other devices' in said


def test_a_standing_grant_outlasts_nvidia_mofed_only_behind_the_wrapper(admit, bundle, add_rxe):
    other = add_rxe()
    container = bundle("runc", "sh", "-c", f"ibv_devinfo -l; cat /tmp/infiniband/{other.uverbs}", nodes=[])
    container.spec["mounts"].append(bind("/dev", "/tmp"))
    container.spec["process"]["env"].append("NVIDIA_MOFED=enabled")
    nodes = {str(path): path.stat().st_rdev for path in Path("/dev/infiniband").iterdir()}
    nvidia.add_nodes(container.spec, [(path, os.major(it), os.minor(it)) for path, it in nodes.items()])
    alone = run(*container.with_grant("job"), check=False)
    assert alone.status != 0 and not alone.stdout
    wrapped = run(*container.command(), check=False)
    assert wrapped.stdout.split()[-2:] == ["found:", "rxe0"] and "Operation not permitted" in wrapped.stderr


def test_yama_is_no_substitute_for_a_seccomp_profile(admit):
    # Yama does not bind a process that makes a user namespace.
    scope = Path("/proc/sys/kernel/yama/ptrace_scope")
    before = scope.read_text()
    scope.write_text("2")
    try:
        assert "allows pidfd_getfd" in admit(lambda spec: spec["linux"].pop("seccomp"))
    finally:
        scope.write_text(before)


@pytest.fixture
def settings():
    path = Path("/etc/rdmaproxy/runtime.toml")
    path.parent.mkdir(exist_ok=True)
    yield path
    path.unlink(missing_ok=True)


@pytest.mark.parametrize("nodes", [["uverbs0"], []], ids=["rdma", "plain"])
def test_a_container_keeps_the_runtime_that_created_it(bundle, settings, nodes):
    def wrapper(*words):
        return ["rdmaproxy", "runtime", *words]

    def records():
        return list(RUN_DIRECTORY.glob(f"creators/{container.id}@*"))

    settings.write_text(f'runtime = "{shutil.which("crun")}"')
    container = bundle("crun", "sleep", "infinity", nodes=nodes)
    container.command()
    run(*wrapper("run", "--detach", "--bundle", container.directory, container.id))
    for text in ('runtme = "crun"', 'runtime = "absent"', 'runtime = "runc"'):
        settings.write_text(text)
        assert run(*wrapper("exec", container.id, "echo", "in")).stdout == "in\n"
    again = run(*wrapper("create", "--bundle", container.directory, container.id), check=False)
    assert "exists" in again.stderr
    run(*wrapper("kill", container.id, "KILL"))
    run(*wrapper("delete", "-f", container.id))
    assert run("crun", "state", container.id, check=False).status != 0

    # The next container clears the record away.
    assert records()
    other = bundle("runc", "true", nodes=[])
    other.command()
    run(*wrapper("run", "--bundle", other.directory, other.id))
    assert not records()


@pytest.mark.parametrize("text", ['runtme = "crun"', 'runtime = "absent"'])
def test_doctor_names_a_wrong_runtime_toml(settings, text):
    settings.write_text(text)
    result = run("rdmaproxy", "doctor", check=False)
    assert result.status == 1 and str(settings) in result.stdout


def test_a_refusal_logs_container_device_and_reason(bundle, tmp_path):
    container = bundle("crun", "ibv_rc_pingpong", "-g", 1)
    (tmp_path / "policy.toml").write_text("[limits]\npds = 0\n")
    container.options = ["--policy", tmp_path / "policy.toml"]
    assert run(*container.command(), check=False).status != 0
    line = wait_until(container.log, "the log").splitlines()[-1]
    assert all(word in line for word in (container.id, "rxe0", "pds")), line


def test_a_pods_containers_share_a_grant_that_ends_with_the_last(bundle):
    before = workers()
    first, second, stranger = (bundle("crun", "sh") for _ in range(3))
    for container, pod in ((first, "a"), (second, "a"), (stranger, "b")):
        container.spec["annotations"] = {
            "io.kubernetes.cri.container-type": "container",
            "io.kubernetes.cri.sandbox-id": pod,
        }
    processes = [waiting(first), waiting(second)]
    shared = workers() - before
    assert len(shared) == 1
    processes.append(waiting(stranger))
    assert len(workers() - before) == 2

    processes[0].wait()
    processes[1].write("ibv_devinfo\n")
    assert "hca_id" in processes[1].wait().stdout
    wait_until(lambda: not workers() & shared, "the pod's worker to end")
    processes[2].wait()


def test_failures_leave_nothing_that_blocks_the_next_start(bundle):
    before = workers()

    def all_is_gone():
        return workers() <= before and "/run/rdmaproxy/grants" not in Path("/proc/mounts").read_text()

    container = bundle("crun", "sh")
    container.spec["mounts"].append(bind("/no/such/source", "/tmp"))
    assert run(*container.command("create"), check=False).status != 0
    wait_until(all_is_gone, "a failed create to be cleared")
    container.spec["mounts"].pop()

    # The runtime is killed, and later its container.
    process = waiting(container)
    pid = container.pid()
    assert "exists" in run(*container.command(), check=False).stderr
    process.signal(signal.SIGKILL)
    os.kill(pid, signal.SIGKILL)
    wait_until(all_is_gone, "a killed container to be cleared")
    container.delete()

    # The worker and its supervisor are killed at once, and leave stale mounts.
    process = waiting(container)
    (worker,) = workers() - before
    supervisor = int(Path(f"/proc/{worker}/stat").read_text().split()[3])
    for pid in (supervisor, worker):
        os.kill(pid, signal.SIGKILL)
    process.wait()
    assert not all_is_gone()
    container.spec["process"]["args"] = ["ibv_devinfo"]
    assert "hca_id" in run(*container.command()).stdout
    wait_until(all_is_gone, "the stale mounts to be cleared")


def test_a_spec_without_rdma_is_untouched(bundle):
    result = run(
        *bundle("crun", "sh", "-c", "env; cat /proc/mounts; exit 7", nodes=[]).command(), check=False
    )
    assert result.status == 7 and "rdmaproxy" not in result.stdout.lower().replace(str(containers.ROOT), "")


def test_a_refusal_reaches_the_engines_log_and_starts_nothing(bundle, tmp_path):
    container = bundle("runc", "true")
    container.spec["linux"]["resources"]["devices"].append({"allow": True, "access": "rwm"})
    container.options = ["--log", tmp_path / "log.json", "--log-format", "json"]
    before = workers()
    assert run(*container.command("create"), check=False).status == 1
    assert "drop --privileged" in json.loads((tmp_path / "log.json").read_text())["msg"]
    assert workers() <= before


@pytest.fixture
def netdev():
    run(
        "sh",
        "-ec",
        """ip link add lent0 mtu 4200 up type dummy
        ip address add 198.51.100.2/24 dev lent0; ip address add 2001:db8::2/64 dev lent0 nodad
        ip route add 203.0.113.0/24 via 198.51.100.1; ip route add 2001:db8:1::/64 via 2001:db8::1 table 7""",
    )
    yield "lent0"
    run("ip", "link", "delete", "lent0")


@pytest.mark.parametrize("runtime", ["crun"])
def test_a_netdev_is_lent_and_given_back(bundle, runtime, netdev, tmp_path):
    def configuration(*prefix):
        script = f"ip -br address show {netdev} scope global; ip route show table all dev {netdev} proto boot"
        return run(*prefix, "sh", "-c", f"{script}; ip link show {netdev} | grep -o 'UP.*mtu [0-9]*'").stdout

    before = configuration()
    assert all(part in before for part in ("198.51.100.2/24", "203.0.113.0/24", "table 7", "4200"))
    container = bundle(runtime, "true")
    container.spec["linux"]["namespaces"].append({"type": "network"})
    container.spec["annotations"] = {"rdmaproxy.io/netdevs": netdev}
    (tmp_path / "runtime.toml").write_text('[allow]\nnetdevs = ["lent*"]\n')
    container.options = ["--settings", tmp_path / "runtime.toml"]

    run(*container.command("create"))
    assert not Path("/sys/class/net", netdev).exists()
    assert configuration("nsenter", "--net", "--target", container.pid()) == before
    container.delete()
    assert configuration() == before
