"""An upgrade from the first release, while its sandboxes carry traffic. It takes FULL_LOAD=1 and git history.

test_stored_files.py is the part of this that every run makes.
"""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest

from harness import bare, containers, pingpong, prepared, run, start, traffic, wait_until
from harness.containers import POD_ID, POD_ROLE, RUN_DIRECTORY
from harness.inspection import status

__test__ = os.environ.get("FULL_LOAD") == "1"

SETTINGS = Path("/etc/rdmaproxy")
# One that the runtime.toml allows.
NETDEV = "ens1f0v0"


@pytest.fixture
def install(leaves_nothing, tmp_path, monkeypatch):
    """Puts the first release on PATH. Calling the result replaces it with this build, as a package does."""
    release, this_build = prepared("first-release") / "files", shutil.which("rdmaproxy")

    def replace(program=this_build):
        shutil.copy(program, tmp_path / "new")
        (tmp_path / "new").rename(tmp_path / "rdmaproxy")

    replace(release / "rdmaproxy")
    (tmp_path / "rdmaproxy-runtime").symlink_to("rdmaproxy")
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    SETTINGS.mkdir(exist_ok=True)
    policy = (release / "policy.toml").read_text().replace("[limits]\n", "[limits]\nqps = 77\n")
    (SETTINGS / "policy.toml").write_text(policy)
    shutil.copy(Path(__file__).parent / "first_release/runtime.toml", SETTINGS)
    run("ip", "link", "add", NETDEV, "up", "type", "dummy")
    yield replace
    run("rdmaproxy", "grant", "remove", "job", check=False)
    shutil.rmtree(SETTINGS)
    run("ip", "link", "delete", NETDEV)


def wrapper(*words):
    return ["rdmaproxy-runtime", *words]


def create_and_start(container):
    """As an engine does it, with the runtime of runtime.toml. The result has the container's output."""
    container.command()
    created = start(*wrapper("create", "--bundle", container.directory, container.id))
    created.wait()
    run(*wrapper("start", container.id))
    return created


def all_make_progress(processes):
    rounds = [process.stdout.count("round") for process in processes]
    with traffic():
        for process, before in zip(processes, rounds, strict=True):
            wait_until(
                lambda it=process, n=before: it.stdout.count("round") >= n + 2, f"traffic of {process}"
            )
    assert not any(process.stderr for process in processes)


@pytest.mark.needs("first-release")
@pytest.mark.timeout(600)
def test_an_upgrade_under_traffic(install, tmp_path):
    with containers.bundles() as bundle:
        run("rdmaproxy", "grant", "create", "job", "--device", "rxe0")
        run("rdmaproxy", "snapshot", tmp_path / "old.tar.gz")
        alone, in_pod = bundle("crun", "steady_traffic"), bundle("crun", "steady_traffic")
        alone.spec["linux"]["cgroupsPath"] = f"/{alone.id}"
        alone.spec["linux"]["resources"]["rdma"] = {"rxe0": {"hcaHandles": 9}}
        in_pod.spec["annotations"] = {POD_ROLE: "container", POD_ID: "1234"}
        borrower = bundle("crun", "sleep", "infinity")
        borrower.join_network()
        borrower.spec["annotations"] = {"rdmaproxy.io/netdevs": NETDEV}
        create_and_start(borrower)
        by_cdi = bundle("runc", "steady_traffic", nodes=[])
        by_cdi.spec["linux"]["seccomp"] = json.loads(
            (prepared("first-release") / "files/seccomp.json").read_text()
        )
        jobs = [create_and_start(alone), create_and_start(in_pod), start(*by_cdi.with_grant("job"))]
        jobs.append(by_exec := start("rdmaproxy", "exec", "--", "steady_traffic"))
        all_make_progress(jobs)
        # This one is created before the upgrade, and started after it.
        waiting = bundle("crun", "steady_traffic")
        waiting.command()
        late = start(*wrapper("create", "--bundle", waiting.directory, waiting.id))
        late.wait()
        old = {grant["name"]: grant["worker_pid"] for grant in status()["grants"]}
        assert len(old) == 6 and "--without-mseal" not in run("rdmaproxy", "oci", "seccomp", "-h").stdout

        install()
        assert "--without-mseal" in run("rdmaproxy", "oci", "seccomp", "-h").stdout
        run(*wrapper("start", waiting.id))
        jobs.append(late)
        all_make_progress(jobs)

        # The old grants are listed.
        report = status()
        assert {grant["name"]: grant["worker_pid"] for grant in report["grants"]} == old
        assert not report["unresponsive"]
        assert {grant["resources"]["qps"]["limit"] for grant in report["grants"]} == {77}
        text, metrics = run("rdmaproxy", "status").stdout, run("rdmaproxy", "status", "--metrics").stdout
        assert all(name in text and f'grant="{name}"' in metrics for name in old)
        (job,) = json.loads(run("rdmaproxy", "grant", "list", "--json").stdout)["grants"]
        assert (job["name"], job["alive"], job["worker_pid"]) == ("job", True, old["job"])

        # The old containers take commands, and the old grant takes new users.
        def in_container(*command):
            (tmp_path / "process.json").write_text(
                json.dumps(alone.spec["process"] | {"args": list(map(str, command))})
            )
            return wrapper("exec", "--process", tmp_path / "process.json", alone.id)

        pingpong(in_container, lambda *command: bundle("runc", *command, nodes=[]).with_grant("job"))
        assert "hca_id" in run("rdmaproxy", "exec", "--mount", job["directory"], "--", "ibv_devinfo").stdout
        (tmp_path / "resources.json").write_text(json.dumps(alone.spec["linux"]["resources"]))
        for words in (["pause"], ["resume"], ["update", "--resources", tmp_path / "resources.json"]):
            run(*wrapper(*words, alone.id))
        assert "hca_id" in run(*in_container("ibv_devinfo")).stdout

        # The old files open, and new containers go by them.
        assert "rxe0" in run("rdmaproxy", "topology", "--sysfs-root", tmp_path / "old.tar.gz").stdout
        run("rdmaproxy", "doctor")
        sibling = bundle("crun", "steady_traffic")
        sibling.spec["annotations"] = in_pod.spec["annotations"]
        jobs.append(create_and_start(sibling))
        assert json.loads(run("crun", "state", sibling.id).stdout)["status"] == "running"
        assert {grant["resources"]["qps"]["limit"] for grant in status()["grants"]} == {77}
        pingpong(lambda *command: bundle("crun", *command).command(), bare)

        run("rdmaproxy", "grant", "remove", "job")
        assert not Path(job["cdi_spec"]).exists() and not Path(job["directory"]).exists()
        all_make_progress(jobs)

        for container in (alone, in_pod, borrower, waiting, sibling):
            run(*wrapper("kill", container.id, "KILL"))
            run(*wrapper("delete", "--force", container.id))
        run("runc", "kill", by_cdi.id, "KILL")
        by_exec.signal(signal.SIGKILL)
        assert not list(RUN_DIRECTORY.glob("bundles/*")) and Path("/sys/class/net", NETDEV).exists()
        wait_until(lambda: not status()["grants"], "the workers to end")
        wait_until(lambda: not list(RUN_DIRECTORY.glob("grants/*")), "the grants' directories to go")
