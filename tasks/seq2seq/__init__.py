"""Encodings, operations, files, scorers and pictures of `train_seq2seq.py`."""
