# shellcheck shell=bash
# Builds newer_calls.c against conda-forge's rdma-core.

if [[ -d $TARGET/conda/rdma-core ]]; then
    prefix=$(realpath "$TARGET/conda/rdma-core")
    gcc -O1 -Wall -Wextra -D_GNU_SOURCE -I "$prefix/include" -L "$prefix/lib" "-Wl,-rpath,$prefix/lib" \
        -o "$OUT/newer_calls" "$ROOT/tests/programs/rdma-core-65/newer_calls.c" -libverbs -lmlx5 -lefa
fi
