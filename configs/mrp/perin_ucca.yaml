# PERIN's published base settings for UCCA, for a GPU and the MRP 2020 data as --data_dir; the rest are the defaults.
# Its large model: --encoder FacebookAI/xlm-roberta-large
frameworks: [ucca:eng, ucca:deu]
encoder_delay_steps: 250
warmup_steps: 1000
n_layers: 2
char_embedding: false
label_smoothing: 0.01
