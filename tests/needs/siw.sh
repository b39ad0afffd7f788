# shellcheck shell=bash
# Soft-iWARP for the guest's kernel, from the distribution's source.
. "$ROOT/tests/needs/kernel-headers.sh"

build_siw() {
    local headers=$1/build/usr/src/linux-headers-$release
    apt_unpack "linux-headers-$release" "linux-headers-${release%-*}-common" "linux-kbuild-${release%-*}" "$1/build"
    sed -i "s|/usr/src|$1/build/usr/src|" "$headers/Makefile"
    cp -r "$OUT/source/drivers/infiniband/sw/siw" "$1/build/siw"
    quietly make -j2 -C "$headers" M="$1/build/siw" CONFIG_RDMA_SIW=m CONFIG_DEBUG_INFO_BTF_MODULES= modules
    mv "$1/build/siw/siw.ko" "$1"
    rm -rf "$1/build"
}

"$ROOT/scripts/guest" --prepare
release=$(<"$CACHE/kernel-6.12/release")
if [[ -d $OUT/source && $release == 6.12.* ]]; then
    cached "$CACHE/siw-$release" build_siw
    ln -sfn "$CACHE/siw-$release/siw.ko" "$OUT/siw.ko"
fi
