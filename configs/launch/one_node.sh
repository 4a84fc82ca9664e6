#!/usr/bin/env bash
# One SLURM node, with a process for each GPU, or else for each CPU.
# Run it where you would run the script; it submits itself. Manual: docs/clusters.md.
#
#     configs/launch/one_node.sh --gpus=4 --time=24:00:00 -- train_nmt.py --config mine.yaml
#
#SBATCH --nodes=1 --ntasks=1
#SBATCH --signal=B:USR1@180 --requeue --open-mode=append
set -euo pipefail
[[ ${1-} == --queued ]] || exec "${PYTHON:-python3}" "$(dirname "$0")/submit.py" "$0" "$@"
python=$2 job=$3

exec "$python" "$job/code/configs/launch/watch.py" "$job" \
    "$python" -m torch.distributed.run --standalone --local-addr 127.0.0.1 --max-restarts "${MAX_RESTARTS:-0}" \
    --nproc_per_node "${SLURM_GPUS_ON_NODE:-${SLURM_CPUS_PER_TASK:-1}}"
