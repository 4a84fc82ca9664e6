# AMR from about a thousand graphs (The Little Prince), on two CPU cores. Results: docs/mrp.md.
# Give --data_dir, or --train_data and --dev_data.
frameworks: amr
encoder: FacebookAI/roberta-base
char_embedding: false
rule_min_overlap: 3

query_length: 2
hidden_size: 192
n_layers: 2
n_attention_heads: 4
hidden_size_ff: 384
activation: gelu
relative_positions: 16
n_mixture_components: 1
hidden_size_anchor: 96
hidden_size_edge_presence: 128
hidden_size_edge_label: 64
hidden_size_edge_attribute: 32

dropout_label: 0.2
dropout_anchor: 0.2
dropout_edge_presence: 0.2
dropout_edge_label: 0.2
dropout_edge_attribute: 0.2
dropout_property: 0.2
dropout_top: 0.3
dropout_transformer: 0.1
dropout_transformer_attention: 0
dropout_encoder: 0.1
label_smoothing: 0.02
grad_norm_lr: 0.005
grad_norm_every: 8

min_epochs: 21
batch_size: 16
accumulation_steps: 1
optimizer: muon
schedule: linear
warmup_steps: 100
encoder_learning_rate: 1e-4
encoder_delay_steps: 50
encoder_freeze_layers: 6
layerwise_lr_decay: 0.85
decoder_learning_rate: 2e-3
decoder_weight_decay: 0.01
validate_every: 3
log_every: 50
