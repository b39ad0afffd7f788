# shellcheck shell=bash
# What a Kubernetes node needs besides its kubelet: containerd 2, network plugins, AppArmor's parser, and two images.
# The packages are only unpacked: installing them would start services.

unpack_node() {
    apt_unpack containernetworking-plugins apparmor "$1"
    if apt_offers containerd 2; then
        apt_unpack containerd "$1"
    else
        apt_unpack_from sid containerd "$1"
    fi
}

cached "$CACHE/kubernetes-node" unpack_node
ln -sfn "$CACHE/kubernetes-node" "$OUT/root"

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# add_libraries DIR PROGRAM...: copies what the programs link into the tree DIR.
add_libraries() {
    ldd "${@:2}" | grep -o '/[^ ]* (' | cut -d ' ' -f 1 | sort -u | xargs cp --parents -L -t "$1"
}

# add_image DIR TAG CONFIG: makes the tree DIR an image in the archive.
add_image() {
    tar -C "$1" --owner=0 --group=0 --mode=a+rX -cf "$1.tar" .
    rm -r "$1"
    printf '{"architecture": "amd64", "os": "linux", "rootfs": {"type": "layers", "diff_ids": ["sha256:%s"]}, "config": %s}' \
        "$(sha256sum <"$1.tar" | cut -d ' ' -f 1)" "$3" >"$1.json"
    images+=("{\"Config\": \"$1.json\", \"RepoTags\": [\"$2\"], \"Layers\": [\"$1.tar\"]}")
}

cd "$work" || exit
images=()

# In place of packaging/Containerfile, which makes a static release build.
mkdir driver
strip -o driver/rdmaproxy "$TARGET/debug/rdmaproxy"
add_libraries driver driver/rdmaproxy
add_image driver "$("$TARGET/debug/rdmaproxy" --version | tr ' ' :)" '{"Entrypoint": ["/rdmaproxy"]}'

# The image of the example pods, in which every pod's sandbox idles too.
mkdir -p tools/{bin,etc/libibverbs.d}
programs=(/usr/bin/ibv_{devices,devinfo,rc_pingpong} "$TARGET"/programs/{steady_traffic,without_netlink})
provider=(/usr/lib/x86_64-linux-gnu/libibverbs/librxe-rdmav*.so)
cp /bin/busybox "${programs[@]}" tools/bin/
for name in sh cat grep id ls sleep sort; do ln -s busybox "tools/bin/$name"; done
cp /etc/libibverbs.d/rxe.driver tools/etc/libibverbs.d/
cp --parents -L "${provider[@]}" tools/
add_libraries tools "${programs[@]}" "${provider[@]}"
add_image tools rdma-tools:1 '{"Cmd": ["sleep", "inf"], "Env": ["PATH=/bin"]}'

(IFS=, && echo "[${images[*]}]") >manifest.json
tar -cf "$OUT/images.tar" -- *
