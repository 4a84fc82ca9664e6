# As flickr_style, at the backbone's full size, for longer, and with a text branch that reads the captions of the
# nearest training photos.
# For public data such as Flickr8k: the model carries its training captions. Results: docs/caption.md.
rm_punc: true

input_encoding_size: 256
rnn_size: 256
att_hid_size: 128
use_bn: true
feature_length: 6
photo_shortcut: true
frequency_bias: true
word_gate: false
retrieve_photos: 10
copy_words: true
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
learning_rate_decay_rate: 0.6

self_critical_after: 5
max_epochs: 7
baseline: mean
train_sample_n: 4
rl_temperature: 0.25 # at 1, an epoch only sharpens the samples, and the styles grow alike
rl_learning_rate: 0.0001
ending_penalty: 1.5
guidance: 1.2 # reinforcement learning makes the humorous captions plainer
losses_log_every: 50
