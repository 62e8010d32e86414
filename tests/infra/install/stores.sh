#!/bin/sh
# MinIO, Azurite and a GCS emulator.
set -eu
folder=$INFRA/stores
mkdir -p "$folder"

need() {
    command -v "$1" >/dev/null || { echo "stores.sh: $1 is needed to install $2, and is not on PATH" >&2; exit 1; }
}

if [ ! -x "$folder/minio/bin/minio" ]; then
    need micromamba MinIO
    micromamba create --quiet --yes --prefix "$folder/minio" --channel conda-forge minio-server
fi
if [ ! -x "$folder/azurite/node_modules/.bin/azurite-blob" ]; then
    need npm Azurite
    npm install --silent --prefix "$folder/azurite" azurite@3.37.0
fi
if [ ! -x "$folder/gcs/bin/gcp-storage-emulator" ]; then
    python -m venv "$folder/gcs"
    "$folder/gcs/bin/pip" install --quiet gcp-storage-emulator==2026.7.19
fi
