# shellcheck shell=bash
# Fetches a runsc that has the systrap platform. Debian 12's own is too old, so there it is unpacked from
# backports, through package lists of its own: the machine's apt configuration stays as it is.

RUNSC=$CACHE/runsc-systrap/usr/bin/runsc

# Puts it at $RUNSC, unless it is there.
need_runsc() { cached "${RUNSC%/usr/bin/runsc}" unpack_runsc; }

unpack_runsc() {
    local offered work mirror
    locked apt apt_update
    offered=$(LC_ALL=C apt-cache policy runsc | sed -n 's/^ *Candidate: \([0-9].*\)/\1/p')
    if dpkg --compare-versions "$offered" ge 0.0~20240729; then
        apt_unpack runsc "$1"
        return
    fi
    work=$(mktemp -d)
    mkdir "$work/lists"
    # shellcheck disable=SC2016 # apt expands it.
    mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Codename: bookworm' 'Label: Debian' | sed -n 1p)
    [[ -n $mirror ]] || die "this distribution's runsc is older than 20240729, and it has no bookworm-backports"
    echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror bookworm-backports main" >"$work/sources.list"
    local apt=(apt-get -qq -o "Dir::Etc::SourceList=$work/sources.list" -o Dir::Etc::SourceParts=/dev/null
        -o "Dir::State::Lists=$work/lists" -o Dir::State::status=/dev/null -o "Dir::Cache=$work")
    retry quietly "${apt[@]}" update
    (cd "$work" && retry quietly "${apt[@]}" download runsc)
    dpkg-deb -x "$work"/runsc_*.deb "$1"
    rm -rf "$work"
}
