vocab_size: 600
share_emb: true

isize: 128
ff_hsize: 256
nhead: 4
nlayer: 3
computation_order: v2
drop: 0.2
attn_drop: 0
act_drop: 0
word_drop: [0.05, 0.1]
subword_drop: 0.1

optimizer: muon
lr: 8e-3
weight_decay: 0.1
schedule: linear
warm_step: 50
max_tokens_gpu: 384
tokens_optm: 2000
micro_batch: 2048
max_steps: 600
maxrun: 10000
valid_every: 600
earlystop: none

dev_beam_size: 1
best_metric: chrf
beam_size: 5
length_penalty: avg
