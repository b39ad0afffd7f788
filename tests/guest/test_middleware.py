"""UCX, libfabric, Open MPI and Gloo behind the proxy."""

import re

import pytest

from harness import listening, pair, proxied, run, start, traffic

pytestmark = pytest.mark.usefixtures("leaves_nothing")

# Also on the bare Soft-RoCE device, UCX's UD hangs and ofi_rxm gets no CQ without the first two.
ENV = {"UCX_UD_VERBS_ETH_DGID_CHECK": "n", "FI_UNIVERSE_SIZE": 4, "UCX_NET_DEVICES": "rxe0:1"}
# 256 KiB, in packets of 1 KiB.
ALLREDUCE_PACKETS = 256


def test_ucx_lists_its_verbs_transports():
    result = run(*proxied("ucx_info", "-d"), env=ENV)
    for transport in ("rc_verbs", "ud_verbs"):
        assert re.search(rf"Transport: {transport}\n#\s+Device: rxe0:1", result.stdout)
    assert "Connection manager: rdmacm" in result.stdout
    assert "ERROR" not in result.stdout + result.stderr


@pytest.mark.parametrize("transport", ["rc_verbs", "ud_verbs"])
def test_ucx_perftest(transport):
    test = [
        "127.0.0.1",
        "-t",
        "am_bw",
        "-x",
        transport,
        "-d",
        "rxe0:1",
        "-D",
        "bcopy",
        "-s",
        512,
        "-n",
        100,
        "-w",
        2,
    ]
    with traffic(100):
        _, client = pair(
            proxied("ucx_perftest"), proxied("ucx_perftest", *test), lambda: listening(13337), ENV
        )
    assert re.search(r"Final: +100 ", client.stdout)
    assert "ERROR" not in client.stdout


@pytest.mark.parametrize(
    ("endpoint", "provider", "domain"),
    [("msg", "verbs", "rxe0"), ("rdm", "verbs;ofi_rxm", "rxe0"), ("dgram", "verbs", "rxe0-dgram")],
    ids=["msg", "rdm", "dgram"],
)
def test_fi_pingpong(endpoint, provider, domain):
    command = ["fi_pingpong", "-p", provider, "-e", endpoint, "-d", domain, "-I", 20, "-S", 512, "-c"]
    with traffic(40):
        server = start(*proxied(*command), env=ENV)
        server.wait_for(lambda: listening(47592), "the server to listen")
        client = run(*proxied(*command, "127.0.0.1"), env=ENV, check=False)
        ends = [server.wait(check=False), client]
    for end in ends:
        assert re.search(r"^512 +20 +=20 ", end.stdout, re.MULTILINE), end
        # rxm can post a receive to a connection that it has just closed (libfabric's issue 11828).
        assert end.status == 0 or (endpoint == "rdm" and "terminated with signal 11" in end.stderr), end


@pytest.mark.parametrize(
    "choice",
    [
        {"pml": "ucx", "pml_ucx_tls": "any", "pml_ucx_devices": "any"},
        {"pml": "cm", "mtl": "ofi", "mtl_ofi_provider_include": "verbs;ofi_rxm"},
    ],
    ids=["ucx", "libfabric"],
)
def test_open_mpi_allreduce(choice):
    env = {f"OMPI_MCA_{name}": value for name, value in {"btl": "self", "osc": "pt2pt", **choice}.items()}
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-np", 2]
    with traffic(ALLREDUCE_PACKETS):
        result = run(
            *proxied(*mpirun, "mpi_allreduce"), env=ENV | env | {"UCX_TLS": "rc_verbs,ud_verbs,self"}
        )
    assert sorted(re.findall(r"rank (\d) of 2 has the sums", result.stdout)) == ["0", "1"]


def test_gloo_allreduce(tmp_path):
    with traffic(ALLREDUCE_PACKETS):
        ranks = [start(*proxied("gloo_allreduce", rank, tmp_path)) for rank in range(2)]
        for rank, process in enumerate(ranks):
            process.wait_for_output(f"rank {rank} of 2 has the sums")
