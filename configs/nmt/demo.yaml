# Synthetic data: simple English into a made-up language. No download; under a minute on two cores.
#   python train_nmt.py --config demo
demo_pairs: 6000
dev_size: 200
vocab_size: 300
share_emb: true

isize: 64
ff_hsize: 128
nhead: 4
nlayer: 2
computation_order: v2
drop: 0

optimizer: muon
lr: 5e-3
warm_step: 30
max_tokens_gpu: 256
tokens_optm: 512
max_steps: 300
batch_report: 50
