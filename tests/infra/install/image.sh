#!/usr/bin/env bash
# Builds infra/Dockerfile as the image `panscan`, in a store under $INFRA/image. A later build reuses its layers.
set -euo pipefail
cd "$(dirname "$0")/../../.."
tests/infra/install/kubernetes.sh  # the manifests' commands run in this image
folder=$INFRA/image
mkdir -p "$folder"

if ! hash buildah runc debootstrap 2>/dev/null; then
    apt-get -o DPkg::Lock::Timeout=300 update -qq
    apt-get -o DPkg::Lock::Timeout=300 install -y -qq --no-install-recommends buildah runc debootstrap
fi

export CONTAINERS_STORAGE_CONF=$folder/storage.conf BUILDAH_RUNTIME=runc
printf '[storage]\ndriver = "overlay"\ngraphroot = "%s/layers"\nrunroot = "%s/run"\n' "$folder" "$folder" \
    >"$CONTAINERS_STORAGE_CONF"

# No image is pulled. Like python:3.11-slim-bookworm, this base has `python` and `pip` in /usr/local/bin.
if ! buildah inspect --type image localhost/base >/dev/null 2>&1; then
    container=$(buildah from scratch)
    root=$(buildah mount "$container")
    debootstrap --variant=minbase --include=ca-certificates,python3-venv,libpython3-dev bookworm "$root"
    chroot "$root" /usr/bin/python3 -m venv /usr/local
    chroot "$root" apt-get clean
    buildah config --env PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin --env LANG=C.UTF-8 "$container"
    buildah commit --quiet --rm "$container" localhost/base
fi

# The build sees this machine's pip settings, and the certificates and wheels that they name. None stays in the image.
(umask 077 && { echo '[global]'; pip config list | sed -nE "s/^(global|install|:env:)\.([^=]+)='(.*)'$/\2 = \3/p" |
    sed 's/\\n/ /g' | awk '$1 != "cache-dir" && !seen[$1]++'; } >"$folder/pip.conf")
volumes=(--volume "$folder/pip.conf:/etc/pip.conf:ro")
# An index on disk links to files beside its own folder.
while read -r path; do
    if [ -e "$path" ]; then volumes+=(--volume "$path:$path:ro"); fi
done < <(tr ' ' '\n' <"$folder/pip.conf" | sed -nE 's,/simple/?$,,; s,^(file://)?/,/,p' | sort -u)

buildah build --layers --pull-never --network host "${volumes[@]}" --build-arg BASE=localhost/base \
    --file infra/Dockerfile --tag localhost/panscan .
buildah rmi --prune  # or each change of the dependencies leaves 8 GB behind
