#!/usr/bin/env bash
# Plain srun: each SLURM task is one process, on any number of nodes.
# Run it where you would run the script; it submits itself. Manual: docs/clusters.md.
#
#     configs/launch/srun.sh --ntasks=16 --gpus-per-task=1 --time=24:00:00 -- train_nmt.py --config mine.yaml
#
# --wait ends the job a while after its first task has, so that none hangs on a dead peer.
# --gpus-per-task would hide the other tasks' GPUs, which NCCL must see; each process takes its own by its rank.
#SBATCH --signal=B:USR1@180 --requeue --open-mode=append
set -euo pipefail
[[ ${1-} == --queued ]] || exec "${PYTHON:-python3}" "$(dirname "$0")/submit.py" "$0" "$@"
python=$2 job=$3

exec "$python" "$job/code/configs/launch/watch.py" "$job" \
    srun --kill-on-bad-exit=0 --wait=120 ${SLURM_CPUS_PER_TASK:+--cpus-per-task "$SLURM_CPUS_PER_TASK"} \
    ${SLURM_JOB_GPUS:+--gpu-bind=none} "${@:4}" "$python"
