"""All of `train_seq2seq.py` that is not the experiment.

The problem:

    encoding        integers and arrays as tokens, and back
    operations      the built-in problems, and how their operands are drawn
    number_theory   the Möbius function and Collatz steps
    functions       operations and checkers in a user's file
    problem         the flags' encoding, generated examples, and what a model can hold
    finite          training on a share of a problem's inputs, or on a fixed set
    task_list       the entries of --tasks, and the settings of each

Files of examples:

    integers        integers as people write them
    columns         which columns of a table are inputs and outputs
    reading         token lines, tables and JSON lines as examples
    corpus          a training file in the cache
    data            what one task is trained and evaluated on
    mixture         all of a run's tasks together
    export          writing generated examples
    predict_io      what `predict` and `convert` read and write

Training and evaluation:

    batch           examples as tensors
    optimizer_spec  the strings of --optimizer
    classes         the classes by which accuracy is broken down
    scoring         the scores of an evaluation set
    metrics         their names, and those that choose models
    inspection      states and attention weights, as files and PCA plots
    pictures        the drawings themselves
    checkpoint_io   stored models, and the settings that they bring
    starting        what a launch starts from
    int2int/        Int2Int's flags, folders, logs and checkpoints
"""
