"""`rdmaproxy status`, its metrics, and the log of refusals."""

import http.client
import os
import re
import signal
import socket
from pathlib import Path

import pytest

from harness import proxied, run, start, wait_until, workers
from harness.inspection import grant_of, in_use, status, write_policy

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
