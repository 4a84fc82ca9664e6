#!/usr/bin/env bash
# Plain srun: each SLURM task is one process, on any number of nodes.
# Run it where you would run the script; it submits itself. Manual: docs/clusters.md.
#
#     configs/launch/srun.sh --ntasks=16 --gpus-per-task=1 --time=24:00:00 -- train_nmt.py --config mine.yaml
#
# --wait ends the job a while after its first task has, so that none hangs on a dead peer.
#SBATCH --signal=B:USR1@180 --requeue --open-mode=append
set -euo pipefail
[[ ${1-} == --queued ]] || exec "${PYTHON:-python3}" "$(dirname "$0")/submit.py" "$0" "$@"
python=$2 job=$3

# With these, srun would bind each task to one GPU and hide the others, which NCCL must see. Without them a task sees
# all of the job's GPUs on its node, and takes its own by its rank. (--gpu-bind=none would show other jobs' GPUs too.)
unset SLURM_GPUS_PER_TASK SLURM_TRES_PER_TASK SLURM_GPU_BIND SLURM_TRES_BIND
exec "$python" "$job/code/configs/launch/watch.py" "$job" \
    srun --kill-on-bad-exit=0 --wait=120 ${SLURM_CPUS_PER_TASK:+--cpus-per-task "$SLURM_CPUS_PER_TASK"} \
    "${@:4}" "$python"
