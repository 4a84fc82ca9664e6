#!/usr/bin/env bash
# A nightly time budget. Run it once, where you would run the script: it prints the line for `crontab -e`.
# Manual: docs/clusters.md.
#
#     configs/launch/cron.sh --minutes=480 --processes=2 -- train_nmt.py --config mine.yaml
set -euo pipefail
exec "${PYTHON:-python3}" "$(dirname "$0")/submit.py" "$0" "$@"
