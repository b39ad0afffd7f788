"""Builds sysfs trees from descriptions of real machines: hwloc's XML, and NCCL's."""

import os
import re
from dataclasses import dataclass, field, replace
from xml.etree import ElementTree

BRIDGE = 0x060400
# hwloc records a link as GB/s; these are a speed and width that give each figure.
LINKS = {
    "0.000000": (2.5, 1),
    "0.500000": (5.0, 1),
    "1.000000": (5.0, 2),
    "1.969231": (8.0, 2),
    "3.938462": (8.0, 4),
    "7.876923": (8.0, 8),
    "15.753846": (8.0, 16),
    "63.015385": (32.0, 16),
}


@dataclass
class Function:
    address: str
    parent: "Function | None"
    node: int
    link: tuple[float, int]
    pci_class: int = BRIDGE
    # Vendor, device, subsystem vendor and subsystem device.
    ids: tuple[int, ...] = (0x8086, 0x352A, 0, 0)
    nics: list[str] = field(default_factory=list)

    @property
    def bus(self):
        return self.address.rsplit(":", 1)[0]

    @property
    def directory(self):
        return f"{self.parent.directory if self.parent else f'devices/pci{self.bus}'}/{self.address}"

    @property
    def is_gpu(self):
        return self.pci_class >> 8 == 0x0302

    def sibling(self, slot, nic):
        return replace(self, address=f"{self.bus}:{slot}", nics=[nic])


def from_hwloc(path):
    functions = []

    def visit(element, parent, node):
        if (numa := element.find("object[@type='NUMANode']")) is not None:
            node = int(numa.get("os_index"))
        if address := element.get("pci_busid"):
            pci_class, *ids = [int(digits, 16) for digits in re.findall(r"\w{4}", element.get("pci_type"))]
            nics = [device.get("name") for device in element.findall("object[@osdev_type='3']")]
            link = LINKS[element.get("pci_link_speed")]
            parent = Function(address, parent, node, link, pci_class << 8, tuple(ids), nics)
            functions.append(parent)
        for child in element.findall("object"):
            visit(child, parent, node)

    visit(ElementTree.parse(path).getroot(), None, -1)
    return functions


def from_nccl(path):
    """NCCL records no root ports or downstream ports, and a second port under the first one's address."""
    functions = []

    def visit(element, switch, index, node):
        address = element.get("busid")
        domain, bus, _ = (switch.address if switch else address).split(":")
        port_bus = int(bus, 16) + (1 if switch else -1)
        link = float(element.get("link_speed").split()[0]), int(element.get("link_width"))
        port = Function(f"{domain}:{port_bus:02x}:{index:02x}.0", switch, node, link)
        ids = [
            int(element.get(key), 16) for key in ("vendor", "device", "subsystem_vendor", "subsystem_device")
        ]
        nics = [net.get("name") for net in element.findall("nic/net")]
        function = Function(address, port, node, link, int(element.get("class"), 16), tuple(ids), nics[:1])
        functions.extend([port, function, *(function.sibling("00.1", nic) for nic in nics[1:])])
        for number, child in enumerate(element.findall("pci")):
            visit(child, function, number, node)

    for cpu in ElementTree.parse(path).getroot():
        for top in cpu.findall("pci"):
            visit(top, None, 0, int(cpu.get("numaid")))
    return functions


def write_tree(root, functions):
    sys = root / "sys"

    def write(path, value):
        (sys / path).parent.mkdir(parents=True, exist_ok=True)
        (sys / path).write_text(f"{value}\n")

    def link(path, target):
        (sys / path).parent.mkdir(parents=True, exist_ok=True)
        if not (sys / path).is_symlink():
            (sys / path).symlink_to(os.path.relpath(target, os.path.dirname(path)))

    for function in functions:
        here = function.directory
        write(f"{here}/class", f"{function.pci_class:#08x}")
        names = ("vendor", "device", "subsystem_vendor", "subsystem_device")
        for name, value in zip(names, function.ids, strict=True):
            write(f"{here}/{name}", f"{value:#06x}")
        write(f"{here}/max_link_speed", f"{function.link[0]} GT/s PCIe")
        write(f"{here}/max_link_width", function.link[1])
        write(f"{here}/numa_node", function.node)
        write(f"devices/system/node/node{function.node}/cpumap", f"{1 << function.node:08x}")
        link(f"{here}/subsystem", "bus/pci")
        link(f"bus/pci/devices/{function.address}", here)
        bus = f"{os.path.dirname(here)}/pci_bus/{function.bus}"
        (sys / bus).mkdir(parents=True, exist_ok=True)
        link(f"class/pci_bus/{function.bus}", bus)
        for nic in function.nics:
            write(f"{here}/infiniband/{nic}/ports/1/state", "4: ACTIVE")
            link(f"{here}/infiniband/{nic}/device", here)
            link(f"class/infiniband/{nic}", f"{here}/infiniband/{nic}")
