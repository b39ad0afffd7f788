"""Real machines' topologies read the same through the view, and `topology` and `snapshot` work on them."""

import contextlib
import json
import os
import re
import signal
from pathlib import Path

import pytest
from pci_trees import from_hwloc, from_nccl, write_tree

from harness import run, shared_dir, start
from harness.inspection import write_policy

# What each capture is known to hold, so that two empty reports cannot pass for equal ones.
CAPTURES = {
    "hwloc-dcs8000z-mlx4": {"functions": 137, "numa_nodes": 2, "devices": 1},
    "hwloc-8ve-switches": {"functions": 28, "numa_nodes": 2, "devices": 0},
    "hwloc-power9-v100-numa": {"functions": 0, "numa_nodes": 8, "devices": 0},
    "gpud-h100-mlx5": {"functions": 0, "numa_nodes": 0, "devices": 9},
    "prometheus-procfs": {"functions": 3, "numa_nodes": 0, "devices": 3},
}
MACHINES = {
    "p5": (from_hwloc, "hwloc-xml/aws-p5.48xl-topo.xml"),
    "lassen": (from_hwloc, "hwloc-xml/llnl-coral-lassen.xml"),
    "oci": (from_nccl, "nccl-xml/oci-H100-topology.xml"),
}


@contextlib.contextmanager
def mounted(directory, root, *devices, stable_names=False):
    directory.mkdir()
    options = [word for device in devices for word in ("--device", device)]
    if stable_names:
        options += ["--policy", write_policy(directory.parent, "stable_names = true")]
    server = start("rdmaproxy", "mount", directory, "--sysfs-root", root, "--sysfs-only", *options)
    try:
        server.wait_for(lambda: os.path.ismount(directory / "sys"), "the view")
        yield directory
    finally:
        server.signal(signal.SIGTERM)
        server.wait(check=False)


def unpack(archive, directory):
    directory.mkdir()
    run("tar", "-xf", archive, "-C", directory)
    return directory


def load_machine(name):
    read, path = MACHINES[name]
    return read(shared_dir(f"topologies/{path}"))


def lstopo(root, *options):
    environment = {
        "HWLOC_FSROOT": root,
        "HWLOC_COMPONENTS": "linux,stop",
        "HWLOC_KEEP_NVIDIA_GPU_NUMA_NODES": 1,
    }
    return run(
        "lstopo-no-graphics", "--whole-io", "--disallowed", *options, env=environment, check=False
    ).stdout


def lspci(root):
    return run(
        "lspci", "-A", "linux-sysfs", "-O", f"sysfs.path={root}/sys/bus/pci", "-nD", check=False
    ).stdout


def topology(root, *options):
    return run("rdmaproxy", "topology", "--sysfs-root", root, *options).stdout


@pytest.mark.parametrize("name", CAPTURES)
def test_lstopo_and_lspci_report_the_same_through_the_view(name, tmp_path):
    capture = unpack(shared_dir(f"topologies/sysfs/{name}.tar.gz"), tmp_path / "capture")
    with mounted(tmp_path / "view", capture) as view:
        (view / "proc").symlink_to(capture / "proc")
        places, functions = lstopo(view, "-v"), lspci(view)
        devices = list(view.glob("sys/class/infiniband/*"))
    assert places == lstopo(capture, "-v")
    assert functions == lspci(capture)
    assert CAPTURES[name] == {
        "functions": len(functions.splitlines()),
        "numa_nodes": len(re.findall(r"NUMANode\S* L#\d+ \(", places)),
        "devices": len(devices),
    }


def nccl_link(directory):
    ends = [end for end in (directory, directory.parent) if (end / "max_link_speed").exists()]
    speed = min(float((end / "max_link_speed").read_text().split()[0]) for end in ends)
    return speed, min(int((end / "max_link_width").read_text()) for end in ends)


def nccl_walk(sys, address):
    """The function and each switch above it, with their links, then the NUMA node and its CPUs."""
    chain = []
    while re.fullmatch(r"\w{4}:\w\w:\w\w\.\w", address):
        directory = (sys / f"class/pci_bus/{address[:7]}/../../{address}").resolve(strict=True)
        chain.append((address, int((directory / "class").read_text(), 16), nccl_link(directory)))
        address = directory.parent.parent.name
    node = int((directory / "numa_node").read_text())
    return chain, node, int((sys / f"devices/system/node/node{node}/cpumap").read_text(), 16)


def nccl_address(sys, nic):
    """NCCL merges the ports and VFs of a NIC into function 00.0, which must then be on PCI."""
    merged = Path(str((sys / "class/infiniband" / nic / "device").resolve(strict=True))[:-4] + "00.0")
    assert (merged / "subsystem").resolve(strict=True).name == "pci"
    return merged.name


def described_walk(function):
    """What `nccl_walk` must find, from the machine's description alone."""
    chain, node = [], function.node
    while function:
        port = function.parent
        chain.append(
            (function.address, function.pci_class, tuple(map(min, function.link, (port or function).link)))
        )
        function = port and port.parent
    return chain, node, 1 << node


