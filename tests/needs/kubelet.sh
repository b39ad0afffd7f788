# shellcheck shell=bash
# Debian's containerd, an image, and the shipped manifests as JSON.

cached "$CACHE/containerd" apt_unpack containerd
ln -sfn "$CACHE/containerd/usr/bin" "$OUT/bin"

# Pods mount the machine's /usr, so the image holds little more than a program for the sandbox to idle in.
work=$(mktemp -d)
mkdir -p "$work"/root/{etc,usr}
ln -s usr/bin usr/lib usr/lib64 "$work/root/"
cp /bin/busybox "$work/root/busybox"
cp -r /etc/libibverbs.d "$work/root/etc/"
tar -C "$work/root" --owner=0 --group=0 --mode=a+rX -cf "$work/layer.tar" .
layer=$(sha256sum <"$work/layer.tar" | cut -d ' ' -f 1)
cat >"$work/config.json" <<END
{"architecture": "amd64", "os": "linux", "rootfs": {"type": "layers", "diff_ids": ["sha256:$layer"]},
 "config": {"Cmd": ["/busybox", "sleep", "inf"], "Env": ["PATH=/usr/bin:/programs"]}}
END
echo '[{"Config": "config.json", "RepoTags": ["localhost/test:1"], "Layers": ["layer.tar"]}]' >"$work/manifest.json"
tar -C "$work" -cf "$OUT/image.tar" manifest.json config.json layer.tar
rm -r "$work"

for name in daemonset example-pod; do
    /usr/bin/python3 -c 'import json, sys, yaml; json.dump(yaml.safe_load(sys.stdin), sys.stdout)' \
        <"$ROOT/packaging/kubernetes/$name.yaml" >"$OUT/$name.json"
done
