# PERIN's published base settings for DRG, for a GPU and the MRP 2020 data as --data_dir; the rest are the defaults.
# Its large model: --encoder FacebookAI/xlm-roberta-large
frameworks: [drg:eng, drg:deu]
encoder_delay_steps: 250
warmup_steps: 1000
n_layers: 2
