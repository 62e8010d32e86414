#!/usr/bin/env bash
# MinIO; a Python that has Ray and nothing else; and the wheels of jobs/runtime-env.yaml (3 GB), for it to install.
set -euo pipefail
cd "$(dirname "$0")/../../.."
here=${INFRA:?}/hosts

if [ ! -x "$here/minio/bin/minio" ]; then
    command -v micromamba >/dev/null || { echo "MinIO comes from conda-forge: install micromamba." >&2; exit 1; }
    micromamba create --yes --quiet --prefix "$here/minio" --channel conda-forge minio-server
fi

pins=$(cat jobs/runtime-env.yaml constraints.txt | sha256sum)
[ "$(cat "$here/pins" 2>/dev/null)" = "$pins" ] && exit
python -m venv --clear "$here/bare"
"$here/bare/bin/pip" install --quiet --constraint constraints.txt 'ray[default]'
python -c 'import sys, yaml; print(*yaml.safe_load(sys.stdin)["pip"], sep="\n")' <jobs/runtime-env.yaml |
    "$here/bare/bin/pip" wheel --quiet --use-pep517 --wheel-dir "$here/wheels" --requirement /dev/stdin
echo "$pins" >"$here/pins"
