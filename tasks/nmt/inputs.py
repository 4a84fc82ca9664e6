"""What the data and vocabulary flags name, and whether they agree with each other."""

import glob
import itertools
import re
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from common.cli.errors import InputError
from common.cli.flags import warn_of_idle
from common.data.held_out import splits_named
from common.data.lines import COMPRESSED
from common.logs import log
from tasks.nmt import demo, neutron, text, vocabulary
from tasks.nmt.vocabulary import Vocabulary

DEV_FILES = "dev_src", "dev_tgt", "dev_data"
DATA_FILES = "train_src", "train_tgt", "train_data", *DEV_FILES
VOCABULARY_FILES = "src_vocab", "tgt_vocab", "spm_model"
STARTING_FILES = *VOCABULARY_FILES, "src_emb", "tgt_emb"  # a checkpoint holds what they gave
FINDING = "data_dir", "train_set", "dev_set", "src_lang", "tgt_lang"
LEARNING = "vocab_size", "spm_type", "character_coverage"
BATCHING = "max_tokens_gpu", "max_sentences_gpu", "max_pad_tokens_sentence", "normal_tokens_vs_pad_tokens"
CLEANING = "max_len", "max_ratio", "max_unk_share"
WITH_MODEL = "eval predict rank average prune export"
# Flags that these verbs do not read, though whoever gives one there expects another result.
MISPLACED = (
    ("train prepare", "model", "to start from a model, give --init_from"),
    ("train prepare", "input reference", "give --train_src and --train_tgt"),
    ("train", "output", "a run is written to --run_dir"),
    (WITH_MODEL, "init_from", "give --model"),
    (WITH_MODEL, "forbidden_indexes src_emb tgt_emb", "a model keeps those that it was trained with"),
    ("eval predict rank prune", " ".join(CLEANING), "every line is read, and none is dropped or cut"),
    ("eval predict", "dev_beam_size", "give --beam_size"),
    ("eval score rank prune", "test_data", "give --input"),
    ("predict score rank prune", "dev_src dev_tgt dev_data dev_set", "give --input"),
    ("score", "model", "score reads translations; eval makes and scores them"),
)


def check_verb(args: Namespace) -> None:
    for verbs, names, way_on in MISPLACED:
        if args.verb in verbs.split() and (typed := sorted(args.typed.intersection(names.split()))):
            raise InputError(f"{args.verb} does not take --{typed[0]}: {way_on}")


def locate(args: Namespace) -> dict[str, str]:
    """The files for those of DATA_FILES that are in use. Paths in `args` become absolute, for `eval` to find later."""
    for name in ("data_dir", "cache_dir", *DATA_FILES):
        if getattr(args, name):
            setattr(args, name, str(Path(getattr(args, name)).absolute()))
    found = {name: getattr(args, name) for name in DATA_FILES if getattr(args, name)}
    if args.data_dir:
        found = _find_in_folder(args, found) | found
    elif args.data_id and not (args.train_src or args.demo_pairs):
        sets = ("train",) if args.dev_src else ("train", "dev")
        found = {f"{name}_data": str(Path(args.cache_dir, args.data_id, f"{name}.h5")) for name in sets} | found
    elif args.demo_pairs and not any(name.startswith("train") for name in found):
        log.info("the training data is synthetic: simple English into a made-up language")
        found["train_src"], found["train_tgt"] = demo.write(Path(args.cache_dir), args.demo_pairs)
    if not args.data_dir:
        _take_languages(args, found)

    for name in ("train", "dev"):
        source, target, h5 = (f"{name}_{kind}" in found for kind in ("src", "tgt", "data"))
        if source != target:
            raise InputError(f"give both --{name}_src and --{name}_tgt: {text.TWO_FILES}")
        if source and h5:
            raise InputError(f"give --{name}_src and --{name}_tgt, or Neutron's --{name}_data, but not both")
        if h5 and Path(path := found[f"{name}_data"]).exists() and not neutron.is_h5(path):
            raise InputError(
                f"--{name}_data {path}: is not Neutron's .h5 data. Give --{name}_src and --{name}_tgt: {text.TWO_FILES}"
            )
    if not found.keys() & {"train_src", "train_data"}:
        raise InputError("no training data: give --data_dir, or --train_src and --train_tgt, or Neutron's --train_data")
    if "train_data" in found and not found.keys() & {"dev_src", "dev_data"}:
        raise InputError("--train_data needs --dev_data, or --dev_src and --dev_tgt")
    if "dev_data" in found and not ("train_data" in found or args.src_vocab or args.init_from):
        raise InputError("--dev_data holds ids, so it needs the --src_vocab and --tgt_vocab that it was made with")
    return {name: found[name] for name in DATA_FILES if name in found}


