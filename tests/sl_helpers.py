import functools
import json
from pathlib import Path

import helpers
import torch

import train_sl
from common.storage import checkpoints
from tasks.sl import data, engine, sources, splits
from tasks.sl.board import POWERS
from tasks.sl.orders import vocabulary
from tasks.sl.positions import History
from tasks.sl.preparing import Tolerance

SCRIPT = helpers.ROOT / "train_sl.py"
SHAPE = (
    "--inter_emb_size 8 --num_blocks 1 --num_heads 2 --prev_order_emb_size 2 --lstm_size 8 --order_emb_size 4 "
    "--inner_dim 8 --decoder_num_blocks 1 --decoder_num_heads 2 --decoder_ff_channels 8 --decoder_dropout 0 "
    "--device cpu --num_dataloader_workers 1"
)
FEATURES = "--featurize_output --relfeat_output --featurize_prev_orders --value_softmax"
JOINT = (
    "--all_powers --all_powers_add_single_chances 1 --all_powers_add_double_chances 1 --with_order_conditioning "
    "--power_conditioning_prob 0.7 --power_conditioning_max_num_power 3"
)
AUGMENTED = "--training_permute_powers --num_scoring_systems 2"
TRANSFORMER = (
    "--decoder transformer --featurize_input --featurize_output --explicit_location_input --positional_encoding "
    "--extra_normalization"
)
VARIANTS = {
    "bare": "--input_version 1",
    "2021": f"{FEATURES} {AUGMENTED} --lstm_layers 2 --value_decoder_use_weighted_pool",
    "joint": f"{FEATURES} {AUGMENTED} {JOINT} --value_loss_use_cross_entropy",
    "transformer": f"{TRANSFORMER} {AUGMENTED} {JOINT} --shuffle_locs --share_input_output_features false",
    "small": f"{FEATURES} --use_counts --use_year --tactics_size 8 --distance_bias --norm_first --waive_builds "
    "--value_decoder_extract_from_encoder --pad_spatial_size_to_multiple 8 --missing_orders hold",
    "policy_only": f"--has_value false {JOINT}",
    "value_only": "--has_policy false",
}

call = functools.partial(helpers.call, main=train_sl.main)
command = functools.partial(helpers.command, script=SCRIPT)
launch = functools.partial(helpers.launch, script=SCRIPT)


def tiny(games):
    """Flags, for the `games` fixture."""
    return f"{SHAPE} --batch_size 40 --log_every 2 --train_set_path {games} --cache_dir {games.parent / 'cache'}"


def train(games, *arguments, run="run"):
    result = call(tiny(games), "--max_steps 4 --run_dir", Path(run), *arguments)
    assert result.status == 0, result.err
    return result


def parse(*arguments):
    return train_sl.finalize_args(train_sl.parse_args(helpers.words(arguments)), helpers.CPU)


def corpus_of(*paths, flags=""):
    return _read(list(map(str, paths)), parse(SHAPE, flags))


def _read(paths, args):
    return splits.read(sources.game_files(paths, args), args, "train", Tolerance.BAD_GAMES, args.limit_n_games)


def dataset(args):
    corpus = _read(args.train_set_path, args)
    return data.Dataset(corpus, splits.last_saves(corpus, checkpoints.FORMAT_VERSION), args, "train", training=True)


def both_sets(*arguments, first_format=checkpoints.FORMAT_VERSION):
    args = parse(SHAPE, *arguments)
    return splits.prepare(args, sources.locate(args, first_format), first_format)


def ids_in(dataset):
    return {dataset.corpus.names[game][0] for game in dataset.corpus.game[dataset.indices]}


def until(game, phases, **changes):
    """An earlier save."""
    return game | {"phases": game["phases"][:phases]} | changes


def random_model(args):
    """No weight is left at zero, so that every term matters."""
    torch.manual_seed(0)
    model = train_sl.Model(args)
    with torch.no_grad():
        for name, param in model.named_parameters():
            param += 0.2 * torch.randn_like(param)
            if name.endswith("order_embedding.weight"):
                param[0] = 0
    return model


def read_games(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def write_games(name, games):
    return helpers.write(name, map(json.dumps, games))


def state(name, units, centres=None, dislodged=None):
    """From dicts by power."""
    return engine.State(
        name,
        [units.get(power, []) for power in POWERS],
        [(dislodged or {}).get(power, {}) for power in POWERS],
        [(centres or {}).get(power, []) for power in POWERS],
    )


def reading(at, **orders):
    return History().read(engine.Phase(at, [orders.get(power, []) for power in POWERS]))


def names(ids):
    return [vocabulary().names[each] if each >= 0 else each for each in ids]
