"""What the wrapper does around a real runsc: other platforms, huge pages, host devices and checkpoints."""

import json
import os
import stat
from pathlib import Path

import pytest

from harness import containers, prepared, run, wait_until

pytestmark = [pytest.mark.usefixtures("leaves_nothing"), pytest.mark.needs("runsc")]

SHMEM_ENABLED = Path("/sys/kernel/mm/transparent_hugepage/shmem_enabled")


@pytest.fixture
def bundle(leaves_nothing):
    with containers.bundles() as make:
        yield make


@pytest.fixture
def huge_pages():
    SHMEM_ENABLED.write_text("advise")
    yield
    SHMEM_ENABLED.write_text("never")


def test_on_ptrace_devices_are_queried_and_the_log_names_systrap(bundle):
    container = bundle("runsc", "sh", "-c", "ibv_devinfo && ibv_rc_pingpong -g 1")
    container.flags.append("--platform=ptrace")
    result = run(*container.command(), check=False, timeout=200)
    assert result.status != 0 and "PORT_ACTIVE" in result.stdout
    for said in (result.stderr, container.log()):
        assert "run it with --platform=systrap" in said


def test_a_pods_sentry_has_no_huge_pages_and_a_pod_with_them_gets_no_device(bundle, huge_pages):
    root = bundle.pod_root("runsc")
    run(*root.command("create"))
    assert b"\0--app-huge-pages=false\0" in Path(f"/proc/{root.pid()}/cmdline").read_bytes()
    run(*bundle.member(root, "true").command("create"))

    other = bundle.pod_root("runsc")
    member = bundle.member(other, "true")
    other.flags = [*other.flags, "--app-huge-pages=true"]
    run(*other.command("create"))
    assert "was created with huge pages" in run(*member.command("create"), check=False).stderr


def test_a_sandbox_with_a_device_is_neither_saved_nor_restored(bundle, tmp_path):
    root = bundle.pod_root("runsc")
    root.launch()
    member = bundle.member(root, "true")
    run(*member.command("create"))
    save = root.wrapper("checkpoint", "--image-path", tmp_path, root.id)
    assert "cannot checkpoint a sandbox with RDMA devices" in run(*save, check=False).stderr
    assert not list(tmp_path.iterdir())
    restore = bundle("runsc", "true").command("restore", "--image-path", tmp_path)
    assert "cannot restore a container with RDMA devices" in run(*restore, check=False).stderr


def test_a_pod_without_devices_is_saved_and_restored(bundle, tmp_path):
    def status():
        return json.loads(run(*root.wrapper("state", root.id)).stdout)["status"]

    root = bundle.pod_root("runsc")
    root.launch()
    run(*root.wrapper("checkpoint", "--image-path", tmp_path, root.id))
    wait_until(lambda: status() == "stopped", "the sandbox to end")
    root.delete()
    run(*root.command("create"))
    run(*root.command("restore", "--detach", "--image-path", tmp_path))
    assert status() == "running"


def test_a_rootless_engines_pod_passes_through(bundle):
    root = bundle.pod_root("runsc")
    root.program = containers.fake_runtime(root.directory, "runsc-2026")
    result = run("setpriv", "--reuid=1000", *root.command("create"))
    assert result.stdout.split() == [*root.flags, "create", "--bundle", str(root.directory), root.id]


def test_the_hook_closes_every_node_but_those_named(tmp_path):
    """As in the gofer of a runsc that has --character-device-policy, which no distribution has."""
    for name in ("image", "named-but-no-mount"):
        os.mknod(tmp_path / name, stat.S_IFCHR | 0o666, os.makedev(1, 5))
    script = """mount --bind $PWD $PWD; cd $PWD
        mkdir -p volume; mount -t tmpfs tmpfs volume; mkdir volume/below; mount -t tmpfs tmpfs volume/below
        mknod volume/below/node c 1 5
        touch ours other; mount --bind /dev/zero ours; mount --bind /dev/zero other
        opened() { for node in image named-but-no-mount volume/below/node other ours; do
            ! head -c1 $node >/dev/null || printf '%s ' $node; done; echo; }
        opened; rdmaproxy oci nodev $PWD /ours /named-but-no-mount /volume /missing; opened"""
    before, after = run("unshare", "--mount", "sh", "-ec", script, cwd=tmp_path).stdout.splitlines()
    assert (len(before.split()), after) == (5, "ours ")


def test_doctor_says_which_proxy_a_runsc_gets(tmp_path):
    def finding(runsc):
        path = f"{runsc.parent}:{os.environ['PATH']}"
        report = json.loads(run("rdmaproxy", "doctor", "--json", env={"PATH": path}).stdout)
        (found,) = (entry for entry in report["findings"] if entry["found"].startswith("runsc"))
        return f"{found['level']}: {found['found']}"

    assert finding(prepared("runsc") / "runsc") == "ok: runsc, on systrap: traffic goes through rdmaproxy"
    assert "warning: runsc is not on systrap" in finding(containers.fake_runtime(tmp_path, "runsc-2022"))
    assert "GPUs through runsc's own proxy" in finding(containers.fake_runtime(tmp_path, "runsc-2026"))
