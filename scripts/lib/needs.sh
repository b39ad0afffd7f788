# shellcheck shell=bash
# Prepares what the files in tests/needs and tests/programs ask for.

# need_names EXTENSION: the names of the files of one kind in tests/needs.
need_names() {
    local file
    for file in "$ROOT"/tests/needs/*."$1"; do basename "$file" ".$1"; done
}

need_all_packages() {
    local names
    mapfile -t names < <(need_names apt)
    need_packages "${names[@]}"
}

# Sets VENV.
need_python() {
    need_packages harness
    VENV=$CACHE/venv-$({ cat "$ROOT/tests/needs/python.txt" && /usr/bin/python3 -V; } | digest)
    cached "$VENV" create_venv
}

create_venv() {
    say "installing pytest, ruff and mypy (once)"
    quietly /usr/bin/python3 -m venv "$1"
    retry quietly "$1/bin/pip" install -r "$ROOT/tests/needs/python.txt"
}

# need_conda [NAME]: links target/conda/NAME to the environment of NAME.conda, or of each such file.
need_conda() {
    local name packages prefix
    mkdir -p "$TARGET/conda"
    for name in ${1:-$(need_names conda)}; do
        mapfile -t packages < <(words "$ROOT/tests/needs/$name.conda")
        prefix=$CACHE/conda/$name-$(digest <<<"${packages[*]}")
        if [[ -e $prefix/.complete ]] || have micromamba; then
            cached "$prefix" create_conda_env "${packages[@]}"
            ln -sfn "$prefix" "$TARGET/conda/$name"
        else
            say "micromamba is not on PATH: tests that need $name from conda-forge CANNOT RUN"
            rm -f "$TARGET/conda/$name"
        fi
    done
}

create_conda_env() {
    say "installing ${*:1:$#-1} from conda-forge (once)"
    retry quietly locked conda micromamba create -y -r "$CACHE/conda/root" -p "${!#}" \
        --override-channels -c conda-forge "${@:1:$#-1}"
}

# need_steps NAME...: runs each tests/needs/NAME.sh.
need_steps() {
    local name
    for name; do
        mkdir -p "$TARGET/needs/$name"
        # shellcheck disable=SC2016 # The inner shell expands these.
        OUT=$TARGET/needs/$name bash -euo pipefail -c '. "$ROOT/scripts/lib/common.sh"; . "$0"' \
            "$ROOT/tests/needs/$name.sh" </dev/null || die "tests/needs/$name.sh failed"
    done
}

# Compiles tests/programs/NAME.c (or .cc) to target/programs/NAME, if it or a header changed.
need_programs() {
    local source program compiler flags
    mkdir -p "$TARGET/programs"
    for source in "$ROOT"/tests/programs/*.{c,cc}; do
        program=$TARGET/programs/$(basename "${source%.*}")
        if [[ -e $program && -z $(find "$source" "$ROOT"/tests/programs/*.h -newer "$program") ]]; then continue; fi
        compiler=$(sed -n 's|^// compiler: ||p' "$source")
        [[ -n $compiler ]] || if [[ $source == *.c ]]; then compiler=gcc; else compiler=g++; fi
        mapfile -t flags < <(sed -n 's|^// flags: ||p' "$source" | words)
        "$compiler" -O1 -g -Wall -Wextra -D_GNU_SOURCE -o "$program" "$source" "${flags[@]}"
    done
}