@pytest.mark.parametrize(
    "machine, grant, nic_count, gpu_count",
    [
        ("p5", "all", 33, 8),
        ("p5", "vf", 1, 8),
        ("lassen", "all", 5, 4),
        ("lassen", "vf", 1, 4),
        ("lassen", "mlx5_3", 1, 4),
        ("oci", "all", 17, 8),
        ("oci", "vf", 1, 8),
        ("oci", "mlx5_10", 1, 8),
    ],
)
def test_nccl_walk_finds_the_same_chain_links_and_node(machine, grant, nic_count, gpu_count, tmp_path):
    functions = load_machine(machine)
    functions.append(next(function for function in functions if function.nics).sibling("04.3", "vf"))
    write_tree(tmp_path, functions)
    at = {function.address: function for function in functions}
    of_nic = {nic: function for function in functions for nic in function.nics}
    gpus = [function for function in functions if function.is_gpu]
    assert grant == "all" or not of_nic[grant].address.endswith("00.0")

    with mounted(tmp_path / "view", tmp_path, *([] if grant == "all" else [grant])) as view:
        sys = view / "sys"
        nics = os.listdir(sys / "class/infiniband")
        assert (len(nics), len(gpus)) == (nic_count, gpu_count)
        for nic in nics:
            assert nccl_walk(sys, nccl_address(sys, nic)) == described_walk(at[f"{of_nic[nic].bus}:00.0"]), (
                nic
            )
        for gpu in gpus:
            assert nccl_walk(sys, gpu.address) == described_walk(gpu), gpu.address


@pytest.mark.parametrize(
    "machine, nic, distances",
    [
        ("p5", "rdmap79s0", "PIX PHB PHB PHB SYS SYS SYS SYS"),
        ("lassen", "mlx5_2", "SYS SYS PHB PHB"),
        ("oci", "mlx5_4", "PHB PIX PHB PHB SYS SYS SYS SYS"),
    ],
)
def test_topology_gives_nccl_distances_as_text_json_and_picture(machine, nic, distances, tmp_path):
    write_tree(tmp_path, load_machine(machine))
    assert [nic, *distances.split()] in [line.split() for line in topology(tmp_path).splitlines()]

    report = json.loads(topology(tmp_path, "--json"))
    assert report["version"] == 1
    assert (
        next(found for found in report["nics"] if found["name"] == nic)["gpu_distances"] == distances.split()
    )

    (tmp_path / "picture.dot").write_text(topology(tmp_path, "--dot"))
    picture = run("dot", "-Tsvg", tmp_path / "picture.dot").stdout
    for part in report["nics"] + report["gpus"]:
        assert f">{part['name']}</text>" in picture


@pytest.mark.parametrize(
    "machine, driver, prefix, step", [("p5", "efa", "efa_", 1), ("oci", "mlx5_core", "mlx5_", -3)]
)
def test_stable_names_follow_pci_order(machine, driver, prefix, step, tmp_path):
    functions = load_machine(machine)
    write_tree(tmp_path, functions)
    granted = [function for function in functions if function.nics][::step]
    for function in granted:
        (tmp_path / "sys" / function.directory / "driver").symlink_to(driver)
    in_order = sorted(granted, key=lambda function: function.address)
    expected = {f"{prefix}{number}": function.address for number, function in enumerate(in_order)}
    assert len(expected) == {"p5": 32, "oci": 6}[machine]

    names = [function.nics[0] for function in granted]
    with mounted(tmp_path / "view", tmp_path, *names, stable_names=True) as view:
        devices = (view / "sys/class/infiniband").iterdir()
        assert {device.name: (device / "device").resolve(strict=True).name for device in devices} == expected
        assert {nic["name"] for nic in json.loads(topology(view, "--json"))["nics"]} == set(expected)


def test_a_bond_gets_a_stable_name_like_the_others(tmp_path):
    """This capture has no PCI functions, so the host's names give the order."""
    capture = unpack(shared_dir("topologies/sysfs/gpud-h100-mlx5.tar.gz"), tmp_path / "capture")
    with mounted(tmp_path / "view", capture, "mlx5_bond_0", "mlx5_4", stable_names=True) as view:
        devices = (view / "sys/class/infiniband").iterdir()
        layers = {device.name: (device / "ports/1/link_layer").read_text().strip() for device in devices}
    assert layers == {"mlx5_0": "InfiniBand", "mlx5_1": "Ethernet"}


def test_snapshot_of_a_real_machine_keeps_its_topology_and_drops_its_guid(tmp_path):
    original = shared_dir("topologies/sysfs/hwloc-dcs8000z-mlx4.tar.gz")
    capture = unpack(original, tmp_path / "capture")
    run("rdmaproxy", "snapshot", tmp_path / "snapshot.tar.gz", "--sysfs-root", capture)
    snapshot = unpack(tmp_path / "snapshot.tar.gz", tmp_path / "snapshot")
    assert topology(tmp_path / "snapshot.tar.gz") == topology(snapshot) == topology(original)
    assert lspci(snapshot) == lspci(capture)
    bridges = [re.findall(r"\w*Bridge|PCI \S+|NUMANode L#\d", lstopo(root)) for root in (snapshot, capture)]
    assert bridges[0] == bridges[1] != []
    guid = (capture / "sys/class/infiniband/mlx4_0/node_guid").read_text().strip()
    assert run("grep", "-r", guid[-9:], snapshot, check=False).status == 1


def test_snapshot_of_this_machine_reads_back_and_overwrites_nothing(tmp_path):
    run("rdmaproxy", "snapshot", cwd=tmp_path)
    archive = tmp_path / "rdmaproxy-snapshot.tar.gz"
    assert topology(archive) == run("rdmaproxy", "topology").stdout
    written = archive.read_bytes()
    again = run("rdmaproxy", "snapshot", archive, check=False)
    assert again.status != 0 and "exists: remove it, or name another file" in again.stderr
    assert archive.read_bytes() == written
