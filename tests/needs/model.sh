# shellcheck shell=bash
# The model's clients, built against the distribution's rdma-core and against conda-forge's.

compile() {
    local client
    mkdir -p "$OUT/$1"
    for client in mlx5 devx efa; do
        gcc -O1 -Wall -Wextra -D_GNU_SOURCE -I "$ROOT/tests/programs" "${@:2}" -o "$OUT/$1/$client" \
            "$ROOT/tests/model/clients/$client.c" -libverbs -lmlx5 -lefa -lpthread
    done
}

compile system
conda=$TARGET/conda/rdma-core
if [[ -d $conda ]]; then
    conda=$(realpath "$conda")
    compile conda -DNEWEST -I "$conda/include" -L "$conda/lib" "-Wl,-rpath,$conda/lib"
fi
