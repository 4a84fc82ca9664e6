# Teach a trained model the styles and words of a small caption file. It keeps its old styles, without their data.
#   python train_caption.py --config finetune --init_from runs/parent --images photos --captions romantic.csv
# The model brings its shape and its backbone. Results: docs/caption.md.
rehearsal_weight: 6
freeze_photo_layers: true # a few photos would only teach them to forget
guidance: 1 # a style from few captions is diffuse, and without this a beam finds a factual one
drop_prob_lm: 0.3

batch_size: 16
seq_per_img: none
optim: adamw
optim_beta: 0.98
learning_rate: 0.001
style_lr_factor: 40
learning_rate_decay_start: 2
learning_rate_decay_every: 1
learning_rate_decay_rate: 0.6

# Six passes over the data, or 120 updates if that is more.
max_epochs: 6
min_epoch_updates: 20
val_share: 0.1
language_eval: false # the loss chooses best.pth, since the CIDEr of a few photos is mostly noise
