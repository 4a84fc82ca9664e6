# The first experiment of Int2Int's manual: its default model on gcd in base 1000. Results: docs/seq2seq.md.
#   python train_seq2seq.py --config gcd
# Raise max_epoch to go on.
operation: gcd
seed: 1
max_epoch: 1
validation_metrics: valid_arithmetic_acc
