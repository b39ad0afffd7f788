# shellcheck shell=bash
# The guest's kernel and initrd, made from the distribution's packages.
#
# "6.12" and "6.1" are Debian 12's two kernels. Elsewhere they stand for the
# distribution's kernel with mseal (Linux 6.10 and later) and the one without.

readonly NO_SUCH_KERNEL=69

# Prints the release, such as 6.1.0-40-amd64, of the packaged kernel that stands for series $1.
kernel_release() {
    local os_version meta release series
    os_version=$(sed -n 's/^VERSION_ID="\(.*\)"/\1/p' /etc/os-release)
    for meta in linux-image-{6.12-amd64,amd64,generic,"generic-hwe-$os_version"}; do
        release=$(apt-cache depends "$meta" 2>/dev/null |
            sed -n 's/.*Depends: linux-image-\([0-9][^ ]*\)$/\1/p' | sed -n 1p) || continue
        [[ -n $release ]] || continue
        if dpkg --compare-versions "$release" ge 6.10; then series=6.12; else series=6.1; fi
        if [[ $series == "$1" ]]; then
            echo "$release"
            return
        fi
    done
}

# fetch_kernel SERIES DIR: leaves DIR/vmlinuz, DIR/release and DIR/lib/modules.
fetch_kernel() {
    local series=$1 dir=$2 release package packages=()
    locked apt apt_update
    release=$(kernel_release "$series")
    if [[ -z $release ]]; then
        say "this distribution packages no kernel like $series (Debian 12 and Ubuntu 24.04 have both)"
        exit "$NO_SUCH_KERNEL"
    fi
    # Ubuntu, and Debian after 13, keep parts of the kernel in further packages.
    for package in linux-{image,binary,modules,modules-extra}-"$release"; do
        if [[ $(apt-cache show "$package" 2>/dev/null) == *Filename:* ]]; then packages+=("$package"); fi
    done
    say "downloading Linux $release for the guest (once)"
    apt_unpack "${packages[@]}" "$dir"
    [[ -d $dir/lib/modules ]] || ln -s usr/lib "$dir/lib"
    rm -rf "$dir/lib/modules/$release"/kernel/{sound,drivers/{gpu,media,net/wireless}}
    depmod -b "$dir" "$release"
    ln -s "boot/vmlinuz-$release" "$dir/vmlinuz"
    echo "$release" >"$dir/release"
}

# build_initrd KERNEL_DIR DIR: leaves DIR/initrd, which can mount the host's root and no more.
build_initrd() {
    local kernel=$1 dir=$2 tree=$2/tree module name
    mkdir -p "$tree"/{bin,modules}
    cp /bin/busybox "$tree/bin/"
    install -m 755 "$ROOT/scripts/lib/guest-initrd.sh" "$tree/init"
    modprobe -d "$kernel" -S "$(<"$kernel/release")" -C /dev/null --show-depends -a virtio_pci 9pnet_virtio 9p overlay |
        awk '$1 == "insmod" && !seen[$2]++ { print $2 }' |
        while read -r module; do
            name=$(basename "${module%.ko*}")
            case $module in
            *.xz) xz -dc "$module" ;;
            *.zst) zstd -qdc "$module" ;;
            *) cat "$module" ;;
            esac >"$tree/modules/$name.ko"
            echo "$name.ko"
        done >"$tree/modules/order"
    (cd "$tree" && find . | cpio --quiet -o -H newc -R 0:0) >"$dir/initrd"
    rm -rf "$tree"
}
