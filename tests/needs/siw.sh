# shellcheck shell=bash
# Soft-iWARP for the guest's kernel, from the distribution's source.
. "$ROOT/scripts/lib/modules.sh"

"$ROOT/scripts/guest" --prepare
release=$(<"$CACHE/kernel-6.12/release")
if can_build_modules "$release"; then
    module=$(need_module "$release" sw/siw CONFIG_RDMA_SIW)
    ln -sfn "$module" "$OUT/siw.ko"
fi
