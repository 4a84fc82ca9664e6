"""Formats, batches, scorers and demo data of `train_nmt.py`."""
