#!/usr/bin/env bash
# Several SLURM nodes, with one torchrun on each.
# Run it where you would run the script; it submits itself. Manual: docs/clusters.md.
#
#     configs/launch/multi_node.sh --nodes=4 --gpus-per-node=8 --time=24:00:00 -- train_nmt.py --config mine.yaml
#
# --wait ends the job a while after its first task has, so that none hangs on a dead peer.
# srun does not inherit --cpus-per-task. Unless that was asked for, a task has all of the job's cores on its node.
#SBATCH --ntasks-per-node=1
#SBATCH --signal=B:USR1@180 --requeue --open-mode=append
set -euo pipefail
[[ ${1-} == --queued ]] || exec "${PYTHON:-python3}" "$(dirname "$0")/submit.py" "$0" "$@"
python=$2 job=$3

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
exec "$python" "$job/code/configs/launch/watch.py" "$job" \
    srun --kill-on-bad-exit=0 --wait=120 ${SLURM_CPUS_PER_TASK:+--cpus-per-task "$SLURM_CPUS_PER_TASK"} "${@:4}" \
    bash -c 'PET_NODE_RANK=$SLURM_NODEID exec "$@"' torchrun \
    "$python" -m torch.distributed.run --nnodes "$SLURM_JOB_NUM_NODES" --max-restarts "${MAX_RESTARTS:-0}" \
    --master_addr "$first_node" --master_port "$((15000 + SLURM_JOB_ID % 15000))" \
    --nproc_per_node "${SLURM_GPUS_ON_NODE:-${SLURM_CPUS_PER_TASK:-1}}"
