import functools
import json
from pathlib import Path

import helpers
import numpy as np
import torch
from PIL import Image

import train_caption
from common.cli import config
from tasks.caption.batch import Batch, Item
from tasks.caption.spec import DataSpec
from tasks.caption.text import Vocabulary

SCRIPT = helpers.ROOT / "train_caption.py"
SHAPE = "--input_encoding_size 8 --rnn_size 12 --att_hid_size 6 --device cpu"
TINY = (
    f"{SHAPE} --backbone pixels --feature_grid 2 --word_count_threshold 0 --batch_size 12 --max_length 8 "
    "--learning_rate 0.01 --rl_learning_rate 0.003 --losses_log_every 2 --max_epochs 2"
)
DEMO = f"{TINY} --demo_scenes 20 --run_dir run"

call = functools.partial(helpers.call, main=train_caption.main)
launch = functools.partial(helpers.launch, script=SCRIPT)


def train(*arguments):
    result = call(*arguments)
    assert result.status == 0, result.err
    return result


def parse(*arguments):
    args = config.parse(train_caption.make_parser(), helpers.words(arguments), "caption", warn_unused=False)
    return train_caption.finalize_args(args, helpers.CPU)


def random_model(flags="", words=("a", "with", "dog", "cat", "runs"), styles=("x", "y"), dense=True):
    """With weights large enough for every term to matter."""
    torch.manual_seed(0)
    spec = DataSpec(Vocabulary(words), list(styles), dense, [5, 7], None)
    model = train_caption.Captioner(parse("predict --max_length 16", SHAPE, flags), spec)
    with torch.no_grad():
        for param in model.parameters():
            param += 0.3 * torch.randn_like(param)
    return model.eval()


def random_items(dense=True):
    """Three photos with different numbers of regions, styles, captions and dense captions."""
    rng = np.random.default_rng(0)
    features = {
        key: (rng.normal(size=5).astype("e"), rng.normal(size=(size, 7)).astype("e"))
        for key, size in zip("pqr", (4, 1, 3), strict=True)
    }
    texts = {"p": ((1, 2, 3), (4,)), "q": (), "r": ((5, 5),)}
    items = [
        Item(number, key, number % 2, texts[key] if dense else (), [[*rng.integers(1, 6, size), 0] for size in sizes])
        for number, (key, sizes) in enumerate([("p", [3, 1]), ("p", [6]), ("q", [0, 2, 4]), ("r", [5])])
    ]
    return items, features


def batch_of(items, features):
    return Batch(items, features, helpers.CPU)


def photos(folder, count=6):
    """Plain colours, named photo0.jpg and so on."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    for number in range(count):
        Image.new("RGB", (20, 16), (40 * number % 256, 200 - 30 * number % 200, 90)).save(
            Path(folder, f"photo{number}.jpg")
        )
    return [f"photo{number}.jpg" for number in range(count)]


def write_json(name, value):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(json.dumps(value, indent=1))
    return Path(name)


def backbone_folder(kind, size=32):
    import transformers

    shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    settings = {
        "resnet": {"embedding_size": 4, "hidden_sizes": [4, 8], "depths": [1, 1]},
        "convnext": {"num_stages": 2, "hidden_sizes": [4, 8], "depths": [1, 1]},
        "vit": shape | {"image_size": size, "patch_size": 8},
        "siglip": {"vision_config": shape | {"image_size": size, "patch_size": 8}, "text_config": shape},
        "siglip2": {"vision_config": shape | {"patch_size": 8}, "text_config": shape},
        "blip": {"vision_config": shape | {"image_size": 32, "patch_size": 8}, "text_config": shape},
        "vit_mae": shape | {"image_size": 32, "patch_size": 8},
    }
    transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **settings[kind])).save_pretrained(
        "tower"
    )
    helpers.write("tower/preprocessor_config.json", [json.dumps({"size": {"height": size, "width": size}})])
    return "tower"
