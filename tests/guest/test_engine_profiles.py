"""podman's default seccomp profile, once rdmaproxy has edited it, in podman's default runtime."""

import shutil

import pytest

from harness import run
from harness.containers import Podman

# Prints the errno of a socket for RDMA netlink, and of one for IP.
PROBE = """perl -e 'for (16, 2) { $! = 0; syscall(41, $_, 2, $_ == 16 ? 20 : 0); print $!+0, " " }'"""


@pytest.mark.needs("podman")
def test_crun_loads_podmans_profile(leaves_nothing, tmp_path, tmp_path_factory):
    # podman takes only a short path.
    podman = Podman(tmp_path_factory.mktemp("crun"))
    wrapper, edited = tmp_path / "rdmaproxy-crun", tmp_path / "edited.json"
    wrapper.symlink_to(shutil.which("rdmaproxy"))
    edited.write_text(run("rdmaproxy", "oci", "seccomp", podman.default_profile).stdout)
    run("rdmaproxy", "grant", "create", "job")
    try:
        for runtime, device, profile in [
            (wrapper, "/dev/infiniband/uverbs0", podman.default_profile),
            ("crun", "rdmaproxy.io/grant=job", edited),
        ]:
            options = ["--device", device, f"--security-opt=seccomp={profile}"]
            said = run(*podman.run(runtime, options, "sh", "-c", f"{PROBE}; ibv_devinfo")).stdout
            assert said.startswith("38 0 hca_id:\trxe0")
    finally:
        run("rdmaproxy", "grant", "remove", "job")
