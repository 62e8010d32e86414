#!/usr/bin/env bash
# Starts Ray across the allocation and runs the job. Before the time limit it commits, requeues, and later resumes.
#   sbatch --nodes=4 --gpus-per-node=8 jobs/slurm.sh job.yaml output.path=/shared/captions
# As an array, each task does one part of the input, into a folder of its own under PANSCAN_OUTPUT:
#   PANSCAN_OUTPUT=/shared/captions sbatch --array=0-15 --gpus-per-node=8 jobs/slurm.sh job.yaml
# Submit it from an environment with panscan's `cluster` extra, on a disk that all nodes see.
#SBATCH --job-name=panscan
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

if [ -n "${SLURM_ARRAY_TASK_ID:-}" ]; then
    # To submit only some parts again, give their whole number as PANSCAN_PARTS.
    parts=${PANSCAN_PARTS:-$((SLURM_ARRAY_TASK_MAX + 1))}
    set -- "$@" "input.shard=$SLURM_ARRAY_TASK_ID/$parts" "output.path=${PANSCAN_OUTPUT:?}/$SLURM_ARRAY_TASK_ID"
fi

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
port=$((20000 + SLURM_JOB_ID % 10000))
RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 RAY_ADDRESS="${nodes[0]}:$port"

steps=()
trap 'kill "${steps[@]}" 2>/dev/null || true' EXIT
start_ray() {
    srun --overlap --nodes=1 --ntasks=1 --nodelist="$1" --cpu-bind=none ray start --block "${@:2}" &
    steps+=($!)
}
await_nodes() {
    for _ in $(seq 30); do
        timeout 60 python -c "import ray; ray.init(); exit(len(ray.nodes()) < $1)" 2>/dev/null && return
        sleep 3
    done
    echo "Ray did not start on $1 node(s)." >&2
    exit 1
}

start_ray "${nodes[0]}" --head --port="$port" --include-dashboard=false --min-worker-port=0 --max-worker-port=0
await_nodes 1
for node in "${nodes[@]:1}"; do start_ray "$node" --address="$RAY_ADDRESS"; done
await_nodes "${#nodes[@]}"

out_of_time=
panscan run "$@" &
run=$!
trap 'out_of_time=yes; kill -TERM "$run"' USR1
trap 'kill -TERM "$run"' TERM
# A signal cuts `wait` short, while the run is still committing its rows.
while kill -0 "$run" 2>/dev/null; do wait "$run" || true; done
wait "$run" && status=0 || status=$?

if [ -n "$out_of_time" ] && [ "$status" = 143 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
