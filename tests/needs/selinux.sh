# shellcheck shell=bash
# The tests' stand-in for a host's SELinux policy, without and with the module that the packages ship.

base=$ROOT/tests/guest/selinux_host.cil
secilc --output "$OUT/without-module" --filecontext /dev/null "$base"
secilc --output "$OUT/with-module" --filecontext /dev/null "$base" "$ROOT/packaging/selinux/rdmaproxy.cil"
