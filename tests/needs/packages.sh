# shellcheck shell=bash
# The .deb and the tarball, from the build under test.
rm -f "$OUT"/*
"$ROOT/packaging/build" --binary "$TARGET/debug/rdmaproxy" "$OUT"
