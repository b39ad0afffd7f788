# shellcheck shell=bash
# NVIDIA's NIXL, from its wheel, which has its own UCX. The benchmark uses only its bindings, which need no other package.
. "$ROOT/scripts/lib/needs.sh"

version=1.5.1

fetch_nixl() {
    need_python
    retry quietly "$VENV/bin/pip" install --no-deps --only-binary :all: --target "$1" "nixl-cu12==$version"
    chmod -R a+rX "$1"
}

cached "$CACHE/nixl-$version" fetch_nixl
ln -sfn "$CACHE/nixl-$version" "$OUT/packages"
