"""The files of the first release, commit 6830ffc, still open.

That release wrote the records, the status and the snapshot in first_release/. The policy is the one that it
shipped, with every key set, and runtime.toml is from its manual. test_upgrade.py has the live upgrade.
"""

import json
import shutil
import socket
from pathlib import Path

import pytest

from harness import containers, proxied, run, start
from harness.containers import RUN_DIRECTORY, fake_runtime
from harness.inspection import grant_of

FILES = Path(__file__).parent / "first_release"


def put(file, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return Path(shutil.copy(FILES / file, path))


def test_its_policy_applies(leaves_nothing):
    process = start(*proxied("sh", "-c", "echo ready; exec cat", policy=FILES / "policy.toml"))
    process.wait_for_output("ready")
    limits = {name: usage["limit"] for name, usage in grant_of(process)["resources"].items()}
    assert (limits["pinned_bytes"], limits["open_files"], limits["delegates"]) == (2 << 30, 1024, 512)
    process.wait()


def test_its_runtime_toml_applies():
    with containers.bundles() as bundle:
        container = bundle("runc", "true")
        container.command()
        options = ["--settings", FILES / "runtime.toml", "--policy", FILES / "policy.toml"]
        preview = json.loads(run("rdmaproxy", "oci", "rewrite", *options, container.directory).stdout)
    assert preview["mode"] == "proxy" and preview["command"][0] == shutil.which("crun")


def test_its_snapshot_opens():
    shown = run("rdmaproxy", "topology", "--sysfs-root", FILES / "snapshot.tar.gz").stdout
    assert "mlx5_0  0000:00:01.0" in shown and "mlx5_1  0000:00:02.0" in shown


def test_its_grant_is_listed_and_removed():
    record = put("grant.json", RUN_DIRECTORY / "grants/job/grant.json")
    published = Path("/var/run/cdi/rdmaproxy.io-grant_job.json")
    published.parent.mkdir(exist_ok=True)
    published.touch()
    grants = json.loads(run("rdmaproxy", "grant", "list", "--json").stdout)["grants"]
    run("rdmaproxy", "grant", "remove", "job")
    assert ("job", ["rxe0"], False) in [(it["name"], it["devices"], it["alive"]) for it in grants]
    assert not record.parent.exists() and not published.exists()


def test_its_container_is_known_to_the_wrapper_and_the_hook(tmp_path):
    # That release gave this name to the container `old`.
    record = put("container.json", RUN_DIRECTORY / "bundles/old@01c349a34d3934e6/rdmaproxy.json")
    (tmp_path / "process.json").write_text("{}")
    wrapper = ["rdmaproxy", "runtime", "--runtime", fake_runtime(tmp_path, "crun")]
    words = run(*wrapper, "exec", "--process", tmp_path / "process.json", "old").stdout.split()
    assert "RDMAPROXY_DEVICES=rxe0" in json.loads(Path(words[2]).read_text())["env"]
    hook = start("rdmaproxy", "oci", "stopped", record.parent.name)
    hook.wait()
    assert not record.parent.exists()


@pytest.mark.parametrize(
    ("options", "expected"), [([], "job (worker 189)"), (["--metrics"], 'rdmaproxy_grant_info{grant="job"')]
)
def test_its_workers_answer_is_understood(options, expected):
    path = RUN_DIRECTORY / "workers/rdmaproxy-4bcfa8038c3c0ebf.189.sock"
    path.parent.mkdir(parents=True, exist_ok=True)
    with socket.create_server(str(path), family=socket.AF_UNIX) as worker:
        worker.settimeout(60)
        client = start("rdmaproxy", "status", "--timeout", 60, *options)
        with worker.accept()[0] as connection:
            connection.sendall((FILES / "status.json").read_bytes())
        said = client.wait().stdout
    path.unlink()
    assert expected in said
