# Synthetic scenes in three styles, with dense captions: cross-entropy, then SCST. Needs no download.
demo_scenes: 1500
backbone: pixels
feature_grid: 4
max_length: 14

input_encoding_size: 32
rnn_size: 64
att_hid_size: 32
use_bn: true
frequency_bias: true
drop_prob_lm: 0

batch_size: 48
seq_per_img: 1
learning_rate: 0.008
learning_rate_decay_start: 2
learning_rate_decay_every: 1
learning_rate_decay_rate: 0.6
max_epochs: 7

self_critical_after: 6
baseline: mean
train_sample_n: 3
rl_learning_rate: 0.0002
losses_log_every: 40