def _take_languages(args: Namespace, files: dict[str, str]) -> None:
    """From names such as `train.de.gz`, for the rules by which sentences are split."""
    for side in ("src", "tgt"):
        ending = _ending(Path(files.get(f"train_{side}", "")))
        if f"{side}_lang" not in args.given and re.fullmatch("[a-z]{2}", ending):
            setattr(args, f"{side}_lang", ending)


def _ending(path: Path) -> str:
    return (path.with_suffix("") if path.suffix in COMPRESSED else path).suffix[1:]


def _find_in_folder(args: Namespace, named: dict[str, str]) -> dict[str, str]:
    if not Path(args.data_dir).is_dir():
        raise InputError(f"--data_dir {args.data_dir}: no such folder")
    found = {}
    for name, side in itertools.product(("train", "dev"), ("src", "tgt")):
        if not named.keys() & {f"{name}_{side}", f"{name}_data"}:
            stems, language = getattr(args, f"{name}_set"), getattr(args, f"{side}_lang")
            if path := _find_file(args.data_dir, stems, language):
                found[f"{name}_{side}"] = path
            elif name == "train" or "dev_set" in args.typed:
                raise InputError(f"{args.data_dir}: holds no {stems[0]}.{language} (--{name}_set, --{side}_lang)")
    return found


def _find_file(folder: str, stems: Sequence[str], language: str) -> str | None:
    """`<stem>.<language>`, else the only `<stem>.*.<language>`, compressed or not, for the first stem that has one."""
    for stem, infix in itertools.product(stems, ("", ".*")):
        pattern = f"{glob.escape(stem)}{infix}.{glob.escape(language)}"
        for ending in ("", *COMPRESSED):
            found = sorted(Path(folder).glob(pattern + ending))
            if len(found) > 1:
                names = " and ".join(path.name for path in found)
                raise InputError(f"{folder}: holds {names}; choose by a longer stem, or name the files themselves")
            if found:
                return str(found[0])
    return None


def test_files(args: Namespace, files: dict[str, str]) -> list[str]:
    """`--test_data`, and the sources of all test and dev sets that lie in the data folder, used or not."""
    has_ids = bool("train_data" in files or args.src_vocab or args.init_from)
    if args.test_data and neutron.is_h5(args.test_data) and not has_ids:
        raise InputError("--test_data holds ids, so it needs the --src_vocab and --tgt_vocab that it was made with")
    found = [args.test_data] if args.test_data else []
    if args.data_id and "train_data" in files and (path := Path(args.cache_dir, args.data_id, "test.h5")).exists():
        found.append(str(path))
    if not args.data_dir:
        return found
    folder = Path(args.data_dir)
    candidates = [path for path in folder.iterdir() if _is_held_out(path.name)]
    candidates += [path for inner in candidates if inner.is_dir() for path in inner.iterdir()]
    trained_on = Path(files.get("train_src") or files["train_data"])
    endings = {args.src_lang.rpartition(".")[2]}
    if "train_data" in files or re.fullmatch("[a-z]{2}", _ending(trained_on)):  # as for --train_src train.fr
        endings.add(_ending(trained_on))
    for path in sorted(candidates):
        if path.is_file() and path != trained_on and _ending(path) in endings:
            found.append(str(path))
    return found


