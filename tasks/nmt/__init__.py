"""What `train_nmt.py` takes as given: text formats, batches, scorers and stored models.

What an experiment meets:

    batch          the examples of an update, and the tensors that the model reads
    updates        which batches make up each update
    sampling       dynamic sentence sampling
    augmenting     pairs that are varied each epoch
    splitting      subword sampling
    likeness       the mark on pairs that are unlike the dev set
    consensus      the choice among samples, by minimum Bayes risk
    fused_loss     the loss without all logits in memory, for as long as that gives the same result
    scoring        loss, error, BLEU and chrF, and which way each is better
    vocabulary     text to ids and back

Text:

    text           parallel files, line for line
    columns        parallel text in a table
    tags           reserved tokens that name a language or a corpus
    subwords       learning and reading SentencePiece models
    vocabulary_io  the vocabularies that flags name
    embeddings     pretrained embeddings
    paragraphs     splitting a line into sentences, and joining their translations
    dev            a set to validate or evaluate on
    demo           synthetic data
    data/          from the data flags to a cached corpus

Stored models, and the verbs that use them:

    checkpoint_io  reading and writing a model with its vocabularies
    weights        averaging, pruning and growing
    eval_set       which set `eval` scores
    predict_io     the inputs and outputs of `predict`, `rank` and `prune`
    export         export to CTranslate2
    neutron/       Neutron's files and flags
"""
