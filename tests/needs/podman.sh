# shellcheck shell=bash
# Installing Debian's podman would upgrade `login` and `passwd`, so it is unpacked instead, with the
# libraries that it and conmon link.

packages=(podman conmon golang-github-containers-common libgpgme11 libsubid4 libassuan0 libdevmapper1.02.1 libglib2.0-0)
podman=$CACHE/podman-$(digest <<<"${packages[*]}")
cached "$podman" apt_unpack "${packages[@]}"
ln -sfn "$podman" "$OUT/root"
