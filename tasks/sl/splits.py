"""Which games are trained on, and which are scored. No held-out game is trained on, in any copy or at any stage."""

from argparse import Namespace
from collections.abc import Callable, Hashable, Iterable, Sequence

import numpy as np

from common.cli.errors import InputError
from common.data import held_out
from common.data.skipped import Skipped
from common.logs import log
from common.storage import checkpoints, paths, stored
from common.storage.stored import Checkpoint
from tasks.sl import sources
from tasks.sl.board import phase_number
from tasks.sl.corpus import Corpus
from tasks.sl.data import RATING_FILTERS, Dataset
from tasks.sl.preparing import Tolerance, hash_of
from tasks.sl.sources import Sources

PAST_THE_OPENING = phase_number("S1903M")  # from here on, separate games do not have the same board and orders
CHOOSING = "limit_n_games", "val_set_pct"
# What chose among a run's games and rows says nothing about other games.
UNFILTERED = {
    "limit_n_games": None, "metadata_path": None, "min_rating_percentile": 0, "min_total_games": 0,
    "only_with_min_final_score": 0, "exclude_n_holds": None, "valid_missing_orders": None,
    "return_hold_for_invalid": False, "skip_unreadable": False,
}  # fmt: skip

# Hashes of all a game's positions, and of those that give it away: a game that has one of them is the same game.
Marks = tuple[list[int], list[int]]


def _marks(corpus: Corpus, game: int) -> Marks:
    span = slice(*corpus.bounds[game : game + 2])
    contents = corpus.content[span]
    return contents.tolist(), [int(contents[-1]), *contents[corpus.phase[span] >= PAST_THE_OPENING].tolist()]


def _format_1_marks(corpus: Corpus, game: int) -> Marks:
    """A run that began in format 1 keeps its split, which knew the stages of a game only by their id."""
    trail = _trail(corpus, game, by_id=True).tolist()
    fingerprint = int(corpus.fingerprint[game])
    return [*trail, fingerprint], [trail[-1], fingerprint]


def _trail(corpus: Corpus, game: int, by_id: bool) -> np.ndarray:
    """For each position, a hash of how the game had gone up to it."""
    start = hash_of(ascii(corpus.names[game][0]).encode()) if by_id else 0
    return corpus.content[slice(*corpus.bounds[game : game + 2])].cumsum() + np.uint64(start)


def last_saves(corpus: Corpus, first_format: int) -> np.ndarray:
    """(games,) False for a game that is only the beginning of another."""
    trails = [_trail(corpus, game, by_id=first_format == 1) for game in range(len(corpus.names))]
    went_on = np.isin([trail[-1] for trail in trails], np.concatenate([trail[:-1] for trail in trails]))
    if went_on.any():
        log.info("leaving out %d earlier saves of games that go on in later ones", went_on.sum())
    return ~went_on


def _apart_from(
    corpus: Corpus,
    games: np.ndarray,
    others: Iterable[Marks],
    set_name: str,
    enforced: bool = True,
    marks: Callable[[Corpus, int], Marks] = _marks,
) -> np.ndarray:
    """These games of the corpus, less the copies and the earlier and later saves of the `others`."""
    skipped = Skipped()
    held = held_out.HeldOut("game(s)", skipped, enforced)
    for positions, telling in others:
        held.add((("any", mark) for mark in positions), set_name)
        held.add((("telling", mark) for mark in telling), set_name)
    admitted = games.copy()
    for game in np.flatnonzero(games).tolist():
        positions, telling = marks(corpus, game)
        contents: list[Hashable] = [*(("any", mark) for mark in telling), *(("telling", mark) for mark in positions)]
        shared = next((content for content in contents if content in held), None)
        admitted[game] = held.admits(shared, repr(corpus.names[game][0]))
    held.check_rest(corpus.origin)
    skipped.report()
    return admitted


def _all_marks(corpus: Corpus, marks: Callable[[Corpus, int], Marks] = _marks) -> Iterable[Marks]:
    return (marks(corpus, game) for game in range(len(corpus.names)))


def read(files: Sequence[str], args: Namespace, title: str, tolerance: Tolerance, limit: int | None = None) -> Corpus:
    corpus = Corpus(files, args, tolerance, limit)
    if not corpus.names:
        raise InputError(f"{corpus.origin}: no usable game ({corpus.skipped.summary() or 'no file holds any'})")
    corpus.report(title)
    return corpus


def _scored_tolerance(args: Namespace) -> Tolerance:
    return Tolerance.BAD_GAMES if args.skip_unreadable else Tolerance.NOTHING


def _training_games(args: Namespace, files: Sources, first_format: int) -> tuple[Corpus, np.ndarray]:
    """Those that are no test games."""
    tolerance = Tolerance.BAD_FILES if first_format == 1 else Tolerance.BAD_GAMES
    corpus = read(files.train, args, "train", tolerance, args.limit_n_games)
    games = last_saves(corpus, first_format)
    if files.test:
        test = Corpus(files.test, args, tolerance)
        log.info("never trained on: the %s games of %s", f"{len(test.names):,}", test.origin)
        games = _apart_from(corpus, games, _all_marks(test), "the test set", enforced=first_format > 1)
    return corpus, games


def _held_out_share(corpus: Corpus, games: np.ndarray, share: float) -> np.ndarray:
    numbers = np.flatnonzero(games)
    if len(numbers) < 2:
        raise InputError("one game cannot be split; add games, --val_set_path or --skip_validation")
    count = min(max(1, round(share * len(numbers))), len(numbers) - 1)
    chosen = np.zeros_like(games)
    chosen[held_out.choose(numbers, lambda game: int(corpus.fingerprint[game]), count)] = True
    return chosen


