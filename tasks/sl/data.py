"""Which games the flags name, and which of their rows are used. A row is one power's orders in one phase."""

import fnmatch
import os
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from common import cache
from common.batches import keyed_rng
from common.distributed import World
from common.errors import InputError
from common.logs import log
from tasks.sl import demo, metadata, reading
from tasks.sl.board import LOCATIONS, PHASES_OF_A_YEAR, final_scores
from tasks.sl.corpus import Corpus, listing
from tasks.sl.orders import NO_ORDER, WAIVE, vocabulary
from tasks.sl.positions import DISLODGED_TYPE, UNIT_TYPE, UNKNOWN_ORDER, Note, Position

PATHS = "data_dir", "train_set_path", "val_set_path", "metadata_path", "value_dir"
FINDING = "train_set", "val_set"
RATING_FILTERS = "min_rating_percentile", "min_total_games"
SHOWN_PATHS = 6
KIND_OF_PHASE = np.array([name[1] for name in PHASES_OF_A_YEAR])


class Example(NamedTuple):
    position: Position
    valid: np.ndarray  # (7,) whose orders are all known and legal
    used: np.ndarray  # (7,) who is valid and strong, and so has a row
    scores: np.ndarray  # (2, 7) SoS and DSS
    draw_size: bool
    press: bool
    ratings: np.ndarray  # (7,)


