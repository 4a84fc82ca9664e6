# Go on from a trained model with a small corpus. The model brings its shape and its vocabulary.
#   python train_nmt.py --config finetune --init_from runs/parent --train_src train.es --train_tgt train.cni --grow_vocab 200
drop: 0.2
attn_drop: 0
act_drop: 0

optimizer: adamw
lr: 1e-3
schedule: linear  # the warm-up and the size of an update follow the data
clip_grad_norm: 1
max_tokens_gpu: 384
maxrun: 10

dev_beam_size: 1
best_metric: chrf
beam_size: 5
length_penalty: avg
