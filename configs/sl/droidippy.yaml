# A few thousand human games on one or two CPU cores. Results: docs/sl.md.
#   python train_sl.py --config droidippy --data_dir games
train_set: [train*, extra*]
missing_orders: skip
valid_missing_orders: drop  # as Cicero does: only complete rows of legal orders are scored
exclude_n_holds: 3
minor_phase_share: 0.25  # they cost as much as a movement phase, and hold a fifth of the orders

use_year: true
use_counts: true
prev_order_emb_size: 4
featurize_prev_orders: true
inter_emb_size: 64
num_blocks: 4
num_heads: 4
ff_channels: 256
norm_first: true
distance_bias: true

lstm_size: 128
order_emb_size: 32
featurize_output: true
relfeat_output: true
tactics_size: 64

value_decoder_extract_from_encoder: true
value_softmax: true
value_loss_weight: 0.95  # squared errors of shares are small

batch_size: 384
optimizer: muon
lr: 6e-3
weight_decay: 0.1
schedule: linear
warmup_steps: 50
max_steps: 4000
log_every: 50
periodic_every: none
