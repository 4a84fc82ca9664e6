# The Möbius function of n, from n modulo the first 100 primes (Lowry-Duda 2025, arXiv 2502.10335).
#   python train_seq2seq.py --config mobius
# Results: docs/seq2seq.md.
operation: mobius_of_residues
minint: 2
maxint: 1e13
base: 541
input_layout: bare  # a token for each residue
seed: 1

enc_emb_dim: 32
dec_emb_dim: 32
n_enc_layers: 1
n_dec_layers: 1
n_enc_heads: 2
n_dec_heads: 4
n_positions: 101

optimizer: muon,lr=0.005,weight_decay=0.05,warmup_updates=20,decay_start=150,decay_end=500
batch_size: 256
epoch_size: 128000
eval_size: 5000
max_output_len: 2
