# Synthetic data: the gcd of two numbers up to 10,000, in base 30. No download; about a minute on two cores.
#   python train_seq2seq.py --config demo
operation: gcd
base: 30
maxint: 10000
seed: 1

enc_emb_dim: 64
dec_emb_dim: 64
n_enc_layers: 2
n_dec_layers: 1
n_enc_heads: 4
n_dec_heads: 4
n_positions: 16

optimizer: muon,lr=0.005,warmup_updates=20,decay_start=400,decay_end=800
batch_size: 64
epoch_size: 12800
max_epoch: 4
eval_size: 1000
report_loss_every: 100
