# Flickr8k with FlickrStyle's humorous and romantic captions, one model for three styles, on two CPU cores.
# Give --data_dir, or --images and --captions. Results: docs/caption.md.
rm_punc: true
image_size: 160 # half the time of the backbone's own 224

input_encoding_size: 256
rnn_size: 256
att_hid_size: 128
use_bn: true
feature_length: 6
photo_shortcut: true
frequency_bias: true
word_gate: false
drop_prob_lm: 0.3

batch_size: 48
min_epoch_updates: 100 # a few dozen photos are gone through several times an epoch
seq_per_img: none
optim: adamw
optim_beta: 0.98
weight_decay: 0.05
learning_rate: 0.003
learning_rate_decay_start: 1
learning_rate_decay_every: 1
learning_rate_decay_rate: 0.5

self_critical_after: 4
max_epochs: 6
baseline: mean
train_sample_n: 4
rl_temperature: 0.25 # at 1, an epoch only sharpens the samples, and the styles grow alike
rl_learning_rate: 0.0001
ending_penalty: 1
guidance: 0.6
losses_log_every: 50
