# A synthetic grammar with AMR-like graphs, and a small encoder trained from nothing. Needs no download.
demo_sentences: 1500
encoder: scratch
encoder_freeze_embedding: false
char_embedding: false
rule_min_overlap: 3

query_length: 3
n_layers: 2
n_attention_heads: 4
hidden_size_ff: 128
relative_positions: 8
n_mixture_components: 2
hidden_size_edge_presence: 48
hidden_size_edge_label: 32

dropout_label: 0
dropout_edge_presence: 0
dropout_edge_label: 0
dropout_property: 0
dropout_top: 0
dropout_transformer: 0
dropout_transformer_attention: 0
dropout_encoder: 0
label_smoothing: 0.02
grad_norm_every: 8
grad_norm_lr: 0.005

min_epochs: 6
accumulation_steps: 1
schedule: linear
warmup_steps: 30
encoder_learning_rate: 3e-3
encoder_delay_steps: 0
decoder_learning_rate: 4e-3
log_every: 50
