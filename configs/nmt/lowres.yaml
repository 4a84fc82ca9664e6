# A few thousand to 20,000 pairs of any two languages, in minutes on a CPU. Results: docs/nmt.md.
#   python train_nmt.py --config lowres --data_dir americas/bzd --src_lang es --tgt_lang bzd
vocab_size: 600  # short pieces, as most words are seen once or never
share_emb: true

isize: 128
ff_hsize: 256
nhead: 4
nlayer: 2
computation_order: v2
drop: 0.1
attn_drop: 0
act_drop: 0
subword_drop: 0.05
join_share: 0.4
copy_share: 0.55
unlike_share: 0.5

optimizer: muon
lr: 8e-3
weight_decay: 0.1
schedule: linear
warm_step: 50
max_tokens_gpu: 384
tokens_optm: 2000
micro_batch: 2048
max_steps: 3000
maxrun: 10000
valid_every: 1000
earlystop: none

dev_beam_size: 1
best_metric: chrf
beam_size: 5
length_penalty: avg
search: mbr
mbr_samples: 32
top_k: 20
