"""What the runtime wrapper makes of a spec for runc and crun, judged against a made-up host."""

import ctypes
import json
import shutil

import pytest
from oci_case import Case, destinations

from harness import run
from harness.containers import PROFILE, bind, list_device


@pytest.fixture
def case(tmp_path):
    return Case(tmp_path)


def test_the_hosts_nodes_are_swapped_and_unknown_fields_kept(case):
    list_device(case.spec, "/dev/infiniband/umad1", 231, 1)
    list_device(case.spec, "/dev/infiniband/rdma_cm", 10, 121)
    list_device(case.spec, "/dev/fuse", 10, 229)
    case.spec["mounts"].append(bind("data", "/sys/class/own") | {"future": 1})
    case.spec["future"] = case.spec["linux"]["devices"][-1]["future"] = {"largest": 2**64 - 1}
    case.spec["process"]["capabilities"]["bounding"].append("CAP_FUTURE")
    result = case.rewritten()
    config, linux = result["config"], result["config"]["linux"]

    assert result["mode"] == "proxy" and "RDMAPROXY_DEVICES=mlx5_1" in config["process"]["env"]
    assert result["notes"] == ['"/dev/infiniband/umad1" is left out: it is not proxied']
    assert linux["devices"] == case.spec["linux"]["devices"][-1:] and config["future"] == case.spec["future"]
    allowed = {(rule["major"], rule["minor"]) for rule in linux["resources"]["devices"] if rule["allow"]}
    assert allowed == {(10, 229), (231, 65536), (231, 65537)}
    order = destinations(config)
    assert order.index("/sys") < order.index("/sys/class") < order.index("/sys/class/own")
    own = config["mounts"][order.index("/sys/class/own")]
    assert own["source"] == str(case.directory / "bundle/data") and own["future"] == 1
    assert all("ro" in mount["options"] for mount in config["mounts"] if "/run/" in mount["source"])


def test_a_renamed_or_mounted_node_is_found(case):
    case.spec["linux"]["devices"][0]["path"] = "/dev/nic"
    assert "RDMAPROXY_DEVICES=mlx5_1" in case.rewritten()["config"]["process"]["env"]
    case.spec["linux"]["devices"] = []
    assert case.rewritten()["config"] == case.spec
    case.spec["mounts"].append(bind("/dev/infiniband", "/dev/infiniband"))
    assert "RDMAPROXY_DEVICES=mlx5_1" in case.rewritten()["config"]["process"]["env"]


def allow_all(spec):
    spec["linux"]["resources"]["devices"].append({"allow": True, "access": "rwm"})


def add_sys_admin(spec):
    spec["process"]["capabilities"]["bounding"].append("CAP_SYS_ADMIN")


@pytest.mark.parametrize(
    ("change", "fix", "condition"),
    [
        (allow_all, "drop --privileged", "host_nodes"),
        (
            lambda spec: spec["linux"]["resources"]["devices"].append(
                {"allow": True, "type": "c", "major": 10}
            ),
            "wildcard",
            "host_nodes",
        ),
        (add_sys_admin, "use a user namespace", "capabilities"),
        (lambda spec: spec["linux"]["namespaces"].pop(0), "give it its own", "pid_namespace"),
        (
            lambda spec: spec["linux"]["namespaces"][0].update(path="/proc/1/ns/pid"),
            "give it its own",
            "pid_namespace",
        ),
        (
            lambda spec: spec.update(annotations={"run.oci.seccomp_bpf_data": ""}),
            "remove the annotation",
            "pidfd_getfd",
        ),
    ],
)
def test_a_breach_is_refused_with_its_fix_unless_it_is_waived(case, change, fix, condition):
    change(case.spec)
    said = case.refusal()
    assert fix in said and f"{condition}: " in said
    line = said.split("`")[-2]
    case.policy = 'waive = ["sysfs_mounts"]'
    assert fix in case.refusal()
    for case.policy in (line, 'isolation = "best-effort"'):
        assert fix in case.rewritten()["notes"][0]


