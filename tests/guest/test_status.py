"""`rdmaproxy status`, its metrics, and the log of refusals."""

import http.client
import json
import os
import re
import signal
import socket
from pathlib import Path

import pytest

from harness import containers, proxied, run, start, wait_until, workers
from harness.inspection import grant_of, in_use, kill_worker, status, write_policy

pytestmark = pytest.mark.usefixtures("leaves_nothing")

SOCKETS = Path("/run/rdmaproxy/workers")


@pytest.fixture
def holder(tmp_path):
    policy = write_policy(tmp_path, "[limits]\nqps = 1\npinned_bytes = '2GiB'")
    process = start(*proxied("quotas", "hold", policy=policy))
    process.wait_for_output("waiting")
    return process


def test_json_and_text_show_use_against_limits(holder):
    grant = grant_of(holder)
    assert grant["devices"] == [
        {"name": "rxe0", "present": True, "ports": [{"port": 1, "gid_indexes": [0, 1]}]}
    ]
    ones = dict.fromkeys(["qps", "cqs", "mrs", "pds", "open_files", "delegates"], 1)
    assert in_use(grant) == ones | {"pinned_bytes": 1 << 20}
    assert grant["resources"]["pinned_bytes"]["limit"] == 2 << 30
    (kind,) = grant["refusals"]["kinds"]
    assert (kind["method"], kind["errno"], kind["count"]) == ("QP_CREATE", "ENOMEM", 1)

    text = run("rdmaproxy", "status", "--timeout", 60).stdout
    for line in ["rxe0, port 1 with GID indexes 0 1", "1 MiB of 2 GiB", "1 x QP_CREATE on rxe0, ENOMEM: qps"]:
        assert line in text


def test_only_a_grant_that_confines_its_programs_is_called_strict(holder, tmp_path, request):
    mount = start("rdmaproxy", "mount", tmp_path / "served")
    wait_until((tmp_path / "served/lib/manifest.json").exists, "the mounts")
    run("rdmaproxy", "grant", "create", "standing")
    request.addfinalizer(lambda: run("rdmaproxy", "grant", "remove", "standing"))

    grants = {grant["name"]: grant for grant in status()["grants"]}
    assert (grants["standing"]["isolation"], grants["standing"]["not_guaranteed"]) == ("strict", [])
    for name in (f"exec-{holder.pid}", f"mount-{mount.pid}"):
        assert grants[name]["isolation"] == "best-effort"
        assert any("can open the host's own nodes" in lack for lack in grants[name]["not_guaranteed"])
    mount.signal(signal.SIGTERM)
    mount.wait()


def test_metrics_are_printed_and_served(holder):
    own = f'grant="exec-{holder.pid}",worker="{grant_of(holder)["worker_pid"]}"'
    printed = run("rdmaproxy", "status", "--metrics", "--timeout", 60).stdout
    assert {
        f'rdmaproxy_grant_info{{{own},isolation="best-effort"}} 1',
        f'rdmaproxy_usable_gid_info{{{own},device="rxe0",port="1",index="1"}} 1',
        f'rdmaproxy_resource_used{{{own},resource="pinned_bytes"}} 1048576',
        f'rdmaproxy_resource_limit{{{own},resource="qps"}} 1',
        f'rdmaproxy_method_refusals_total{{{own},device="rxe0",method="QP_CREATE",errno="ENOMEM"}} 1',
    } <= set(printed.splitlines())

    server = start("rdmaproxy", "status", "--listen", "127.0.0.1:0", "--timeout", 60)
    server.wait_for_output("/metrics")
    port = int(re.search(r":(\d+)/metrics", server.stderr)[1])

    def get(path):
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read().decode()

    # A client that says nothing keeps no other out.
    with socket.create_connection(("127.0.0.1", port)):
        assert get("/metrics") == (200, printed)
        assert get("/")[0] == 404


def shown(*options):
    return run("rdmaproxy", "status", "--timeout", 60, *options).stdout


def test_the_version_is_shown_and_what_has_become_of_the_policy(holder, tmp_path):
    path, version = tmp_path / "policy.toml", run("rdmaproxy", "--version").stdout.split()[1]
    path.write_text("# The same.\nlimits = { pinned_bytes = 2147483648, qps = 1 }")
    grant = grant_of(holder)
    assert (grant["worker_version"], grant["pod"]) == (version, None)
    assert grant["policy"] == {"source": str(path), "state": "unchanged", "changed_keys": [], "error": None}

    path.write_text("limits = { pinned_bytes = '2GiB', qps = 2 }")
    assert f"  version         {version}\n  policy          {path}, changed (qps);" in shown()
    own = f'grant="{grant["name"]}",worker="{grant["worker_pid"]}"'
    assert {
        f'rdmaproxy_worker_version_info{{{own},version="{version}"}} 1',
        f'rdmaproxy_policy_info{{{own},source="{path}",state="changed"}} 1',
        f"rdmaproxy_policy_changed{{{own}}} 1",
    } <= set(shown("--metrics").splitlines())
    path.write_text("qps = 1")
    assert f"{path}, broken ({path}:1: unknown key" in shown()
    path.unlink()
    assert f"{path}, gone;" in shown()


