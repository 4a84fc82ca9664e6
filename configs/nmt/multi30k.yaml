# Multi30k English-German on two CPU cores, at the shape of Transformer-Tiny (Wu et al. 2021). Results: docs/nmt.md.
#   torchrun --standalone --nproc_per_node 2 train_nmt.py --config multi30k --data_dir multi30k/data/task1/tok
vocab_size: 4000
share_emb: true
forbidden_indexes: auto
bleu_tokenize: if_raw  # tokenised text is scored as it is

isize: 128
ff_hsize: 256
nhead: 4
nlayer: 4
drop: 0.25
attn_drop: 0
act_drop: 0
word_drop: [0.05, 0.1]

optimizer: muon
lr: 8e-3
weight_decay: 0.1
schedule: linear
warm_step: 100
max_tokens_gpu: 384  # small batches, so that each update mixes sentence lengths
tokens_optm: 3000
micro_batch: 2048  # two passes a process, each over similar lengths
max_steps: 8000
decay_steps: 8800  # change it with max_steps; the rate stops short of 0, as the average does the rest
save_every: 160  # about an epoch; `average` the last ten
num_checkpoint: 10
valid_every: 800
earlystop: none

dev_beam_size: 1
beam_size: 5
length_penalty: avg
