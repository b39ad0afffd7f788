"""The preload tells UCX that a port is not bonded, and only in a network namespace that has no bond."""

import re

import pytest

from harness import bare, proxied, run
from harness.needs import conda_env


def look(launch, program):
    """Whether UCX looks for a bond in /sys, and the speeds that it finds."""
    command = ["strace", "-f", "-e", "trace=openat", "--seccomp-bpf", program, "-d", "-t", "rc_verbs"]
    result = run(*launch(*command))
    speeds = re.findall(r"bandwidth: .*|num paths: .*", result.stdout)
    assert "Transport: rc_verbs" in result.stdout and speeds
    return "bonding/ad_num_ports" in result.stderr, speeds


@pytest.mark.parametrize("version", ["1.13", "1.22"])
def test_ucx_looks_for_a_bond_only_where_there_is_one(version):
    program = conda_env("ucx") / "bin/ucx_info" if version == "1.22" else "ucx_info"
    looks, speeds = look(bare, program)
    assert looks
    assert look(proxied, program) == (False, speeds)
    run("modprobe", "bonding", "max_bonds=0")
    try:
        assert look(proxied, program) == (False, speeds)
        run("ip", "link", "add", "name", "bond7", "type", "bond")
        assert look(proxied, program) == (True, speeds)
    finally:
        run("modprobe", "-r", "bonding")
