# shellcheck shell=bash
# A runsc that has the systrap platform.

. "$ROOT/scripts/lib/runsc.sh"
need_runsc
ln -sfn "$RUNSC" "$OUT/runsc"
