"""What all five scripts share. Nothing here imports a script or a task, or asks which one is calling.

What an experiment meets, in the order of a script:

    attention    attention over packed sequences, in training and in search
    dropout      dropout that is fast on a CPU
    smoothing    label smoothing
    losses       named loss terms: sums over global counts
    optim        Muon
    schedules    learning-rate shapes, and a scheduler that follows any function
    batches      seeds, shards, micro-batches and the place in an epoch
    loading      batches built ahead, while a GPU works
    gradients    the exchange between processes, loss scaling, and skipping what is not finite
    evaluation   metrics, patience, and batches shared among the processes
    checks       checks that an edit does what it says
    run          the run: resuming, saving, and stopping in time
    logs         the log, progress bars and running means
    devices      the choice of device, precision and compiling
    cpu_bf16     shapes that repeat, for bf16 on a CPU
    distributed  the processes of a launch

The plumbing:

    cli/         flags, configs, signals and exit statuses
    data/        reading users' files, holding data out, and the cache
    storage/     checkpoints and the other files of a run folder
    compare/     a command that compares runs
"""

import sys

import torch

__version__ = "0.1.0"
OLDEST_TORCH = 2, 10

if tuple(map(int, torch.__version__.split(".")[:2])) < OLDEST_TORCH:  # a clone has no installer that would look
    needed = ".".join(map(str, OLDEST_TORCH))
    print(
        f"error: Pentatrain needs PyTorch {needed} or later; {sys.executable} has {torch.__version__}", file=sys.stderr
    )
    sys.exit(2)
