#!/usr/bin/env bash
# Debian's SLURM and MUNGE.
set -euo pipefail
packages=(slurmctld slurmd slurm-client munge iproute2)
[ "$(dpkg-query --show --showformat='${db:Status-Status}\n' "${packages[@]}" 2>&1 | sort -u)" = installed ] && exit

export DEBIAN_FRONTEND=noninteractive
install=(apt-get install --yes -qq --no-install-recommends -o DPkg::Lock::Timeout=600 "${packages[@]}")
apt-get update -qq
"${install[@]}" --download-only
# The packages start their daemons. In here they find no network and no systemd, and they end when apt does.
unshare --net --pid --fork --mount-proc sh -c 'mount -t tmpfs none /run && exec "$@"' - "${install[@]}" --no-download
