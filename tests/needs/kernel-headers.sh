# shellcheck shell=bash
# What the schemas are held against: the newest packaged uapi headers, which come with the Zig toolchain,
# and the source of the guest's kernel, for the declarations of the methods and the firmware interface.
. "$ROOT/scripts/lib/needs.sh"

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

fetch_source() {
    apt_unpack linux-source-6.12 "$1"
    xz -dcT0 "$1"/usr/src/linux-source-6.12.tar.xz | tar -x -C "$1" --strip-components=1 --wildcards \
        '*/drivers/infiniband' '*/include/uapi/rdma' '*/include/linux/mlx5'
    rm -rf "${1:?}/usr"
}

cached "$CACHE/uapi-of-zig-$zig" fetch_newest
ln -sfn "$CACHE/uapi-of-zig-$zig" "$OUT/newest"

locked apt apt_update
if [[ -e $CACHE/linux-source-6.12/.complete ]] || apt-cache show linux-source-6.12 >/dev/null 2>&1; then
    cached "$CACHE/linux-source-6.12" fetch_source
    ln -sfn "$CACHE/linux-source-6.12" "$OUT/source"
fi
