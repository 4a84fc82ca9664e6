"""The MRP metric beside mtool's: CPU time, and agreement on each graph where mtool's search finishes.

    python benchmarks/mrp_scoring.py --pairs FOLDER --mtool CLONE

FOLDER has NAME.gold.mrp.gz and NAME.system.mrp.gz; CLONE is a clone of github.com/cfmrp/mtool.
"""

import argparse
import gzip
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import measure

sys.path.insert(0, str(measure.ROOT))
import scipy.optimize  # noqa: F401 (start-up is left out of both timings)

from common.data.skipped import Skipped
from tasks.mrp import metric, pairing, reading

MTOOL = "import numpy, runpy; numpy.int = int; runpy.run_path('main.py', run_name='__main__')"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--pairs", type=Path, required=True)
    parser.add_argument("--mtool", type=Path, required=True)
    args = parser.parse_args()

    totals = {"graphs": 0, "seconds": 0.0, "mtool_seconds": 0.0, "finished": 0, "agreeing": 0}
    print(f"{'':12}{'graphs':>8}{'our s':>8}{'mtool s':>9}{'it finished':>13}{'we agree':>10}")
    for gold in sorted(args.pairs.glob("*.gold.mrp.gz")):
        paths, began = (gold, gold.with_name(gold.name.replace(".gold.", ".system."))), time.process_time()
        pairs = pairing.paired(reading.read_graphs(paths[0]), reading.read_graphs(paths[1]), Skipped())
        ours = {one.id: metric.summary([metric.compare(one, other)])["all"]["c"] for one, other in pairs}
        seconds = time.process_time() - began
        with tempfile.TemporaryDirectory() as folder:
            plain = [Path(folder, path.stem) for path in paths]
            for source, target in zip(paths, plain, strict=True):
                target.write_bytes(gzip.decompress(source.read_bytes()))
            flags = ["--read", "mrp", "--score", "mrp", "--trace", "--gold", *map(str, plain)]
            done = subprocess.run([sys.executable, "-c", MTOOL, *flags], cwd=args.mtool, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)
        theirs = json.loads(done.stdout)
        each_graph = {name: each for own in theirs["scores"].values() for name, each in own.items()}
        finished = {
            name: sum(each[kind]["c"] for kind in metric.KINDS) for name, each in each_graph.items() if each["exact"]
        }
        differing = {name: (ours[name], found) for name, found in finished.items() if ours[name] != found}
        row = len(ours), seconds, theirs["cpu"], len(finished), len(finished) - len(differing)
        print("{:12}{:8}{:8.2f}{:9.1f}{:13}{:10}".format(gold.name.split(".")[0], *row), differing or "", flush=True)
        totals = {key: total + value for (key, total), value in zip(totals.items(), row, strict=True)}
    print(json.dumps(totals | {"ratio": totals["mtool_seconds"] / totals["seconds"]}))


if __name__ == "__main__":
    main()