def _is_held_out(name: str) -> bool:
    named = splits_named(name)
    return bool(named) and "train" not in named and not name.startswith(".")


def check_unused(args: Namespace, files: dict[str, str], strict: bool) -> None:
    """Typed flags that these inputs leave without effect. A config may hold them for other inputs."""
    if strict and "train_data" in files and (typed := sorted(args.typed.intersection(BATCHING))):
        raise InputError(f"--{typed[0]}: Neutron data keeps its batches; --tokens_optm sets the size of an update")
    if "dev_set" in args.typed and not args.data_dir:
        raise InputError("--dev_set needs --data_dir")
    supplied = args.init_from or args.src_vocab or args.tgt_vocab or args.spm_model or "train_data" in files
    warn_of_idle(args, [
        (supplied, LEARNING, "no vocabulary is learned"),
        (args.tokenizer in ("bpe", "pieces", "words"), LEARNING[1:], "no SentencePiece model is learned"),
        (files.keys() & {"dev_src", "dev_data"}, ["dev_size"], "there is a dev set"),
        (not args.data_dir, ["train_set", "tgt_lang"], "there is no --data_dir"),
        (args.data_dir or args.train_src or args.train_data, ["demo_pairs"], "real data is named"),
        (not args.lipschitz_initialization, ["lipschitz_scale"], "the initialisation is Glorot's"),
        (not (args.src_emb or args.tgt_emb), ["scale_down_emb"], "there are no pretrained embeddings"),
    ])  # fmt: skip


def check_vocabularies(args: Namespace, files: dict[str, str], vocabularies: Sequence[Vocabulary]) -> None:
    source, target = vocabularies
    if args.share_emb and source.tokens != target.tokens:
        raise InputError("--share_emb needs one vocabulary for both sides")
    has_text = files.keys() & {"train_src", "dev_src"} or (args.test_data and not neutron.is_h5(args.test_data))
    if "ids" in (source.kind, target.kind) and has_text:
        raise InputError("text cannot be read without the words of the ids; give --src_vocab and --tgt_vocab")


def check_vocab_size(args: Namespace, size: int) -> None:
    if "vocab_size" in args.typed and args.vocab_size and size > args.vocab_size:
        raise InputError(f"--vocab_size {args.vocab_size}: the vocabulary in use has {size} ids; leave the flag out")


def given_vocabularies(args: Namespace) -> list[Vocabulary | None]:
    """The source's and the target's, as far as `src_vocab`, `tgt_vocab` and `spm_model` give them."""
    models = args.spm_model or [None]
    if len(models) > 2:
        raise InputError("--spm_model takes one joint model, or a source and a target model")
    if args.spm_model and args.tokenizer not in ("auto", "sentencepiece"):
        raise InputError(f"--spm_model segments raw text, which --tokenizer {args.tokenizer} rules out")
    lists = [args.src_vocab, args.tgt_vocab]
    if any(lists) and args.tokenizer == "sentencepiece" and not args.spm_model:
        raise InputError("--tokenizer sentencepiece with a .vcb file needs the --spm_model that it was made with")
    if args.share_emb:
        lists = [args.src_vocab or args.tgt_vocab, args.tgt_vocab or args.src_vocab]
    return [_read_side(*side, args) for side in zip(lists, (models[0], models[-1]), strict=True)]


def _read_side(listed: str | None, model: str | None, args: Namespace) -> Vocabulary | None:
    pieces = vocabulary.read_sentencepiece(model, args.use_unk) if model else None
    words = neutron.read_vocabulary(listed, args.tokenizer, args.use_unk, args.encoding) if listed else None
    return replace(pieces, tokens=words.tokens) if pieces and words else pieces or words
