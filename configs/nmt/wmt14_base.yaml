# Neutron's Transformer base on WMT14 English-German, for GPUs. Published: BLEU 28.07 on tokenised, cased
# newstest2014, from the mean of the last periodic models. This project has not run it.
#   torchrun --standalone --nproc_per_node 2 train_nmt.py --config wmt14_base --data_dir wmt14
# The folder holds tokenised train.{en,de} and newstest2013.{en,de}. Text with `@@ ` BPE is used as it is; otherwise
# 32,000 joint pieces are learned.
dev_set: [newstest2013, dev, valid]
vocab_size: 32000
share_emb: true
deduplicate: true
forbidden_indexes: auto
bleu_tokenize: if_raw  # tokenised text is scored as it is

isize: 512
nlayer: 6
drop: 0.1
label_smoothing: 0.1

# On this corpus, tokens_optm and warm_step default to Neutron's 25,000 and 8,000.
max_steps: 100000
save_every: 1500
num_checkpoint: 4
beam_size: 4
