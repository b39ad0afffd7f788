# shellcheck shell=bash
# The source of the guest's kernel, and modules built from it which the distribution leaves out.

KERNEL_SOURCE=$CACHE/linux-source-6.12

# Whether the distribution packages that source.
has_kernel_source() {
    [[ ! -e $KERNEL_SOURCE/.complete ]] || return 0
    locked apt apt_update
    apt-cache show linux-source-6.12 >/dev/null 2>&1
}

# Leaves the RDMA drivers and their headers in $KERNEL_SOURCE.
need_kernel_source() { cached "$KERNEL_SOURCE" fetch_kernel_source; }

fetch_kernel_source() {
    apt_unpack linux-source-6.12 "$1"
    xz -dcT0 "$1"/usr/src/linux-source-6.12.tar.xz | tar -x -C "$1" --strip-components=1 --wildcards \
        '*/drivers/infiniband' '*/include/uapi/rdma' '*/include/linux/mlx5'
    rm -rf "${1:?}/usr"
}

# can_build_modules RELEASE: whether the source is that of this kernel.
can_build_modules() { [[ $1 == 6.12.* ]] && has_kernel_source; }

# need_module RELEASE DIRECTORY OPTION: builds drivers/infiniband/DIRECTORY unmodified, with the kernel's OPTION
# for it set. Prints the module's path.
need_module() {
    local name=${2##*/}
    cached "$CACHE/$name-$1" build_module "$@" >&2
    echo "$CACHE/$name-$1/$name.ko"
}

build_module() {
    local release=$1 name=${2##*/} build=$4/build
    local headers=$build/usr/src/linux-headers-$release
    say "building the $name module for the guest (once)"
    need_packages build modules
    need_kernel_source
    apt_unpack "linux-headers-$release" "linux-headers-${release%-*}-common" "linux-kbuild-${release%-*}" "$build"
    sed -i "s|/usr/src|$build/usr/src|" "$headers/Makefile"
    cp -r "$KERNEL_SOURCE/drivers/infiniband/$2" "$build/$name"
    quietly make -j2 -C "$headers" M="$build/$name" "$3=m" CONFIG_DEBUG_INFO_BTF_MODULES= modules
    mv "$build/$name/$name.ko" "$4"
    rm -rf "$build"
}
