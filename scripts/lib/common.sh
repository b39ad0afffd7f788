# shellcheck shell=bash
# What every script shares: paths, messages, locks and Debian packages.

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd -P)
TARGET=$(realpath -m "${CARGO_TARGET_DIR:-$ROOT/target}")
CACHE=$(realpath -m "${XDG_CACHE_HOME:-$HOME/.cache}/rdmaproxy")
export ROOT TARGET CACHE
export PATH=$PATH:/usr/sbin:/sbin:$HOME/.cargo/bin
shopt -s nullglob inherit_errexit
mkdir -p "$CACHE/locks"

say() { printf '==> %s\n' "$*" >&2; }

die() {
    printf '%s: %s\n' "${0##*/}" "$*" >&2
    exit 1
}

have() { command -v "$1" >/dev/null; }

# A short hash of standard input.
digest() { sha256sum | cut -c1-12; }

# The words of files (or of standard input), one a line, without comments.
words() { awk '{ sub(/^\357\273\277/, ""); sub(/#.*/, ""); gsub(/\r/, ""); for (i = 1; i <= NF; i++) print $i }' "$@"; }

as_root() {
    if ((EUID == 0)); then
        "$@"
    else
        have sudo || die "need root to run '$*': install sudo, or run this as root"
        sudo "$@"
    fi
}

# locked NAME CMD...: runs CMD while no other checkout holds the lock NAME.
locked() (
    flock 9
    "${@:2}" 9>&-
) 9>"$CACHE/locks/$1"

# cached DIR CMD...: runs `CMD... DIR` to fill DIR, unless an earlier run completed it.
cached() {
    [[ -e $1/.complete ]] || locked "$(digest <<<"$1")" fill_cache "$@"
}

fill_cache() {
    [[ ! -e $1/.complete ]] || return 0
    rm -rf "$1"
    mkdir -p "$(dirname "$1")"
    "${@:2}" "$1"
    touch "$1/.complete"
}

# quietly CMD...: shows CMD's output only if it fails.
quietly() {
    local output
    output=$("$@" 2>&1 </dev/null) || {
        printf '%s\n' "$output" >&2
        return 1
    }
}

# retry CMD...: for downloads, and for apt while something else holds its lock.
retry() {
    local pause
    for pause in 3 10 30; do
        "$@" && return
        say "trying again in $pause s"
        sleep "$pause"
    done
    "$@"
}

apt_get() {
    as_root env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=600 -o Acquire::Retries=3 "$@"
}

# Refreshes the package lists, at most once in ten minutes.
apt_update() {
    [[ -z $(find "$CACHE/apt-updated" -mmin -10 2>/dev/null) ]] || return 0
    if quietly apt_get update; then
        touch "$CACHE/apt-updated"
    else
        say "could not refresh every package list; going on with what there is"
    fi
}

missing_packages() {
    comm -23 <(printf '%s\n' "$@" | sort -u) \
        <(dpkg-query -W -f '${db:Status-Status} ${Package}\n' | sed -n 's/^installed //p' | sort -u)
}

# apt_install PACKAGE...: touches neither the network nor sudo if they are all there.
apt_install() {
    have dpkg-query || die "this script installs Debian packages: run it on Debian or Ubuntu"
    [[ -z $(missing_packages "$@") ]] || locked apt install_missing "$@"
}

install_missing() {
    local missing
    mapfile -t missing < <(missing_packages "$@")
    ((${#missing[@]})) || return 0
    say "installing ${missing[*]}"
    apt_update
    retry quietly apt_get install -y --no-install-recommends "${missing[@]}"
}

# apt_unpack PACKAGE... DIR: downloads packages and unpacks them into DIR, without installing them.
apt_unpack() {
    local into=${!#} downloads package
    downloads=$(mktemp -d)
    locked apt apt_update
    (cd "$downloads" && retry quietly apt-get -qq download "${@:1:$#-1}")
    mkdir -p "$into"
    for package in "$downloads"/*.deb; do
        dpkg-deb -x "$package" "$into"
    done
    rm -rf "$downloads"
}

# apt_offers PACKAGE VERSION: whether the distribution has that version of the package, or a later one.
apt_offers() {
    local offered
    locked apt apt_update
    offered=$(LC_ALL=C apt-cache policy "$1" | sed -n 's/^ *Candidate: \([0-9].*\)/\1/p')
    dpkg --compare-versions "$offered" ge "$2"
}

# apt_unpack_from SUITE PACKAGE DIR: as apt_unpack, from another suite of Debian. It uses package lists of its own, so
# the machine's apt configuration stays as it is.
apt_unpack_from() {
    local work mirror
    locked apt apt_update
    # shellcheck disable=SC2016 # apt expands it.
    mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)
    [[ -n $mirror ]] || die "the tests need $2 from Debian's $1, and apt knows no mirror of Debian"
    work=$(mktemp -d)
    mkdir -p "$work/lists" "$3"
    echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $1 main" >"$work/sources.list"
    local apt=(apt-get -qq -o "Dir::Etc::SourceList=$work/sources.list" -o Dir::Etc::SourceParts=/dev/null
        -o "Dir::State::Lists=$work/lists" -o Dir::State::status=/dev/null -o "Dir::Cache=$work")
    retry quietly "${apt[@]}" update
    (cd "$work" && retry quietly "${apt[@]}" download "$2")
    dpkg-deb -x "$work/$2"_*.deb "$3"
    rm -rf "$work"
}

# need_packages NAME...: installs what tests/needs/NAME.apt lists.
need_packages() {
    local name packages=()
    for name; do
        mapfile -t -O "${#packages[@]}" packages < <(words "$ROOT/tests/needs/$name.apt")
    done
    apt_install "${packages[@]}"
}

need_rust() {
    have cargo || die "cargo is not on PATH: install Rust first"
    need_packages build
}

build() {
    [[ -z ${NO_BUILD:-} ]] || return 0
    need_rust
    say "building rdmaproxy"
    cargo build
}

# build_during CMD...: downloads leave the cores idle, so the build runs meanwhile.
build_during() {
    # The linker must be there before the build starts.
    [[ -n ${NO_BUILD:-} ]] || need_rust
    "$@" &
    local other=$! status=0
    build || status=$?
    wait "$other"
    ((status == 0)) || die "the build failed"
}
