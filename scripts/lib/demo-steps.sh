#!/bin/bash
# The part of scripts/demo that runs as root, where the device is. $1 is the directory that holds rdmaproxy.
# If $2 names a runsc, the sandboxes are gVisor's.
set -euo pipefail
PATH=$1:$PATH
runsc=${2:-}
rounds=1000
tcp_port=18515
work=$(mktemp -d)
trap clean_up EXIT

clean_up() {
    local bundle
    jobs -p | xargs -r kill 2>/dev/null || true
    for bundle in "$work"/*.bundle; do
        [[ ! -d $bundle ]] || "${wrapper[@]}" delete --force "$(container_id "$bundle")" &>/dev/null || true
    done
    rm -rf "$work"
}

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

container_id() { echo "demo-$$-$(basename "$1" .bundle)"; }

# write_bundle DIR CMD...: an OCI bundle for uid 1000, with this machine's programs and the device's node.
write_bundle() {
    local bundle=$1 path uverbs mounts=''
    mkdir -p "$bundle/rootfs/etc"
    printf '%s\n' "${@:2}" >"$bundle/rootfs/command"
    chmod -R a+rX "$bundle/rootfs"
    for path in /usr /bin /lib /lib64 /etc/alternatives /etc/ld.so.cache /etc/libibverbs.d; do
        if [[ -L $path ]]; then
            cp -P "$path" "$bundle/rootfs$path"
        elif [[ -e $path ]]; then
            mounts+=", {\"destination\": \"$path\", \"source\": \"$path\", \"type\": \"bind\", \"options\": [\"ro\"]}"
        fi
    done
    uverbs=$(dirname "$(grep -lx "$device" /sys/class/infiniband_verbs/*/ibdev)")
    cat >"$bundle/config.json" <<END
{
  "ociVersion": "1.0.2",
  "root": {"path": "rootfs", "readonly": true},
  "process": {"args": ["bash", "/command"], "cwd": "/", "env": ["PATH=/usr/bin:/bin"], "user": {"uid": 1000, "gid": 1000}},
  "mounts": [{"destination": "/sys", "source": "sysfs", "type": "sysfs"}$mounts],
  "linux": {"devices": [{"path": "/dev/infiniband/${uverbs##*/}", "type": "c",
    "major": $(cut -d: -f1 "$uverbs/dev"), "minor": $(cut -d: -f2 "$uverbs/dev")}]}
}
END
}

# sandboxed NAME SCRIPT: becomes a sandbox that has the device, and runs a bash script there.
sandboxed() {
    local limited=(timeout --foreground 300) bundle=$work/$1.bundle
    if [[ -z $runsc ]]; then
        exec "${limited[@]}" rdmaproxy exec --device "$device" -- bash -ec "$2"
    fi
    write_bundle "$bundle" "set -e" "$2"
    exec "${limited[@]}" "${wrapper[@]}" run --bundle "$bundle" "$(container_id "$bundle")" </dev/null
}

port=$(dirname "$(grep -l ACTIVE /sys/class/infiniband/*/ports/*/state | sed -n 1p)")
device=$(basename "${port%/ports/*}")
if [[ -n $runsc ]]; then
    # On the host's network, the two ends find each other at 127.0.0.1.
    wrapper=(rdmaproxy runtime --runtime "$runsc" --network=host --ignore-cgroups)
    launcher="rdmaproxy runtime --runtime runsc" prompt="gVisor\$"
    heading "The sandboxes run under $("$runsc" --version | sed -n 1p)"
    (sandboxed kernel "dmesg | sed -n 1p")
else
    launcher="rdmaproxy exec --device $device --" prompt="\$ $launcher"
fi

heading "Devices on the host, and behind \`$launcher\`"
inventory >"$work/host"
(sandboxed inventory "$(declare -f inventory); inventory") >"$work/sandbox"
pr -mt -w 88 <(echo HOST && cat "$work/host") <(echo SANDBOX && cat "$work/sandbox") | expand

printf -v pingpong 'ibv_rc_pingpong -d %q -i %s -g %s -p %s -n %s -c' \
    "$device" "${port##*/}" "$(gid_index "$port")" "$tcp_port" "$rounds"
heading "Ping-pong between two sandboxes"
echo "$prompt $pingpong &"
sandboxed server "$pingpong" &>"$work/server" &
server=$!
until [[ -n $(ss -Hltn "sport = $tcp_port") ]]; do
    kill -0 "$server" 2>/dev/null || fail "the server did not start"
    sleep 0.1
done
echo "$prompt $pingpong 127.0.0.1"
(sandboxed client "$pingpong 127.0.0.1") || fail "the client failed"
wait "$server" || fail "the server failed"
if grep -q "invalid data" "$work/server"; then fail "the payload arrived damaged"; fi

heading "$rounds round trips went through the proxy, and the payload checks out"
