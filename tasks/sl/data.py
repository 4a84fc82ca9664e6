"""Which rows of the chosen games are used. A row is one power's orders in one phase."""

from argparse import Namespace
from typing import NamedTuple

import numpy as np

from common.batches import keyed_rng
from common.cli.errors import InputError
from common.logs import log
from tasks.sl import metadata
from tasks.sl.board import LOCATIONS, PHASES_OF_A_YEAR, final_scores
from tasks.sl.corpus import Corpus, listing
from tasks.sl.orders import NO_ORDER, WAIVE, vocabulary
from tasks.sl.positions import DISLODGED_TYPE, ILLEGAL_ORDER, UNIT_TYPE, UNKNOWN_ORDER, Note, Position

RATING_FILTERS = "min_rating_percentile", "min_total_games"
KIND_OF_PHASE = np.array([name[1] for name in PHASES_OF_A_YEAR])


class Example(NamedTuple):
    position: Position  # in a scored set, a target below NO_ORDER is an order that the model cannot give
    valid: np.ndarray  # (7,) whose orders are fed to the decoder
    used: np.ndarray  # (7,) who is valid and strong, and so has a row
    scores: np.ndarray  # (2, 7) SoS and DSS
    draw_size: bool
    press: bool
    ratings: np.ndarray  # (7,)
    skipped: np.ndarray  # (steps,) whose target is fed to the decoder, and has no loss


