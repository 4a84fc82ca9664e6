from pathlib import Path

import helpers

from common.cli import config
from common.data.skipped import Skipped
from readers.sample import TEXT, Reader
from tasks.nmt import text, vocabulary
from tasks.nmt.embeddings import read_embeddings
from tasks.nmt.neutron import files as neutron


def settings(path):
    found = config.settings_of(helpers.parse("--config", Path(path)))
    return {name: found[name] for name in ("isize", "lr", "nlayer", "share_emb", "src_lang", "optimizer")}


def parallel(path):
    other = helpers.write("other.txt", ["one", "two", "three"])
    return [line[1:] for line in text.read_filled([path, str(other)], "utf-8", Skipped())]


def embeddings(path):
    return read_embeddings(path, vocabulary.of_words(["the", "café"], "words", True), 3, "utf-8").tolist()


READERS = {
    "config.yaml": Reader(
        settings, "isize: 64\nlr: 0.001\nnlayer: [2, 3]\nshare_emb: true\nsrc_lang: no\noptimizer: muon\n"
    ),
    "parallel.txt": Reader(parallel, TEXT),
    "vocabulary.vcb": Reader(
        lambda path: neutron.read_vocabulary(path, "words", True, "utf-8").tokens, "9 the a\n2 café\n"
    ),
    "embeddings.txt": Reader(embeddings, "the 0.5 -1 2e-1\ncafé 1 2 3\n<unk> 0 0 1\n"),
}
