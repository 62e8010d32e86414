#!/usr/bin/env bash
# Kubernetes' control plane and etcd, into $INFRA/kubernetes, and Debian's cron.
set -euo pipefail

if [ ! -x "$INFRA/kubernetes/bin/kube-apiserver" ]; then
    command -v micromamba >/dev/null || { echo "Kubernetes comes from conda-forge: install micromamba." >&2; exit 1; }
    micromamba create --yes --quiet --prefix "$INFRA/kubernetes" --override-channels --channel conda-forge \
        kubernetes-server=1.34 kubernetes-client=1.34 etcd
fi

if ! command -v crontab >/dev/null; then
    apt-get -o DPkg::Lock::Timeout=300 update -qq
    apt-get -o DPkg::Lock::Timeout=300 install -y -qq --no-install-recommends cron
fi
