# The joint policy of Cicero (Meta FAIR Diplomacy Team 2022), for 32 GPUs. Give --data_dir and --metadata_path.
# Without ratings, give --min_rating_percentile 0 --min_total_games 0.
min_rating_percentile: 0.5
min_total_games: 5
exclude_n_holds: 3
valid_missing_orders: drop  # as published: only complete rows of legal orders are scored

featurize_prev_orders: true
inter_emb_size: 112
num_blocks: 10
num_heads: 8
ff_channels: 224
activation: gelu
encoder_dropout: 0.3

lstm_size: 200
lstm_layers: 2
lstm_dropout: 0.3
featurize_output: true
relfeat_output: true

value_decoder_use_weighted_pool: true
value_decoder_activation: gelu
value_decoder_init_scale: 0.01
value_softmax: true
value_loss_weight: 0.5
num_scoring_systems: 2
training_permute_powers: true

all_powers: true
all_powers_add_single_chances: 4
all_powers_add_double_chances: 4
with_order_conditioning: true
power_conditioning_prob: 0.5
power_conditioning_min_num_power: 1
power_conditioning_max_num_power: 1

batch_size: 16000  # 500 on each GPU
lr: 2e-3
lr_decay: 0.99
warmup_epochs: 10
num_epochs: 400
clip_grad_norm: 0.5
value_decoder_clip_grad_norm: 0.5
auto_mixed_precision: false
