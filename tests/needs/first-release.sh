# shellcheck shell=bash
# The first release's program and default policy, built from this repository's history.

commit=6830ffc

build_release() {
    local source=$TARGET/first-release
    git -C "$ROOT" cat-file -e "$commit^{commit}" || die "this clone lacks $commit: run 'git fetch --unshallow'"
    say "building $commit (once)"
    mkdir -p "$source" "$1"
    git -C "$ROOT" archive "$commit" | tar -x -C "$source"
    (cd "$source" && CARGO_INCREMENTAL=0 quietly cargo build --locked --target-dir target -p rdmaproxy --bin rdmaproxy)
    cp "$source/target/debug/rdmaproxy" "$source/packaging/policy.toml" "$1/"
    git -C "$ROOT" show "$commit:packaging/seccomp/rdmaproxy.json" >"$1/seccomp.json"
    rm -rf "$source"
}

cached "$CACHE/release-$commit" build_release
ln -sfn "$CACHE/release-$commit" "$OUT/files"
