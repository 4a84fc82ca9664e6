"""What reads the flags and files of Neutron (Xu and Liu 2019).

flags   its settings that are spelled differently here, or have no meaning
files   `.vcb` vocabularies, and `.h5` data and embeddings
model   `.h5` models, under the names of our weights
"""
