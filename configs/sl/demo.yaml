# Synthetic games of a scripted bot, whose orders a small model learns in about a minute.
demo_games: 60
val_set_pct: 0.1

inter_emb_size: 24
num_blocks: 2
num_heads: 2
norm_first: true
distance_bias: true
use_counts: true
prev_order_emb_size: 4
lstm_size: 32
order_emb_size: 8
featurize_output: true
relfeat_output: true
tactics_size: 32
value_decoder_extract_from_encoder: true
value_softmax: true

batch_size: 128
optimizer: muon
lr: 1e-2
schedule: linear
warmup_steps: 20
max_steps: 300
log_every: 50
periodic_every: none
