"""The emulated ConnectX's tables, against the kernel's `mlx5_ifc.h`."""

import functools
import math
import re

import pytest

from harness import ROOT, prepared, unavailable

pytestmark = pytest.mark.needs("kernel-headers")

TABLES = ROOT / "tests/cards/src/connectx/ifc.rs"
TABLE = re.compile(r"^    ([a-z]\w*) \{$(.*?)^    \}", re.M | re.S)
FIELD = re.compile(r"(\w+) = (\w+), (\w+);( // reserved)?")
MEMBER = re.compile(r"(?:u8|(?:struct|union)\s+mlx5_ifc_(\w+)_bits)\s+(\w+)((?:\[\w*\])*);")


@functools.cache
def header():
    path = prepared("kernel-headers") / "source/include/linux/mlx5/mlx5_ifc.h"
    if not path.is_file():
        unavailable("this distribution has no linux-source-6.12")
    # Some structs are in the headers that it includes.
    texts = (other.read_text() for other in path.parent.glob("mlx5_ifc*.h"))
    return re.sub(r"/\*.*?\*/", "", "\n".join(texts), flags=re.S)


@functools.cache
def members(name):
    """The offset and width in bits of each member of a struct or union."""
    kind, body = re.search(
        rf"^(struct|union) mlx5_ifc_{name}_bits \{{(.*?)^\}};", header(), re.M | re.S
    ).groups()
    found, offset = {}, 0
    for inner, member, counts in MEMBER.findall(body):
        element = max(map(sum, members(inner).values()), default=0) if inner else 1
        width = element * math.prod(int(count or "0", 0) for count in re.findall(r"\[(\w*)\]", counts))
        found[member.upper()] = offset, width
        offset += width if kind == "struct" else 0
    return found


def test_every_field_is_where_the_kernel_has_it():
    text, checked = TABLES.read_text(), 0
    for table, body in TABLE.findall(text):
        for name, offset, width, reserved in FIELD.findall(body):
            offset, width = int(offset, 0), int(width, 0)
            if reserved:
                gaps = [place for member, place in members(table).items() if member.startswith("RESERVED")]
                assert any(start <= offset <= start + size - width for start, size in gaps), (table, name)
            else:
                start, size = members(table)[name]
                assert offset == start and width in (size, 0), (table, name)
            checked += 1
    assert checked == len(FIELD.findall(text)) > 100


def test_every_opcode_is_the_kernels():
    ours = re.findall(r"^ +(\w+) = (0x\w+);", TABLES.read_text(), re.M)
    kernels = dict(re.findall(r"MLX5_CMD_OP_(\w+)\s*=\s*(0x\w+)", header()))
    assert len(ours) > 40
    for name, value in ours:
        assert int(value, 0) == int(kernels[re.sub("^TO_", "2", name)], 0), name