class Dataset:
    """The rows of a corpus's chosen `games` that pass the filters."""

    def __init__(self, corpus: Corpus, games: np.ndarray, args: Namespace, title: str, training: bool) -> None:
        self.corpus, self._args = corpus, args
        self._fills = (args.missing_orders if training else args.valid_missing_orders) == "hold"
        self._seats = metadata.read_seats(args.metadata_path, corpus.names)
        wants_values = training and args.value_dir
        self._values = metadata.read_values(args.value_dir, corpus, Path(args.cache_dir)) if wants_values else None
        self.kind = KIND_OF_PHASE[corpus.phase % len(PHASES_OF_A_YEAR)]  # M, R or A

        dropped: dict[str, int] = {}
        left = (corpus.steps > 0) & games[corpus.game, None]
        for reason, rows in self._invalid().items():
            dropped[reason], left = int((left & rows).sum()), left & ~rows
        self._valid = left
        for reason, seats in self._weak().items():
            dropped[reason], left = int((left & seats[corpus.game]).sum()), left & ~seats[corpus.game]
        self._used = left
        self.rows = left.sum(1, dtype=np.int8)  # of each position
        self.indices = np.flatnonzero(self.rows)
        if not len(self.indices):
            raise InputError(f"{title}: no usable row; dropped: {listing(dropped)}")
        sizes = f"{int(self.rows.sum()):,} rows of {len(self.indices):,} positions in {int(games.sum()):,} games"
        log.info("%s: using %s; rows dropped: %s", title, sizes, listing(dropped))

    def _invalid(self) -> dict[str, np.ndarray]:
        args, adjusting = self._args, (self.kind == "A")[:, None]

        def noted(note: Note) -> np.ndarray:
            return (self.corpus.notes & int(note)) > 0

        many = self.corpus.steps >= (np.inf if args.exclude_n_holds is None else args.exclude_n_holds)
        # Records omit unused builds, so silence is a waiver if the power did order in the movement before.
        last_movement = np.maximum.accumulate(np.where(self.kind == "M", np.arange(len(self.kind)), 0))
        waived_all = noted(Note.WAIVED) & ~noted(Note.SILENT)[last_movement] & args.waive_builds
        return {
            "without orders": noted(Note.SILENT) & ~waived_all,
            "with a missing order": noted(Note.MISSING) & (adjusting | (not self._fills)),
            "with an order too many": noted(Note.SURPLUS),
            "with an illegal order": noted(Note.ILLEGAL),
            "with an order outside the vocabulary": noted(Note.UNKNOWN) & (not args.return_hold_for_invalid),
            "with a waived build": noted(Note.WAIVED) & (not args.waive_builds),
            "of holds only": ~noted(Note.ACTIVE) & many & (self.kind == "M")[:, None],
        }

    def _weak(self) -> dict[str, np.ndarray]:
        args, seats = self._args, self._seats
        small = self.corpus.centres < args.only_with_min_final_score
        return {
            "of games missing from the metadata": ~seats.known[:, None],
            "of low-rated players": seats.percentile < args.min_rating_percentile,
            "of players with few games": seats.games_played < args.min_total_games,
            "of powers that ended small": small & ~small.all(1, keepdims=True),
        }

    def plan(self, epoch: int) -> list[np.ndarray]:
        """The positions of each update. Shuffled, each goes to the update in which its first row falls.

        So updates have `batch_size` rows on average, and differ from that by at most six.
        """
        args, rng = self._args, keyed_rng(self._args.seed, "order", epoch)
        order = rng.permutation(self.indices)
        kept = (self.kind[order] == "M") | (rng.random(len(order)) < args.minor_phase_share)
        order = order[kept] if kept.any() else order
        rows = self.rows[order]
        _, starts = np.unique((rows.cumsum(dtype=np.int64) - rows) // args.batch_size, return_index=True)
        return np.split(order, starts[1:])[: args.epoch_max_batches]

    def __getitem__(self, index: int) -> Example:
        position, game = self.corpus[index], self.corpus.game[index]
        if not self._args.waive_builds:
            position = position.without_waivers()
        if self.kind[index] != "A":
            position = self._with_holds(position)
        elif self._args.waive_builds:
            silent = (position.builds[position.powers] > 0) & (position.targets == NO_ORDER)
            position = position._replace(targets=np.where(silent, vocabulary().ids[WAIVE], position.targets))
        scores = None if self._values is None else self._values[index]
        if scores is None or np.isnan(scores[0, 0]):
            scores = final_scores(self.corpus.centres[game])
        return Example(
            position, self._valid[index], self._used[index], scores,
            bool(self.corpus.draw_size[game]), bool(self._seats.press[game]), self._seats.percentile[game],
        )  # fmt: skip

    def _with_holds(self, position: Position) -> Position:
        """In a retreat, the order that a silent unit gets is to disband."""
        targets = position.targets.copy()
        replaced = ((targets == NO_ORDER) & self._fills) | (
            (targets == UNKNOWN_ORDER) & self._args.return_hold_for_invalid
        )
        row, action = (UNIT_TYPE, "H") if position.name[-1] == "M" else (DISLODGED_TYPE, "D")
        for step in np.flatnonzero(replaced):
            place = position.locations[step]
            targets[step] = vocabulary().ids[f"{' AF'[position.board[row, place]]} {LOCATIONS[place]} {action}"]
        return position._replace(targets=targets)


def locate(args: Namespace) -> tuple[list[str], list[str]]:
    """The paths of the training and the validation games. Those in `args` become absolute, for `eval` to find."""
    for name in (name for name in (*PATHS, "cache_dir") if getattr(args, name)):
        value = getattr(args, name)
        setattr(args, name, os.path.abspath(value) if isinstance(value, str) else list(map(os.path.abspath, value)))
    train, valid = args.train_set_path or [], args.val_set_path or []
    if args.data_dir:
        if not os.path.isdir(args.data_dir):
            raise InputError(f"--data_dir {args.data_dir}: no such folder; name files with --train_set_path")
        valid = valid or _matching(args, "val_set")
        train = train or _matching(args, "train_set") or [args.data_dir]
    elif args.demo_games and not train:
        log.info("the games are synthetic: a scripted bot played them")
        train = [demo.write(Path(args.cache_dir), args.demo_games)]
    if not train:
        raise InputError("no games to train on: give --data_dir or --train_set_path")
    return train, valid


def _matching(args: Namespace, flag: str) -> list[str]:
    patterns, ignored = getattr(args, flag), _not_games(args)
    names = [name for name in sorted(os.listdir(args.data_dir)) if os.path.join(args.data_dir, name) not in ignored]
    found = [name for pattern in patterns for name in names if fnmatch.fnmatch(name.lower(), pattern.lower())]
    if not found and flag in args.typed:
        raise InputError(f"{args.data_dir}: holds nothing named {' or '.join(patterns)} (--{flag})")
    return [os.path.join(args.data_dir, name) for name in found]


def _not_games(args: Namespace) -> list[str]:
    return [path for path in (args.cache_dir, args.value_dir, args.metadata_path) if path]


def digests(args: Namespace, train: Sequence[str], valid: Sequence[str]) -> dict[str, str | None]:
    cache_dir = Path(args.cache_dir)
    named = {"train_set_path": train, "val_set_path": valid, "metadata_path": [args.metadata_path]}
    found: dict[str, str | None] = {
        name: cache.key_of([cache.digest(path, cache_dir) for path in reading.list_files(paths, _not_games(args))[0]])
        for name, paths in named.items()
        if any(paths)
    }
    return found | ({"value_dir": metadata.value_files(args.value_dir, cache_dir)[1]} if args.value_dir else {})


def read(paths: Sequence[str], args: Namespace, title: str) -> Corpus:
    corpus = Corpus(paths, Path(args.cache_dir), args.limit_n_games, args.num_dataloader_workers, _not_games(args))
    log.info("%s: %s", title, ", ".join(paths[:SHOWN_PATHS]) + ", ..." * (len(paths) > SHOWN_PATHS))
    corpus.report(title)
    return corpus


def everything(corpus: Corpus) -> np.ndarray:
    if earlier := int((~(games := corpus.latest())).sum()):
        log.warning("leaving out %d earlier saves of games that go on in later ones", earlier)
    return games


def held_out(corpus: Corpus, games: np.ndarray, share: float) -> np.ndarray:
    """The games' content decides, so that neither the seed nor the order of files does."""
    ordered = np.sort(corpus.fingerprint[games])
    if len(ordered) < 2:
        raise InputError("one game cannot be split; add games, --val_set_path or --skip_validation")
    return games & (corpus.fingerprint <= ordered[min(max(1, round(share * len(ordered))), len(ordered) - 1) - 1])


def prepare(args: Namespace, train: list[str], valid: list[str], world: World) -> tuple[Dataset, Dataset | None]:
    """No game is in both sets."""
    if not args.metadata_path and (idle := [name for name in RATING_FILTERS if getattr(args, name)]):
        log.warning("without --metadata_path there are no ratings, so %s can filter nothing", " and ".join(idle))
    with world.main_first():
        corpus = other = read(train, args, "train")
        games = everything(corpus)
        if valid:
            other = read(valid, args, "valid")
            chosen, apart = everything(other), games & corpus.also_in(other)
            if apart.any():
                log.warning("train: leaving out %d games that are also validation games", apart.sum())
        else:
            chosen = apart = np.zeros_like(games) if args.skip_validation else held_out(corpus, games, args.val_set_pct)
        training = Dataset(corpus, games & ~apart, args, "train", training=True)
        return training, None if args.skip_validation else Dataset(other, chosen, args, "valid", training=False)


def evaluation_set(args: Namespace, paths: Sequence[str] | None, trained_on: dict[str, str]) -> Dataset:
    """These games, or else the validation set of the run whose settings `args` has."""
    args = Namespace(**vars(args) | {"value_dir": args.value_dir if os.path.isdir(args.value_dir or "") else None})
    train, valid = ([], list(paths)) if paths else locate(args)
    if paths:  # what chose among the run's games says nothing about these
        unset = {"limit_n_games": None, "metadata_path": None, **dict.fromkeys(RATING_FILTERS, 0)}
        if args.metadata_path and "metadata_path" not in args.given:
            log.warning("without --metadata_path, these games count as without press and their players as the best")
        vars(args).update({name: value for name, value in unset.items() if name not in args.given})
    elif args.skip_validation and not valid:
        raise InputError("this run held no games out; name some with --input")
    elif not valid:
        changed = digests(args, train, [])["train_set_path"] != trained_on["train_set_path"]
        if changed or args.given & {"limit_n_games", "val_set_pct"} or "val_set_path" in trained_on:
            raise InputError(
                "other games, --limit_n_games or --val_set_pct would change which were held out; name some with --input"
            )
    corpus = read(valid or train, args, "valid")
    games = everything(corpus)
    return Dataset(corpus, games if valid else held_out(corpus, games, args.val_set_pct), args, "valid", training=False)
