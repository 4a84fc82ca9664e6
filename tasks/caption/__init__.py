"""All of `train_caption.py` that is not the experiment.

Caption files:

    entries        the entries of a file, whether JSON, a table or lines
    columns        which field is the photo, the caption, the style and the split
    layouts        every layout that is read, as records
    prepared       the label files of 3M and ImageCaptioning.pytorch
    records        the captions of one photo in one style
    splits         which split a record is in
    inputs         from flags to records
    demo           synthetic scenes

Photos:

    photos         finding, telling apart and decoding them
    backbone       the frozen network that gives their features
    feature_store  the cache of those features
    feature_files  features that were extracted elsewhere
    sources        which of the two a record's features come from

Training:

    text           words, their ids, and the way back to text
    spec           the vocabulary, styles and widths that a model is built on
    fitting        what the training captions decide
    retrieval      the captions of the nearest training photos
    corpus         the data of a run
    eval_set       the data of `eval`
    data           records as items, and the order of training
    batch          items as tensors
    recurrent      a fast path for the LSTMs' matrices
    constraints    the words that a caption may not go on with
    checkpoint_io  the settings that a stored model brings

Scores and results:

    ptb            the scorers' tokens
    ngrams         CIDEr-D and BLEU on ids
    scoring        the metrics
    judge          the classifier behind style accuracy
    reward         the reward of reinforcement learning
    requests       what `predict` is asked to caption
    predictions    files of predictions
    gallery        a page of photos with their captions
"""
