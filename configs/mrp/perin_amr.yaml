# PERIN's published base settings for AMR, for a GPU and the MRP 2020 data as --data_dir; the rest are the defaults.
# Its large model: --encoder FacebookAI/xlm-roberta-large
frameworks: [amr:eng, amr:zho]
batch_size: 8
accumulation_steps: 4
query_length: 3
