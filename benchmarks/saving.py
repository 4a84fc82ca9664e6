"""What a save costs, as a share of the default interval between saves.

    python benchmarks/saving.py RUN_FOLDER...

It writes each run's checkpoint as a run does (checksummed, synced, the one before kept), beside the run folder.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import measure

sys.path.insert(0, str(measure.ROOT))
from common.storage import checkpoints

INTERVAL_SECONDS = 600


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="+", type=Path)
    shares = {}
    print(f"{'':20}{'MB':>8}{'seconds':>9}{'share':>8}")
    for run in parser.parse_args().runs:
        content, times = checkpoints.load(run / "checkpoint.pth"), []
        with tempfile.TemporaryDirectory(dir=run.absolute().parent) as folder:
            for _ in range(5):
                began = time.perf_counter()
                checkpoints.save(Path(folder, "new.pth"), content, keep_old_as=Path(folder, "old.pth"))
                times.append(time.perf_counter() - began)
        seconds, size = statistics.median(times), (run / "checkpoint.pth").stat().st_size / 1e6
        shares[str(run)] = seconds / INTERVAL_SECONDS
        print(f"{content['script']:20}{size:8.0f}{seconds:9.2f}{seconds / INTERVAL_SECONDS:8.2%}")
    print(json.dumps(shares))


if __name__ == "__main__":
    main()
