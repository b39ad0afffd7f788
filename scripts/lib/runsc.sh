# shellcheck shell=bash
# Fetches a runsc that has the systrap platform. Debian 12's own is too old, so there it is unpacked from backports.

RUNSC=$CACHE/runsc-systrap/usr/bin/runsc

# Puts it at $RUNSC, unless it is there.
need_runsc() { cached "${RUNSC%/usr/bin/runsc}" unpack_runsc; }

unpack_runsc() {
    local offered
    locked apt apt_update
    offered=$(LC_ALL=C apt-cache policy runsc | sed -n 's/^ *Candidate: \([0-9].*\)/\1/p')
    if dpkg --compare-versions "$offered" ge 0.0~20240729; then
        apt_unpack runsc "$1"
    else
        apt_unpack_from bookworm-backports runsc "$1"
    fi
}
