"""From the data flags to a training corpus, in the order of the work:

dataset    the whole of it, as the script calls it, with the checks that come before training
locating   which files the flags name
folders    which sets lie in a data folder
caches     the three cached stages: held-out lines, vocabularies and the corpus
splits     which pairs are held out
cleaning   which of the others are dropped
batching   sorting the pairs, and cutting them into batches
corpus     the batches in HDF5
mixture    several corpora as one, with weights and tags
defaults   the settings that follow from the corpus
"""
