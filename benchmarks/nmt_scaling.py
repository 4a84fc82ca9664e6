"""How preparation time and training memory of train_nmt.py grow with ten times the corpus.

    python benchmarks/nmt_scaling.py --data_dir multi30k/tok

Each further copy of the corpus has its words rotated, so that it keeps its lengths but is no duplicate. Times are of
the whole `prepare` command, vocabulary learning included, less its start-up.
"""

import argparse
import json
import tempfile
from pathlib import Path

import measure


def write_copies(data_dir: Path, folder: Path, copies: int) -> None:
    folder.mkdir()
    for language in ("en", "de"):
        lines = (data_dir / f"train.{language}").read_text(encoding="utf-8").split("\n")[:-1]
        with (folder / f"train.{language}").open("w", encoding="utf-8") as file:
            for copy in range(copies):
                for words in map(str.split, lines):
                    file.write(" ".join(words[copy:] + words[:copy]) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data_dir", type=Path, required=True, help="folder with train.en and train.de")
    parser.add_argument("--steps", type=int, default=20, help="updates over which memory is measured")
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()

    start_up = min(measure.run("train_nmt.py", ["--help"], args.threads).seconds for _ in range(2))
    results = {}
    with tempfile.TemporaryDirectory() as name:
        for copies in (1, 10):
            folder = Path(name, str(copies))
            write_copies(args.data_dir, folder, copies)
            flags = ["--config", "multi30k", "--data_dir", folder, "--cache_dir", folder / "cache", "--device", "cpu"]
            flags += ["--run_dir", folder / "run", "--max_steps", args.steps, "--dev_beam_size", 0]
            preparing = measure.run("train_nmt.py", ["prepare", *flags], args.threads)
            results[copies] = {
                "prepare_seconds": preparing.seconds - start_up,
                "prepare_peak_mb": preparing.peak_mb,
                "train_peak_mb": measure.run("train_nmt.py", flags, args.threads).peak_mb,
            }
    print(f"{'':18}{'1 copy':>10}{'10 copies':>11}{'ratio':>8}")
    for key, small in results[1].items():
        print(f"{key:18}{small:10.1f}{results[10][key]:11.1f}{results[10][key] / small:8.2f}")
    print(json.dumps(results))


if __name__ == "__main__":
    main()
