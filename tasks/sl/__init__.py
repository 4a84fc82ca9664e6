"""All of `train_sl.py` that is not the experiment.

The game:

    board          the standard map, phases and final scores
    orders         the vocabulary of orders
    engine         legal orders and adjudication, by the `diplomacy` package
    positions      a phase as arrays, with its candidates and targets

Files of games:

    spelling       orders as people write them
    saved_games    games in JSON
    droidippy      games in Droidippy's text
    typed          positions as a player types them
    reading        any file of games
    metadata       ratings, press, and values by phase
    sources        which files the flags name
    preparing      encoding games for the cache
    workers        doing so on several cores
    corpus         the cached positions
    splits         which games are trained on, and which held out
    data           which rows of them are used
    demo           synthetic games

Training and use:

    views          a position as the model is to see it, with augmentation
    features       the model's inputs
    batch          views as tensors
    probe          a made-up game for the checks
    scoring        validation metrics
    pictures       accuracy by province
    checkpoint_io  stored models, and the settings that they bring
    predict_io     the questions and answers of `predict`
    advice         one power's answer as a table
    cicero_flags   Cicero's options that have another form here

Playing:

    lookahead      the game of one phase, which search solves
    bots           what a player is asked, and the scripted ones
    programs       a user's function as a player
    seats          players by their names
    play           whole games
    tournament     many of them, which outlast a stop
    standings      their scores
    replay         a game as a page
"""
