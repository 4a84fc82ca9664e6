# The long Collatz step of odd numbers up to 10^12 (Charton and Narayanan 2025, arXiv 2511.10811).
#   python train_seq2seq.py --config collatz
# The classes are k-l: k steps up, then l down. Results: docs/seq2seq.md.
operation: long_collatz_step
maxint: 1e12
base: 8
low_digits_first: true
seed: 1

enc_emb_dim: 64
dec_emb_dim: 64
n_enc_layers: 2
n_dec_layers: 2
n_enc_heads: 4
n_dec_heads: 4
n_positions: 32

optimizer: muon,lr=0.004,weight_decay=0.05,warmup_updates=50,decay_start=2000,decay_end=7500
batch_size: 128
epoch_size: 64000
eval_size: 1000
max_output_len: 31
