# The published 3M sizes with the word gate, then adaptive SCST. About 395 M parameters with dense captions: for GPUs.
# Give --data_dir (train.json, val.json, test.json and the photos) and, if you have them, --densecap_dir.
input_encoding_size: 1024
rnn_size: 2048
att_hid_size: 512

batch_size: 512 # 128 on each of four GPUs
min_epoch_updates: 100
learning_rate: 2e-4
learning_rate_decay_start: 0
learning_rate_decay_every: 2
scheduled_sampling_start: 0
scheduled_sampling_increase_every: 2
scheduled_sampling_max_prob: 0.5

self_critical_after: 15
max_epochs: 20 # the published 15 would end before reinforcement learning starts
baseline: adaptive
