"""UCX's own programs on the emulated ConnectX: Debian's 1.13, and conda-forge's 1.22 on rdma-core 65."""

import re

from .needs import conda_env
from .process import Result, Word, run
from .proxy import Launch

VERSIONS = ("1.13", "1.22")
TRANSPORTS = ("rc_verbs", "rc_mlx5", "ud_verbs", "ud_mlx5", "dc_mlx5")
PERFTEST_PORT = 13337
_ROUNDS, _SIZE = 20, 65536
# The bytes that a client of `perftest` sends.
PERFTEST_BYTES = _ROUNDS * _SIZE


def _program(version: str, name: str) -> Word:
    return conda_env("ucx") / "bin" / name if version == "1.22" else name


def transports(launch: Launch, version: str, card: str) -> tuple[set[str], Result]:
    """The transports that UCX can open on a card, and the result of the command that lists them."""
    result = run(*launch(_program(version, "ucx_info"), "-d"))
    assert "ERROR" not in result.stdout and "failed to open" not in result.stdout, result
    return set(re.findall(rf"Transport: (\w+)\n#\s+Device: {card}:1", result.stdout)), result


def perftest(version: str, transport: str, card: str, *settings: str, server: str = "") -> list[Word]:
    """The command line of a server of tagged messages, or with its address in `server` that of its client."""
    # RC is connected by messages over UD.
    helper = ",ud_verbs" if transport.startswith("rc") else ""
    words: list[Word] = ["env", f"UCX_TLS={transport}{helper}", f"UCX_NET_DEVICES={card}:1", *settings]
    test: list[Word] = [server, "-t", "tag_bw", "-s", _SIZE, "-n", _ROUNDS, "-w", 2] if server else []
    return [*words, _program(version, "ucx_perftest"), *test]


def check_perftest(server: Result, client: Result) -> None:
    assert re.search(rf"Final: +{_ROUNDS} ", client.stdout), client
    assert "ERROR" not in server.stdout + client.stdout, (server, client)
