# shellcheck shell=bash
# rdma-core ships its Python tests as documentation, partly compressed. Minimal
# systems leave documentation out, so the package is unpacked here instead.

unpack_suite() {
    apt_unpack python3-pyverbs "$1/package"
    mv "$1/package/usr/share/doc/rdma-core/tests" "$1/"
    rm -r "$1/package"
    find "$1/tests" -name '*.gz' -exec gunzip {} +
    /usr/bin/python3 -m compileall -q "$1/tests"
}

suite=$CACHE/rdma-core-suite-$(dpkg-query -W python3-pyverbs | digest)
cached "$suite" unpack_suite
ln -sfn "$suite/tests" "$OUT/tests"
