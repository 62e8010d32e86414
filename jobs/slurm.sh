#!/usr/bin/env bash
# Starts Ray across the allocation and runs the job. Before the time limit it commits, requeues, and later resumes.
#   sbatch --nodes=4 --gpus-per-node=8 jobs/slurm.sh job.yaml output.path=/shared/captions
# As an array, each task does one part of the input, into a folder of its own under PANSCAN_OUTPUT:
#   PANSCAN_OUTPUT=/shared/captions sbatch --array=0-15 --gpus-per-node=8 jobs/slurm.sh job.yaml
# Submit it from an environment with panscan's `cluster` extra, on a disk that all nodes see.
#SBATCH --job-name=panscan
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

fail() {
    echo "$1" >&2
    exit 1
}
trap 'fail "The time limit came before Ray had started. Ask for more with --time."' USR1

arguments=()
for argument; do
    if [ "$argument" = --overwrite ] && [ "${SLURM_RESTART_COUNT:-0}" != 0 ]; then
        echo "The job was requeued, so it goes on without --overwrite." >&2
    else
        arguments+=("$argument")
    fi
done

job=$SLURM_JOB_ID
if [ -n "${SLURM_ARRAY_TASK_ID:-}" ]; then
    job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID # one task's SLURM_JOB_ID also names the whole array
    # To submit only some parts again, give their whole number as PANSCAN_PARTS.
    parts=${PANSCAN_PARTS:-$((SLURM_ARRAY_TASK_MAX + 1))}
    arguments+=("input.shard=$SLURM_ARRAY_TASK_ID/$parts" "output.path=${PANSCAN_OUTPUT:?}/$SLURM_ARRAY_TASK_ID")
fi

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
on=(srun --overlap --nodes=1 --ntasks=1 --cpu-bind=none --nodelist)
# The head's address is looked up on another node. To the head itself, its name may mean loopback.
head=$(scontrol show node "${nodes[0]}" | grep -oP 'NodeAddr=\K\S+')
head=$("${on[@]}" "${nodes[-1]}" python -c "import socket; print(socket.gethostbyname('$head'))")
port=$((20000 + SLURM_JOB_ID % 10000))
RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_ADDRESS="$head:$port"
export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled://

trap 'kill $(jobs -rp) 2>/dev/null || true' EXIT
start_ray() {
    "${on[@]}" "$1" ray start --block --log-color=false --min-worker-port=0 --max-worker-port=0 "${@:2}" &
}
await_nodes() {
    for _ in $(seq 30); do
        [ "$(jobs -rp | wc -l)" = "$1" ] || break
        timeout 60 python -c "import ray; ray.init(); exit(len(ray.nodes()) < $1)" 2>/dev/null && return
        sleep 3
    done
    fail "Ray did not start on $1 node(s)."
}

start_ray "${nodes[0]}" --head --node-ip-address="$head" --port="$port" --include-dashboard=false
await_nodes 1
for node in "${nodes[@]:1}"; do start_ray "$node" --address="$RAY_ADDRESS"; done
await_nodes "${#nodes[@]}"

out_of_time=
panscan run "${arguments[@]}" &
run=$!
trap 'out_of_time=yes; kill -TERM "$run" 2>/dev/null || true' USR1
trap 'kill -TERM "$run" 2>/dev/null || true' TERM
# A signal cuts `wait` short, while the run is still committing its rows.
while kill -0 "$run" 2>/dev/null; do wait "$run" || true; done
wait "$run" && status=0 || status=$?

if [ -n "$out_of_time" ] && [ "$status" = 143 ]; then
    scontrol requeue "$job"
fi
exit "$status"
