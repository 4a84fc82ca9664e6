"""Users' data, on its way to a model.

lines        lines of text, in any encoding or compression
tables       delimited tables
json_values  JSON and JSON lines
letters      what belongs to a word
skipped      the count of what was left out
held_out     keeping validation and test examples out of training
limits       defaults that follow the data
cache        prepared data in HDF5
pretrained   Hugging Face models
"""
