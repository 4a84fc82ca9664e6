# PERIN's published base settings for PTG, for a GPU and the MRP 2020 data as --data_dir; the rest are the defaults.
# Its large model: --encoder FacebookAI/xlm-roberta-large
frameworks: [ptg:eng, ptg:ces]
query_length: 3
