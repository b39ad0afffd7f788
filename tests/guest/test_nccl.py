"""The released NCCL between two grants, each of one emulated ConnectX. With no GPU, no collective runs."""

import functools
import re

import pytest

from harness import bare, nccl, proxied, run, wait_until
from harness.cards import CONNECTX, packets
from harness.inspection import answers, notices, refusals, write_policy

pytestmark = [pytest.mark.machine("connectx"), pytest.mark.needs("nccl")]

# The sum of the sizes that nccl_transport sends.
ALL_SIZES = "1157025 bytes"
# The values of NCCL_GIN_TYPE.
GIN_UNSET, GIN_PROXY, GIN_GDAKI = "-1", "2", "3"
# Without the proxy, NCCL has to be told which card to use.
ON_BARE_CARDS = [functools.partial(bare, "env", f"NCCL_IB_HCA={card}") for card in CONNECTX]


def launches(grant):
    return ON_BARE_CARDS if grant.way == "bare" else [grant(card) for card in CONNECTX]


def assert_no_refusal(grant):
    """The grants of an earlier test may still be ending."""
    expected = [[]] * (0 if grant.way == "bare" else len(CONNECTX))
    wait_until(lambda: len(refusals()) == len(expected), "other grants to end")
    assert refusals() == expected


def test_the_transport_moves_checked_data(grant):
    kinds = ["host"] if grant.way == "runsc" else ["host", "dma-buf"]
    received = packets(CONNECTX[0], "rcv")
    roles = zip(launches(grant), ["receive", "send"], strict=True)
    ends = nccl.transfer(*(nccl.command(launch, "nccl_transport", role, *kinds) for launch, role in roles))
    assert_no_refusal(grant)
    nccl.finish(ends)
    assert packets(CONNECTX[0], "rcv") - received >= 7 * len(kinds)
    for card, end in zip(CONNECTX, ends, strict=True):
        said = answers(end.stdout)
        assert said["device 0"].startswith(f"{card} port 1 at /sys/devices/pci") and "device 1" not in said
        assert said["dma-buf 0"] == ("yes" if "dma-buf" in kinds else "no")
        assert [said[kind] for kind in kinds] == [ALL_SIZES] * len(kinds)
        assert len(notices(end)) == ("through host memory" in end.stderr) == (grant.way == "runsc")


def init_ranks(launches, **variables):
    return nccl.init_ranks(launches, PRINT_XML=1, NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="INIT", **variables)


def findings(ranks):
    """Ends the ranks, and returns what they found and chose."""
    nccl.finish(ranks)
    output = "".join(rank.stdout for rank in ranks)
    return {
        "devices": re.findall(r"NET/IB : Using (.*?);", output),
        # A host's hash includes that of the communicator, which is random.
        "topology": re.sub(r'host_hash="\w+"', "", re.search(r"<system .*</system>", output, re.S)[0]),
        "graph": re.search(r"<graphs .*</graphs>", output, re.S)[0],
        "connections": sorted(re.findall(r"Channel \S+ : .* via .*", output)),
        "GIN": re.findall(r"GIN/Plugin: Assigned plugin .* type (\d)", output),
    }


@functools.cache
def findings_on_bare_cards(**variables):
    return findings(init_ranks(ON_BARE_CARDS, **variables))


def test_a_communicator_is_made_as_on_the_bare_cards(grant):
    has_dma_buf = grant.way != "runsc"
    expected = findings_on_bare_cards(**({} if has_dma_buf else {"NO_DMA_BUF": 1}))
    assert [re.findall(r"mlx5_\d", each) for each in expected["devices"]] == [[card] for card in CONNECTX]
    assert f'<pci busid="{nccl.gpu_address()}"' in expected["topology"] and "<net dev=" in expected["graph"]
    # The GPU and the card share a PCIe switch. Without GPUDirect the data takes a detour through the CPU.
    assert ('typeinter="PIX"' in expected["graph"]) == has_dma_buf
    routes = {line.partition(" via ")[2] for line in expected["connections"]}
    assert routes == {"NET/IB/0/GDRDMA" if has_dma_buf else "NET/IB/0"}
    assert expected["GIN"] == [GIN_GDAKI] * 2 * has_dma_buf
    if grant.way != "bare":
        ranks = init_ranks(launches(grant))
        assert_no_refusal(grant)
        assert findings(ranks) == expected | {"GIN": [GIN_PROXY] * 2 * has_dma_buf}


def gin_type(launch, **variables):
    return run(*nccl.command(launch, "nccl_transport", "gin-type", **variables)).stdout.strip()


def test_without_devx_gin_defaults_to_the_backend_that_needs_none(grant):
    launch = grant(CONNECTX[0])
    if grant.way in ("runc", "runsc"):
        # CDI and the device plugin give a container the same mounts, and not these variables.
        launch = functools.partial(launch, "env", "-u", "LD_PRELOAD", "-u", "RDMAPROXY_DEVICES")
    assert gin_type(launch) == (GIN_UNSET if grant.way == "bare" else GIN_PROXY)


def test_the_users_own_gin_type_is_kept_and_with_devx_none_is_set(tmp_path):
    configuration = tmp_path / "nccl.conf"
    configuration.write_text(f"NCCL_GIN_TYPE={GIN_GDAKI}\n")
    assert gin_type(proxied, NCCL_GIN_TYPE=GIN_GDAKI) == GIN_GDAKI
    assert gin_type(proxied, NCCL_CONF_FILE=configuration) == GIN_GDAKI
    policy = write_policy(tmp_path, "[features]\ndevx = true\n")
    assert gin_type(functools.partial(proxied, policy=policy)) == GIN_UNSET


def test_a_program_with_nccl_built_in_gets_the_same_default():
    assert run("built_in_nccl").stdout == "unset\n"
    assert run(*proxied("built_in_nccl")).stdout == f"{GIN_PROXY}\n"


@pytest.mark.parametrize(("module", "warnings"), [("x86_64 Kernel Module", 1), ("Open Kernel Module", 0)])
def test_a_host_whose_gpus_export_no_dma_buf_says_so(module, warnings):
    def on_such_a_host(*command):
        version = f"NVRM version: NVIDIA UNIX {module}  570.86.15"
        script = f"mount -t tmpfs none /proc/driver && mkdir /proc/driver/nvidia && echo '{version}'"
        script += ' >/proc/driver/nvidia/version && exec "$@"'
        return ["unshare", "--mount", "sh", "-c", script, "sh", *proxied(*command, devices=CONNECTX[:1])]

    # The programs' standard error is kept apart from the worker's log. The sender has no peer, and fails.
    programs = "exec 2>&1; ibv_devinfo; echo NCCL:; nccl_transport send"
    result = run(*nccl.command(on_such_a_host, "sh", "-c", programs), check=False)
    without_gpu, _, with_gpu = result.stdout.partition("NCCL:")
    assert "PORT_ACTIVE" in without_gpu and "device 0" in with_gpu
    counts = [
        text.count("install NVIDIA's open kernel module") for text in (result.stderr, with_gpu, without_gpu)
    ]
    assert counts == [warnings, warnings, 0]
