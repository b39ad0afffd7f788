# shellcheck shell=bash
# A copy of Debian's pyverbs that loads with conda-forge's libibverbs, which comes without one. pyverbs imports one
# private function, ibv_query_gid_type. That has not changed, but the name of the private symbol version has.

library=$TARGET/conda/rdma-core/lib/libibverbs.so.1
if [[ -e $library ]]; then
    rm -rf "$OUT/pyverbs"
    cp -r /usr/lib/python3/dist-packages/pyverbs "$OUT/"
    /usr/bin/python3 - "$library" "$OUT"/pyverbs/device.*.so <<'END'
import pathlib, re, sys

def elf_hash(name):
    value = 0
    for byte in name:
        value = (value << 4) + byte
        value = (value ^ (value >> 24 & 0xF0)) & 0x0FFFFFFF
    return value.to_bytes(4, "little")

library, module = map(pathlib.Path, sys.argv[1:])
code = module.read_bytes()
old, new = (re.search(rb"IBVERBS_PRIVATE_\d\d", file).group() for file in (code, library.read_bytes()))
assert code.count(elf_hash(old)) == 1
module.write_bytes(code.replace(old, new).replace(elf_hash(old), elf_hash(new)))
END
fi
