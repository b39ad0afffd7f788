# shellcheck shell=bash
# NVIDIA's released build of NCCL, from its wheel. Its licence keeps it out of this repository and its packages.
. "$ROOT/scripts/lib/needs.sh"

# tests/programs/nccl.h declares this version's interface to its transports.
version=2.30.7

fetch_nccl() {
    need_python
    retry quietly "$VENV/bin/pip" install --no-deps --only-binary :all: --target "$1" "nvidia-nccl-cu12==$version"
    chmod -R a+rX "$1"
}

cached "$CACHE/nccl-$version" fetch_nccl
ln -sfn "$CACHE/nccl-$version/nvidia/nccl/lib/libnccl.so.2" "$OUT/libnccl.so.2"