def test_a_pods_names_are_shown_as_text_also_after_its_worker_has_died():
    with containers.bundles() as make:
        container = make("runc", "sleep", "infinity", nodes=["uverbs0"])
        container.spec["annotations"] = {
            "io.kubernetes.cri.sandbox-namespace": "ml",
            "io.kubernetes.cri.sandbox-name": "job-0",
            "io.kubernetes.cri.container-name": 'a"} 1\n\x1b[2J' + "x" * 5000,
        }
        container.launch()
        grant = container.grant()
        names = {"namespace": "ml", "pod": "job-0", "container": "a???1???2J".ljust(253, "x"), "claim": None}
        assert names.items() <= grant.items()
        rows = f"  namespace       ml\n  pod             job-0\n  container       {names['container']}\n"
        labels = ",".join(f'{key}="{name or ""}"' for key, name in names.items())
        assert rows in shown() and f',worker="{grant["worker_pid"]}",{labels}}} 1' in shown("--metrics")

        kill_worker(grant["worker_pid"])
        wait_until(lambda: grant["instance"] in str(status()["ended"]), "the record")
        (ended,) = (each for each in status()["ended"] if each["instance"] == grant["instance"])
        assert names.items() <= ended.items()
    assert not list(SOCKETS.glob(f"{grant['instance']}.origin"))


def test_a_copy_of_a_grant_follows_what_the_driver_reports_for_the_original(holder, request):
    """The records are edited as a driver and the wrapper would write them."""
    run("rdmaproxy", "grant", "create", "original")
    request.addfinalizer(lambda: run("rdmaproxy", "grant", "remove", "original"))
    (original,) = (grant["instance"] for grant in status()["grants"] if grant["name"] == "original")
    for instance, fields in [
        (original, {"policy_source": {"driver": "DeviceClass rdma"}, "configured": "gone"}),
        (grant_of(holder)["instance"], {"policy_source": {"same-as": original}}),
    ]:
        path = SOCKETS / f"{instance}.origin"
        path.write_text(json.dumps(json.loads(path.read_text()) | fields))
    assert {"source": "DeviceClass rdma", "state": "gone"}.items() <= grant_of(holder)["policy"].items()


def test_a_worker_without_a_record_is_listed_and_cannot_name_itself_a_pod(request):
    """The answer has the first release's keys, and some that only root's record may fill."""
    answer = {
        "name": "old",
        "isolation": "strict",
        "not_guaranteed": [],
        "features": ["rdma_cm"],
        "devices": [{"name": "rxe0", "present": True, "ports": [{"port": 1, "gid_indexes": [0]}]}],
        "resources": {"qps": {"used": 1, "limit": 2}},
        "refusals": {"total": 0, "kinds": []},
        "lost_log_lines": 0,
    }
    forged = {"pod": "other", "worker_version": "9", "policy": {"state": "unchanged"}}
    SOCKETS.mkdir(parents=True, exist_ok=True)
    path = SOCKETS / "rdmaproxy-old.7.sock"
    request.addfinalizer(lambda: path.unlink(missing_ok=True))
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(path.with_suffix(".new")))
        server.listen()
        server.settimeout(60)
        path.with_suffix(".new").rename(path)
        client = start("rdmaproxy", "status", "--json", "--timeout", 60)
        with server.accept()[0] as connection:
            connection.sendall(json.dumps(answer | forged).encode())
        (grant,) = (each for each in json.loads(client.wait().stdout)["grants"] if each["worker_pid"] == 7)
    assert answer.items() <= grant.items()
    assert (grant["pod"], grant["worker_version"], grant["policy"]["state"]) == (None, None, "unknown")


def test_only_root_may_ask_and_dead_workers_are_forgotten(holder):
    result = run("setpriv", "--reuid=1000", "rdmaproxy", "status", check=False)
    assert (result.status, "sudo" in result.stderr) == (1, True)

    worker = grant_of(holder)["worker_pid"]
    (path,) = SOCKETS.glob(f"*.{worker}.sock")
    holder.wait()
    wait_until(lambda: worker not in workers(), "the worker to end")
    wait_until(lambda: not status()["unresponsive"] and not path.exists(), "its socket to go")


def test_a_flood_of_refusals_is_counted_in_full_and_logged_in_part():
    process = start(*proxied("load", "refusals"))
    process.wait_for_output("waiting")
    assert grant_of(process)["refusals"]["total"] == 2000
    assert 1 <= process.stderr.count("refused ioctl on rxe0") < 30


def test_a_log_that_nobody_reads_stops_no_call(tmp_path):
    os.mkfifo(fifo := tmp_path / "log")
    process = start("sh", "-c", f'exec "$@" 2<>{fifo}', "sh", *proxied("load", "refusals", trace=True))
    process.wait_for_output("waiting")
    assert grant_of(process)["lost_log_lines"] > 0
    process.wait()