def test_a_privileged_container_passes_through_on_request(case):
    case.settings = 'privileged = "pass-through"'
    allow_all(case.spec)
    assert "drop --privileged" in case.refusal()
    add_sys_admin(case.spec)
    assert case.rewritten()["mode"] == "untouched"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda spec: spec["linux"]["devices"][0].update(minor=250), "231:250, which no RDMA device"),
        (lambda spec: spec["linux"]["devices"][0].update(minor="193"), "malformed at linux.devices[0]"),
        (
            lambda spec: spec["linux"]["devices"][0].update(path="/dev/infiniband/umad0", minor=0),
            "add a /dev/inf",
        ),
        (lambda spec: spec.update(Linux=spec.pop("linux")), 'write the key "Linux" as "linux"'),
        (lambda spec: spec.update(mounts=3), "malformed at mounts"),
        (lambda spec: spec.update(hooks=[]), "malformed"),
        (lambda spec: spec.pop("root"), "no root.path"),
        (lambda spec: spec["linux"].update(seccomp=[]), "no defaultAction"),
        (lambda spec: spec["linux"]["namespaces"].pop(1), "no mount namespace"),
        (lambda spec: spec.update(annotations={"rdmaproxy.io/netdevs": "eth0"}), "`netdevs` under [allow]"),
    ],
)
def test_a_wrong_spec_gets_a_clear_error(case, change, message):
    change(case.spec)
    assert message in case.refusal()


@pytest.mark.parametrize("text", ['{"linux": {', "[]", "", "[" * 100_000], ids=len)
def test_a_malformed_bundle_is_left_as_it_was(case, text):
    bundle = case.directory / "bundle"
    (bundle / "config.json").write_text(text)
    result = run(
        "rdmaproxy", "runtime", "--runtime", case.runtime("runc"), "create", "x", check=False, cwd=bundle
    )
    assert (result.status, result.stdout) == (1, "") and "config.json is malformed" in result.stderr
    assert (bundle / "config.json").read_text() == text and len(list(bundle.iterdir())) == 2


@pytest.mark.parametrize(
    ("filler", "message"),
    [
        (lambda: "[" + "0," * 15_000_000 + "0]", "larger than 16 MiB"),
        (lambda: "[" + "0," * 8_000_000 + "0]", "more than 250000 JSON values"),
        (lambda: "[" + "[0]," * 124_000 + '"' + ',\\"[' * 3_500_000 + '"]', None),
    ],
    ids=["bytes", "values", "both-just-within"],
)
def test_a_huge_spec_is_refused_or_read_in_a_gigabyte(case, filler, message):
    (case.directory / "huge.json").write_text(json.dumps(case.spec)[:-1] + f', "future": {filler()}}}')
    options = ["--runtime", case.runtime("runc"), "--sysfs-root", case.root, case.directory / "huge.json"]
    limited = ["sh", "-c", 'ulimit -v 1000000; exec "$@" >/dev/null', "-"]
    result = run(*limited, "rdmaproxy", "oci", "rewrite", *options, check=False)
    assert result.status == (1 if message else 0) and (message or "") in result.stderr


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_spec_may_have_a_byte_order_mark(case, encoding):
    (case.directory / "saved.json").write_text(json.dumps(case.spec), encoding)
    options = ["--runtime", case.runtime("runc"), "--sysfs-root", case.root, case.directory / "saved.json"]
    assert json.loads(run("rdmaproxy", "oci", "rewrite", *options).stdout)["mode"] == "proxy"


def test_other_commands_reach_the_runtime_as_they_came(case):
    link = case.directory / "rdmaproxy-crun"
    link.symlink_to(shutil.which("rdmaproxy"))
    path = {"PATH": case.runtime("crun").parent}
    for line in ("--version", "--root /r --debug exec -t x ls --policy -h -- y", "delete --force x"):
        assert run(link, *line.split(), env=path).stdout == line + "\n"


def test_a_profile_loses_only_what_a_container_must_not_call(tmp_path):
    def printed(*words):
        profile = json.loads(run("rdmaproxy", "oci", "seccomp", *words).stdout)
        return profile | {"syscalls": sorted(profile["syscalls"], key=json.dumps)}

    profile = json.loads(PROFILE.read_text())
    assert "pidfd_getfd" not in PROFILE.read_text()
    is_shipped = all(rule in printed()["syscalls"] for rule in profile["syscalls"])
    # Only a kernel without mseal gets the rules that take its place unasked.
    has_mseal = ctypes.CDLL(None).syscall(462, *[ctypes.c_long(0)] * 3) == 0
    assert is_shipped == has_mseal == (printed() != printed("--without-mseal"))
    profile["syscalls"][0]["names"] += ["pidfd_getfd", "remap_file_pages", "io_uring_setup"]
    (tmp_path / "base.json").write_text(json.dumps(profile))
    assert printed(tmp_path / "base.json") == printed()
