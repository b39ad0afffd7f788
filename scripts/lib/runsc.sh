# shellcheck shell=bash
# Fetches a runsc that has the systrap platform. Debian 12's own is too old, so there it is unpacked from backports.

RUNSC=$CACHE/runsc-systrap/usr/bin/runsc

# Puts it at $RUNSC, unless it is there.
need_runsc() { cached "${RUNSC%/usr/bin/runsc}" unpack_runsc; }

unpack_runsc() {
    if apt_offers runsc 0.0~20240729; then
        apt_unpack runsc "$1"
    else
        apt_unpack_from bookworm-backports runsc "$1"
    fi
}
