"""Each guest is what the other tests take it for."""

import ctypes
import os
from pathlib import Path

import pytest

from harness import bare, pingpong

SYS_MSEAL = 462


def has_mseal():
    return ctypes.CDLL(None).syscall(SYS_MSEAL, *[ctypes.c_long(0)] * 3) == 0


def test_default_kernel_has_cuse_and_mseal():
    assert Path("/dev/cuse").is_char_device()
    assert has_mseal()


def test_both_cpus_run():
    assert Path("/sys/devices/system/cpu/online").read_text() == "0-1\n"


def test_a_memory_cgroup_exists_before_any_container_makes_one():
    assert Path("/sys/fs/cgroup/first-memory-cgroup/memory.current").exists()


def test_further_devices_carry_traffic(add_rxe):
    pingpong(bare, bare, device=add_rxe().name, rounds=5)


@pytest.mark.kernel("6.1")
def test_old_kernel_lacks_mseal():
    assert not has_mseal()


@pytest.mark.machine("numa")
def test_numa_machine_has_its_nic_on_node_1():
    assert Path("/sys/class/net/eth0/device/numa_node").read_text() == "1\n"
    assert os.listdir("/sys/class/infiniband") == ["rxe0"]
