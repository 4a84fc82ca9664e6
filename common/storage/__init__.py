"""What a run writes, and what is read back.

checkpoints  .pth files
stored       a stored model: its settings under the user's, and building it
state        a script's training state, to and from a checkpoint
migration    the training state of earlier formats
kept         best and periodic models
records      metrics.jsonl, curves.png, TensorBoard and Weights & Biases
test_scores  the verb `test`, and its scores
experiment   what makes two launches the same experiment
code         the code's files, digests and commit
run_folder   taking hold of a run folder, and its status.json
lock         a lock that holds on NFS and Lustre
files        atomic writes
paths        no output replaces an input, and no path is given away
"""
