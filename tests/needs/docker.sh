# shellcheck shell=bash
# Debian's Docker, with its containerd. They are unpacked, since installing them would start services.

packages=(docker.io containerd libdevmapper1.02.1)
docker=$CACHE/docker-$(digest <<<"${packages[*]}")
cached "$docker" apt_unpack "${packages[@]}"
ln -sfn "$docker" "$OUT/root"
