"""All of `train_mrp.py` that is not the experiment.

Graphs and their files:

    graphs          a graph, and its MRP form
    notation        PENMAN and Graphviz
    banks/          sentiment JSON, SBN and SDP
    writing         graphs in any of these formats
    reading         files of graphs or sentences
    locating        which files the flags name
    splits          which graphs are trained on, and which held out
    demo            a synthetic graph bank

From graphs to examples:

    tokens          a sentence's tokens and lemmas
    encoders        the pretrained encoder, and its subwords
    frameworks      what differs between frameworks
    describing      the description of a new framework, from its graphs
    numerals        reading tokens as a number
    rules           how a label is made from tokens
    lexicon         which labels and constants the training graphs allow
    inventory       what the heads of a framework choose from
    spec            the encoder and the inventories that a model is built on
    examples        a sentence and its target as arrays
    dataset         the training examples, in the cache
    pieces          sentences to parse, and windows of long ones
    batch           examples as tensors
    matching        which query stands for which gold node
    checkpoint_io   the settings that a stored model brings

Back to graphs, and their scores:

    decoding        from probabilities to a well-formed graph
    ceiling         what a perfect model would give
    pairing         which system graph answers which gold graph
    correspondence  the best mapping between two graphs' nodes
    metric          the MRP metric
    smatch          Smatch
    span_metrics    SF1, and the labelled F1 of SDP and of UCCA
    scoring         all the metrics together
    errors          confusions, and drawings of the worst parses
    validation      what a run records of them
"""
