# A small, quick model of values alone, for search. Results: docs/sl.md.
#   python train_sl.py --config droidippy_value --data_dir games
train_set: [train*, extra*]
missing_orders: hold  # so that such a position is kept

has_policy: false
use_history: false  # else search would prefer orders that look like a winner's, whatever they achieve
use_year: true
use_counts: true
prev_order_emb_size: 1
inter_emb_size: 32
num_blocks: 3
num_heads: 2
ff_channels: 128
norm_first: true
distance_bias: true

value_decoder_extract_from_encoder: true
value_softmax: true
value_loss_use_cross_entropy: true
value_loss_weight: 1
value_horizon: 4  # a game has one final score, but many years ahead to learn from
training_permute_powers: true

batch_size: 384
optimizer: muon
lr: 6e-3
weight_decay: 0.1
schedule: linear
warmup_steps: 50
max_steps: 2400
log_every: 100
periodic_every: none
