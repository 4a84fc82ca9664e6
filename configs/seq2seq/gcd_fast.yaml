# As many gcds as two CPU cores can learn in 20 minutes. Results: docs/seq2seq.md.
#   torchrun --standalone --nproc_per_node 2 train_seq2seq.py --config gcd_fast
operation: gcd
base: 420  # 2 * 2 * 3 * 5 * 7: the last digits show divisibility by these primes
seed: 1
operand_distribution: log_uniform
outcome_distribution: inverse_sqrt

enc_emb_dim: 96
dec_emb_dim: 96
n_enc_layers: 2
n_dec_layers: 1
n_enc_heads: 4
n_dec_heads: 4
n_positions: 16

optimizer: muon,lr=0.006,weight_decay=0.1,warmup_updates=50,decay_start=1000,decay_end=3000
batch_size: 256
epoch_size: 76800
eval_size: 2000
stratified_size: 3000
validation_metrics: stratified_arithmetic_classes_learned,valid_arithmetic_acc