class Dataset:
    """The rows of a corpus's chosen `games` that pass the filters.

    A row to train on must be complete, and one that the model can give. A set that is `scored` keeps the others too.
    """

    def __init__(
        self, corpus: Corpus, games: np.ndarray, args: Namespace, title: str, *, training: bool, scored: bool = False
    ) -> None:
        self.corpus = corpus
        self._args = args
        self._scored = scored
        missing_orders = args.missing_orders if training else args.valid_missing_orders
        self._skips = training and missing_orders == "skip"
        self._fills = self._skips or missing_orders == "hold"
        self._sound_rows_only = not scored or missing_orders == "drop"
        self._seats = metadata.read_seats(args.metadata_path, corpus.names, args.encoding)
        self.press = np.where(self._seats.known, self._seats.press, corpus.press) * bool(args.metadata_path)
        self._values = None
        if training and args.value_dir:
            self._values = metadata.read_values(corpus, args)
        self.kind = KIND_OF_PHASE[corpus.phase % len(PHASES_OF_A_YEAR)]  # M, R or A

        dropped: dict[str, int] = {}
        left = (corpus.steps > 0) & games[corpus.game, None]
        for reason, rows in self._invalid().items():
            dropped[reason] = int((left & rows).sum())
            left = left & ~rows
        self._valid = left
        strong = np.ones(corpus.centres.shape, bool)
        for reason, seats in self._weak().items():
            dropped[reason] = int((left & seats[corpus.game]).sum())
            left = left & ~seats[corpus.game]
            strong &= ~seats
        self._used = left
        self.rows = left.sum(1, dtype=np.int8)  # of each position
        if not self.rows.any():
            raise InputError(f"{corpus.origin}: no usable row for {title}; dropped: {listing(dropped)}")
        # A position has a value even if nobody gave an order in it.
        self.indices = np.flatnonzero(self.rows if self._sound_rows_only else (games & strong.any(1))[corpus.game])

        self.coverage = {
            "n_games": len(np.unique(corpus.game[self.indices])),
            "n_positions": len(self.indices),
            "n_rows": int(self.rows.sum()),
            "n_rows_left_out": sum(dropped.values()) - dropped["without orders"],
        }
        sizes = f"{int(self.rows.sum()):,} rows of {len(self.indices):,} positions in {int(games.sum()):,} games"
        log.info("%s: using %s; rows dropped: %s", title, sizes, listing(dropped))

    def _invalid(self) -> dict[str, np.ndarray]:
        args = self._args
        adjusting = (self.kind == "A")[:, None]

        def noted(note: Note) -> np.ndarray:
            return (self.corpus.notes & int(note)) > 0

        # Records omit unused builds, so silence is a waiver if the power did order in the movement before.
        last_movement = np.maximum.accumulate(np.where(self.kind == "M", np.arange(len(self.kind)), 0))
        waived_all = noted(Note.WAIVED) & ~noted(Note.SILENT)[last_movement] & (args.waive_builds or self._scored)
        too_long = noted(Note.TOO_LONG) & self._scored  # legal, so no fault of the record
        rules = {"without orders": noted(Note.SILENT) & ~waived_all}
        if self._sound_rows_only:
            unknown = noted(Note.UNKNOWN) & ~too_long
            rules["with a missing order"] = noted(Note.MISSING) & (adjusting | (not self._fills))
            rules["with an order too many"] = noted(Note.SURPLUS)
            rules["with an illegal order"] = noted(Note.ILLEGAL)
            rules["with an order outside the vocabulary"] = unknown & (not args.return_hold_for_invalid)
        if not self._scored and not args.waive_builds:
            rules["with a waived build"] = noted(Note.WAIVED)
        if args.exclude_n_holds is not None:
            holds_only = ~noted(Note.ACTIVE) & ~too_long & (self.kind == "M")[:, None]
            rules["of holds only"] = holds_only & (self.corpus.steps >= args.exclude_n_holds)
        return rules

    def _weak(self) -> dict[str, np.ndarray]:
        args = self._args
        seats = self._seats
        needs_ratings = args.use_player_ratings or any(getattr(args, name) for name in RATING_FILTERS)
        needs_metadata = bool(args.metadata_path) and (needs_ratings or self._sound_rows_only)
        small = self.corpus.centres < args.only_with_min_final_score
        return {
            "of games missing from the metadata": ~seats.known[:, None] & needs_metadata,
            "of low-rated players": seats.percentile < args.min_rating_percentile,
            "of players with few games": seats.games_played < args.min_total_games,
            "of powers that ended small": small & ~small.all(1, keepdims=True),
        }

    def plan(self, epoch: int) -> list[np.ndarray]:
        """The positions of each update. Shuffled, each goes to the update in which its first row falls.

        So updates have `batch_size` rows on average, and differ from that by at most six.
        """
        args = self._args
        rng = keyed_rng(self._args.seed, "order", epoch)
        order = rng.permutation(self.indices)
        kept = (self.kind[order] == "M") | (rng.random(len(order)) < args.minor_phase_share)
        order = order[kept] if kept.any() else order
        rows = self.rows[order]
        _, starts = np.unique((rows.cumsum(dtype=np.int64) - rows) // args.batch_size, return_index=True)
        return np.split(order, starts[1:])[: args.epoch_max_batches]

    def __getitem__(self, index: int) -> Example:
        position = self.corpus[index]
        game = self.corpus.game[index]
        notes = self.corpus.notes[index, position.powers]  # of each step's power
        if not self._args.waive_builds:
            position = position.without_waivers()
        completed = self._with_waivers if self.kind[index] == "A" else self._with_holds
        skipped = (position.targets == NO_ORDER) & (self._skips and self.kind[index] != "A")
        position = completed(position, notes)
        scores = None if self._values is None else self._values[index]
        if scores is None or np.isnan(scores[0, 0]):
            scores = self._scores_ahead(index)
        return Example(
            position, self._valid[index], self._used[index], scores,
            bool(self.corpus.draw_size[game]), bool(self.press[game]), self._seats.percentile[game], skipped,
        )  # fmt: skip

    def _scores_ahead(self, index: int) -> np.ndarray:
        """(2, 7) the final scores; or their mean if the game were stopped at random, after `value_horizon` years."""
        corpus = self.corpus
        game = corpus.game[index]
        if self._args.value_horizon is None:
            return final_scores(corpus.centres[game])
        rest = slice(index, corpus.bounds[game + 1])
        years = (corpus.phase[rest] - corpus.phase[index]) / len(PHASES_OF_A_YEAR)
        is_played = np.exp(-years / self._args.value_horizon)  # the chance of each phase
        is_last = -np.diff(is_played, append=0)
        return np.tensordot(is_last, final_scores(corpus.next_centres[rest]), 1)

    def _with_waivers(self, position: Position, notes: np.ndarray) -> Position:
        targets = position.targets.copy()
        if self._scored:
            targets[(notes & int(Note.ILLEGAL | Note.SURPLUS) > 0) & (targets == NO_ORDER)] = ILLEGAL_ORDER
        if self._args.waive_builds:
            targets[(position.builds[position.powers] > 0) & (targets == NO_ORDER)] = vocabulary().ids[WAIVE]
        elif self._scored:
            targets[notes & int(Note.WAIVED) > 0] = UNKNOWN_ORDER
        return position._replace(targets=targets)

    def _with_holds(self, position: Position, notes: np.ndarray) -> Position:
        """In a retreat, the order that a silent unit gets is to disband."""
        targets = position.targets.copy()
        unknown = (targets == UNKNOWN_ORDER) & self._args.return_hold_for_invalid
        if self._scored:  # a hold is no right answer for a legal convoy
            unknown &= notes & int(Note.TOO_LONG) == 0
        replaced = unknown | ((targets == NO_ORDER) & self._fills)
        row, action = (UNIT_TYPE, "H") if position.name[-1] == "M" else (DISLODGED_TYPE, "D")
        for step in np.flatnonzero(replaced):
            place = position.locations[step]
            targets[step] = vocabulary().ids[f"{' AF'[position.board[row, place]]} {LOCATIONS[place]} {action}"]
        return position._replace(targets=targets)
