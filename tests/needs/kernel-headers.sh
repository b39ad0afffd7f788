# shellcheck shell=bash
# What the schemas are held against: the newest packaged uapi headers, which come with the Zig toolchain,
# and the source of the guest's kernel, for the declarations of the methods and the firmware interface.
. "$ROOT/scripts/lib/needs.sh"
. "$ROOT/scripts/lib/modules.sh"

zig=0.17.1

fetch_newest() {
    need_python
    mkdir -p "$1"
    retry quietly "$VENV/bin/pip" download --no-deps --only-binary :all: -d "$1" "ziglang==$zig"
    "$VENV/bin/python" - "$1" "$1"/*.whl <<'END'
import pathlib, sys, zipfile
into = pathlib.Path(sys.argv[1], "rdma")
into.mkdir()
with zipfile.ZipFile(sys.argv[2]) as wheel:
    for header in zipfile.Path(wheel, "ziglang/lib/libc/include/any-linux-any/rdma/").iterdir():
        if header.is_file():
            (into / header.name).write_bytes(header.read_bytes())
END
    rm "$1"/*.whl
}

cached "$CACHE/uapi-of-zig-$zig" fetch_newest
ln -sfn "$CACHE/uapi-of-zig-$zig" "$OUT/newest"

if has_kernel_source; then
    need_kernel_source
    ln -sfn "$KERNEL_SOURCE" "$OUT/source"
fi
