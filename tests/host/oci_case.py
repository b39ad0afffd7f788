"""A made-up host, a spec, and what `rdmaproxy oci rewrite` makes of the two."""

import json
import os

from harness import run
from harness.containers import base_spec, fake_runtime, list_device

FUNCTION = "sys/devices/pci0000:00/0000:00:0{}.0"


class Case:
    """A host with mlx5_0 and mlx5_1, and a spec that lists the second."""

    def __init__(self, directory):
        self.directory, self.root = directory, directory / "host"
        self.write("sys/class/infiniband_verbs/abi_version", "6")
        self.write("sys/class/misc/rdma_cm/dev", "10:121")
        for number in (0, 1):
            self.add_device(number, FUNCTION.format(number + 1))
        self.spec = base_spec(["true"])
        list_device(self.spec, "/dev/infiniband/uverbs1", 231, 193)
        (directory / "bundle/rootfs").mkdir(parents=True)
        self.settings, self.policy = "", ""
        # The runtime's global flags.
        self.flags = []

    def write(self, path, text):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_text(text + "\n")

    def link(self, path, target):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / target).mkdir(parents=True, exist_ok=True)
        (self.root / path).unlink(missing_ok=True)
        (self.root / path).symlink_to(os.path.relpath(self.root / target, (self.root / path).parent))

    def add_device(self, number, parent):
        name, node = f"mlx5_{number}", f"uverbs{number}"
        self.write(f"{parent}/infiniband/{name}/ports/1/gids/0", "fe80:0000:0000:0000:0000:0000:0000:0001")
        self.write(f"{parent}/infiniband_verbs/{node}/dev", f"231:{192 + number}")
        self.write(f"{parent}/infiniband_verbs/{node}/ibdev", name)
        self.write(f"dev/infiniband/{node}", "")
        self.link(f"sys/class/infiniband/{name}", f"{parent}/infiniband/{name}")
        self.link(f"sys/class/infiniband_verbs/{node}", f"{parent}/infiniband_verbs/{node}")
        if "pci" in parent:
            self.link(f"{parent}/infiniband/{name}/device", parent)
            self.link(f"{parent}/driver", "sys/bus/pci/drivers/mlx5_core")

    def runtime(self, kind):
        return fake_runtime(self.directory, kind)

    def attempt(self, kind):
        files = {"bundle/config.json": json.dumps(self.spec), "s.toml": self.settings, "p.toml": self.policy}
        for name, text in files.items():
            (self.directory / name).write_text(text)
        options = ["--runtime", self.runtime(kind), "--sysfs-root", self.root, "--settings", "s.toml"]
        command = ["rdmaproxy", "oci", "rewrite", *options, "--policy", "p.toml", "bundle", "--", *self.flags]
        return run(*command, check=False, cwd=self.directory)

    def rewritten(self, kind="runc"):
        result = self.attempt(kind)
        assert result.status == 0, result
        return json.loads(result.stdout)

    def refusal(self, kind="runc"):
        result = self.attempt(kind)
        assert result.status == 1 and not result.stdout, result
        return result.stderr


def destinations(config):
    return [mount["destination"] for mount in config["mounts"]]
