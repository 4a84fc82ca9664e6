"""What each field fixes: file formats, rules, scorers and demo data. Each package is private to its script.

nmt/      parallel text, vocabularies, BLEU, and Neutron's files
seq2seq/  integer problems, their encodings and scores, and Int2Int's files
sl/       Diplomacy games, positions, orders and bots
caption/  photos, captions, their metrics and rewards
mrp/      meaning graphs, labelling rules and the MRP metric
"""
