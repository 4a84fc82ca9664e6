# Grokking (Power et al. 2022, arXiv 2201.02177): a + b modulo 53, from 35% of the table.
#   python train_seq2seq.py --config grokking
# In curves.png, validation accuracy rises long after training accuracy. Results: docs/seq2seq.md.
operation: modular_add
modulus: 53
minint: 0
maxint: 52
base: 53
input_layout: bare
train_size: 983
seed: 1

architecture: encoder_only
enc_emb_dim: 64
n_enc_layers: 1
n_enc_heads: 4
n_positions: 3

optimizer: adam_warmup,lr=0.003,beta2=0.98,weight_decay=0.8,warmup_updates=10
batch_size: 256
epoch_size: 25600
max_epoch: 70
eval_size: 500
report_loss_every: 20
log_axis: true
