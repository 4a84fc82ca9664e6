vocab_size: 4000
share_emb: true
forbidden_indexes: auto
bleu_tokenize: none

isize: 128
ff_hsize: 256
nhead: 4
nlayer: 4
drop: 0.25
attn_drop: 0
act_drop: 0

optimizer: muon
lr: 8e-3
weight_decay: 0.1
schedule: linear
warm_step: 100
max_tokens_gpu: 384
tokens_optm: 3000
max_steps: 6000
earlystop: none

dev_beam_size: 1
beam_size: 5
length_penalty: 1.0
