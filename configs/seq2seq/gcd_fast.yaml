# As many gcds as a CPU can learn in 20 minutes. Results: docs/seq2seq.md.
#   python train_seq2seq.py --config gcd_fast
operation: gcd
base: 1260  # 2 * 2 * 3 * 3 * 5 * 7, and every operand fits in two digits
min_digits: 2
low_digits_first: true
input_layout: signed
seed: 1
outcome_max_prime: 11  # the other gcds are out of reach, and would only add noise
# The rules are found on short operands, and then carried over to long ones.
operand_distribution: log_uniform
outcome_distribution: uniform
switch_after: 1800000
later_operand_distribution: mixed
later_outcome_distribution: inverse_sqrt

architecture: encoder_only
enc_emb_dim: 64
n_enc_layers: 3
n_enc_heads: 4
n_positions: 16

optimizer: muon,lr=0.004,weight_decay=0.1,warmup_updates=50,decay_start=4000,decay_end=12000
batch_size: 256
epoch_size: 204800
eval_size: 2000
stratified_size: 5000
validation_metrics: stratified_arithmetic_classes_learned,valid_arithmetic_acc
