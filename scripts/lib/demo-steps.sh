#!/bin/bash
# The part of scripts/demo that runs as root, where the device is. $1 is the directory that holds rdmaproxy.
set -euo pipefail
PATH=$1:$PATH
rounds=1000
tcp_port=18515
work=$(mktemp -d)
trap 'jobs -p | xargs -r kill 2>/dev/null || true; rm -rf "$work"' EXIT

heading() { printf '\n==> %s\n' "$*"; }

fail() {
    cat "$work/server" >&2
    echo "demo: $*" >&2
    exit 1
}

# RoCE needs a GID with an address that routes; on InfiniBand the first one does.
gid_index() {
    local gid
    for gid in "$1"/gids/*; do
        if grep -qs '^0000:0000:0000:0000:0000:ffff:' "$gid" && grep -qs v2 "$1/gid_attrs/types/${gid##*/}"; then
            echo "${gid##*/}"
            return
        fi
    done
    echo 0
}

inventory() {
    ibv_devices | awk 'NR > 2 { print $1, $2 }'
    find /dev/infiniband/uverbs* -maxdepth 0 -exec stat -c '%n (%Hr:%Lr)' {} +
    printf '%s\n' /sys/class/infiniband/*
}

port=$(dirname "$(grep -l ACTIVE /sys/class/infiniband/*/ports/*/state | sed -n 1p)")
device=$(basename "${port%/ports/*}")
sandbox=(rdmaproxy exec --device "$device" --)

heading "Devices on the host, and behind \`${sandbox[*]}\`"
inventory >"$work/host"
"${sandbox[@]}" bash -ec "$(declare -f inventory); inventory" >"$work/sandbox"
pr -mt -w 88 <(echo HOST && cat "$work/host") <(echo SANDBOX && cat "$work/sandbox") | expand

pingpong=("${sandbox[@]}" ibv_rc_pingpong -d "$device" -i "${port##*/}" -g "$(gid_index "$port")" -p "$tcp_port" -n "$rounds" -c)
heading "Ping-pong between two sandboxes"
echo "\$ ${pingpong[*]} &"
timeout 300 "${pingpong[@]}" &>"$work/server" &
server=$!
until [[ -n $(ss -Hltn "sport = $tcp_port") ]]; do
    kill -0 "$server" 2>/dev/null || fail "the server did not start"
    sleep 0.1
done
echo "\$ ${pingpong[*]} 127.0.0.1"
timeout --foreground 300 "${pingpong[@]}" 127.0.0.1 || fail "the client failed"
wait "$server" || fail "the server failed"
if grep -q "invalid data" "$work/server"; then fail "the payload arrived damaged"; fi

heading "$rounds round trips went through the proxy, and the payload checks out"