def _validation_games(
    args: Namespace, files: Sequence[str], first_format: int, tolerance: Tolerance
) -> tuple[Corpus, np.ndarray]:
    corpus = read(files, args, "valid", tolerance, args.limit_n_games)
    return corpus, last_saves(corpus, first_format)


def prepare(args: Namespace, files: Sources, first_format: int) -> tuple[Dataset, Dataset | None]:
    """The training and the validation set. A run that began in format 1 keeps its games and rows."""
    current = first_format > 1
    if current:
        _check_rating_filters(args)
    if files.valid:  # first, so that a fault in these is found before the long wait
        if not current:
            tolerance = Tolerance.BAD_FILES
        elif args.skip_validation:
            tolerance = Tolerance.BAD_GAMES
        else:
            tolerance = _scored_tolerance(args)
        valid, chosen = _validation_games(args, files.valid, first_format, tolerance)
    corpus, games = _training_games(args, files, first_format)

    others: Iterable[Marks] = []
    if files.valid:
        if not current:
            earlier_marks = _all_marks(valid, _format_1_marks)
            games = _apart_from(corpus, games, earlier_marks, "the validation set", marks=_format_1_marks)
        is_whole = len(valid.names) != args.limit_n_games
        others = _all_marks(valid if is_whole else Corpus(files.valid, args, max(tolerance, Tolerance.BAD_GAMES)))
    elif not args.skip_validation:
        valid = corpus
        chosen = _held_out_share(corpus, games, args.val_set_pct)
        games = games & ~chosen
        others = (_marks(corpus, game) for game in np.flatnonzero(chosen).tolist())
    games = _apart_from(corpus, games, others, "the validation set", enforced=current)

    training = Dataset(corpus, games, args, "train", training=True)
    if args.skip_validation:
        return training, None
    return training, _scored_set(valid, chosen, args, first_format, named=bool(files.valid))


def _scored_set(corpus: Corpus, games: np.ndarray, args: Namespace, first_format: int, named: bool) -> Dataset:
    """A run that began in format 1 keeps its rows, so that `eval` repeats its records. It did not know `skip`."""
    scored = first_format > 1 or args.valid_missing_orders == "skip"
    dataset = Dataset(corpus, games, args, "valid", training=False, scored=scored)
    if named and corpus.unreadable_games:
        dataset.coverage["n_unreadable_games"] = corpus.unreadable_games
    return dataset


def _check_rating_filters(args: Namespace) -> None:
    if not args.metadata_path and (names := [name for name in RATING_FILTERS if getattr(args, name)]):
        raise InputError(
            f"{' and '.join(names)} cannot choose players without their ratings. Give --metadata_path, or use all "
            f"players with {' '.join(f'--{name} 0' for name in names)}"
        )


def validation_inputs(files: Sources) -> list[str]:
    """The data on which validation scores depend, and what picks the held-out games."""
    held_out_of_training = [] if files.valid else ["train_set_path", "the test set", "val_set_pct"]
    return ["val_set_path", "metadata_path", *held_out_of_training]


def evaluation_set(args: Namespace, checkpoint: Checkpoint) -> Dataset:
    """The games of `--input`, or else the validation set of the checkpoint's run."""
    args = Namespace(**vars(args))
    dataset = _given_set(args) if args.input else _own_validation_set(args, checkpoint)
    # Without metadata in training that input was always 0. With it, a game that has none here speaks for itself.
    if not checkpoint.settings["metadata_path"]:
        dataset.press = np.zeros_like(dataset.press)
    elif not args.metadata_path:
        dataset.press = dataset.corpus.press
    return dataset


def _given_set(args: Namespace) -> Dataset:
    if "val_set_path" in args.typed:
        raise InputError("give the games to score as --input alone, without --val_set_path")
    files = sources.scored_files(args.input, args)
    vars(args).update({name: value for name, value in UNFILTERED.items() if name not in args.given})
    _check_rating_filters(args)
    if args.use_player_ratings and not args.metadata_path:
        raise InputError("this model is shown the players' ratings; give those of these games as --metadata_path")
    corpus, games = _validation_games(args, files, checkpoints.FORMAT_VERSION, _scored_tolerance(args))
    return _scored_set(corpus, games, args, checkpoints.FORMAT_VERSION, named=True)


def _own_validation_set(args: Namespace, checkpoint: Checkpoint) -> Dataset:
    first_format = checkpoint.content["first_format"]
    has_files = "val_set_path" in checkpoint.content["data"]
    if args.skip_validation and not has_files:
        raise InputError("this run held no games out; name some with --input")
    game_paths = args.val_set_path if has_files else args.train_set_path
    if paths.has_hidden([game_paths or args.data_dir, args.metadata_path]):
        raise InputError("away from its run folder, this model does not know where its games are; give --input")
    if args.typed.intersection(RATING_FILTERS):
        _check_rating_filters(args)
    if "encoding" not in args.given:
        args.encoding = checkpoint.settings.get("encoding", "utf-8")
    files = Sources([], sources.validation_files(args), []) if has_files else sources.locate(args, first_format)
    digests = sources.digests(Namespace(**vars(args) | {"value_dir": None}), files, first_format)
    compared = ["val_set_path", "metadata_path", *([] if has_files else ["train_set_path", "the test set"])]
    stored.check_own_validation(checkpoint, args, CHOOSING, {name: digests.get(name) for name in compared})
    if has_files:
        corpus, games = _validation_games(args, files.valid, first_format, _scored_tolerance(args))
    else:
        corpus, games = _training_games(args, files, first_format)
        games = _held_out_share(corpus, games, args.val_set_pct)
    return _scored_set(corpus, games, args, first_format, named=has_files)
