# As many gcds as a CPU can learn in 20 minutes. Results: docs/seq2seq.md.
#   python train_seq2seq.py --config gcd_fast
operation: gcd
base: 420  # 2 * 2 * 3 * 5 * 7: the last digits show divisibility by these primes
seed: 1
outcome_max_prime: 7  # the other gcds are out of reach, and would only add noise
# The rules are found on short operands, and then carried over to long ones.
operand_distribution: log_uniform
outcome_distribution: uniform
switch_after: 1300000
later_operand_distribution: mixed
later_outcome_distribution: inverse_sqrt

enc_emb_dim: 64
dec_emb_dim: 64
n_enc_layers: 3
n_dec_layers: 1
n_enc_heads: 2
n_dec_heads: 2
n_positions: 16

optimizer: muon,lr=0.004,weight_decay=0.1,warmup_updates=50,decay_start=2000,decay_end=8000
batch_size: 256
epoch_size: 204800
eval_size: 2000
stratified_size: 5000
validation_metrics: stratified_arithmetic_classes_learned,valid_arithmetic_acc
