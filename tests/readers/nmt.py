from pathlib import Path

import helpers

from common.cli import config
from common.data.skipped import Skipped
from readers.sample import TEXT, Reader
from tasks.nmt import text, vocabulary
from tasks.nmt.embeddings import read_embeddings
from tasks.nmt.neutron import files as neutron
from tasks.nmt.text import TextFile


def settings(path):
    found = config.settings_of(helpers.parse("--config", Path(path)))
    return {name: found[name] for name in ("isize", "lr", "nlayer", "share_emb", "src_lang", "optimizer")}


def parallel(path):
    other = helpers.write("other.txt", ["one", "two", "three"])
    return [line[1:] for line in text.read_filled([TextFile(path), TextFile(str(other))], Skipped())]


def table(path):
    args = helpers.parse()
    files = [text.source_file(path, args), text.target_file(path, args)]
    text.check_sides_differ(text.read_parallel(files), *files)
    return [line[1:] for line in text.read_filled(files, Skipped())]


def embeddings(path):
    return read_embeddings(path, vocabulary.of_words(["the", "café"], "words", True), 3, "utf-8").tolist()


READERS = {
    "config.yaml": Reader(
        settings, "isize: 64\nlr: 0.001\nnlayer: [2, 3]\nshare_emb: true\nsrc_lang: no\noptimizer: muon\n"
    ),
    "parallel.txt": Reader(parallel, TEXT),
    "pairs.tsv": Reader(table, 'en\tde\nthe café, too\tdas Café\n"Stop."\t"Halt", sagt er\nyes\tja\n'),
    "pairs.csv": Reader(table, 'id,de,en\n1,das Café,"the café, too"\n2,"""Halt""",stop\n3,ja,yes\n'),
    "pairs.jsonl": Reader(
        table, '{"translation": {"en": "the café", "de": "das Café"}}\n{"translation": {"en": "yes", "de": "ja"}}\n'
    ),
    "vocabulary.vcb": Reader(
        lambda path: neutron.read_vocabulary(path, "words", True, "utf-8").tokens, "9 the a\n2 café\n"
    ),
    "embeddings.txt": Reader(embeddings, "the 0.5 -1 2e-1\ncafé 1 2 3\n<unk> 0 0 1\n"),
}
