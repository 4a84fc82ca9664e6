"""Vocabularies of SentencePiece models: reading one, and learning one that loses no character."""

import io
import random
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from common.cli.errors import InputError, require
from common.storage import paths
from tasks.nmt.vocabulary import WORD_START, Vocabulary, special_tokens

DEFAULT_PIECES = 8000
SAMPLE_SENTENCES = 1_000_000  # bounds the memory that SentencePiece needs
# SentencePiece passes over a sentence of more than 4,192 bytes, and one that holds its reserved character.
SENTENCE_CHARACTERS = 1000
RESERVED = "\u2585"
BYTE_PIECES = 256
FEWEST_PIECES_WITH_BYTES = BYTE_PIECES + 4


def read_sentencepiece(path: str, use_unk: bool) -> Vocabulary:
    paths.note_read(path)
    try:
        return _vocabulary_of(Path(path).read_bytes(), use_unk)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from error
    except (RuntimeError, ValueError) as error:
        raise InputError(f"{path}: is not a SentencePiece .model file") from error


def learn_sentencepiece(
    lines: Iterable[str], size: int | None, algorithm: str, coverage: float, use_unk: bool, byte_fallback: bool = False
) -> Vocabulary:
    """At most `size` ids, and the bytes of `byte_fallback` besides.

    Nothing is normalised but breaking white space, so decoding gives the text back.
    """
    sample = _sample(_short_sentences(lines))
    characters: Counter[str] = Counter()
    for sentence in sample:
        characters.update(sentence)
    size = size or max(DEFAULT_PIECES, 2 * len(characters))
    specials = len(special_tokens(use_unk))
    alphabet_size = len(characters.keys() | {" "})
    needs_bytes = coverage == 1 and alphabet_size > size - specials

    pieces = size - specials + (BYTE_PIECES if byte_fallback else 0)
    if needs_bytes:
        if pieces < FEWEST_PIECES_WITH_BYTES:
            enough = specials + min(alphabet_size, FEWEST_PIECES_WITH_BYTES)
            raise InputError(
                f"--vocab_size {size} cannot spell the {alphabet_size} characters of this text; {enough} would"
            )
        # Rare characters are spelled as bytes. A quarter of the other ids is left for pieces of several characters.
        sample = _without_rare_characters(sample, characters, kept=(pieces - BYTE_PIECES) * 3 // 4)

    model = io.BytesIO()
    try:
        require("sentencepiece", "nmt").SentencePieceTrainer.train(
            sentence_iterator=iter(sample),
            model_writer=model,
            model_type=algorithm,
            vocab_size=pieces + 1,  # its only special is its own unknown piece
            hard_vocab_limit=False,
            character_coverage=coverage,
            byte_fallback=byte_fallback or needs_bytes,
            normalization_rule_name="identity",
            bos_id=-1,
            eos_id=-1,
            unk_piece="<|unknown piece|>",  # no piece holds a space, so a literal <unk> stays text
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        cause = str(error).rpartition("] ")[2] or str(error)
        raise InputError(f"SentencePiece cannot learn --vocab_size {size} from this text: {cause}") from error
    return replace(_vocabulary_of(model.getvalue(), use_unk), keeps_spaces=True)


def with_new_pieces(parent: Vocabulary, lines: Iterable[str], count: int) -> Vocabulary:
    """The parent's ids, and up to `count` more: the characters that it lacks, and then pieces learned from the text."""
    schema = require("sentencepiece.sentencepiece_model_pb2", "nmt", package="protobuf")
    model = schema.ModelProto.FromString(parent.spm)
    algorithm = "bpe" if model.trainer_spec.model_type == schema.TrainerSpec.BPE else "unigram"
    normaliser = require("sentencepiece", "nmt").SentencePieceProcessor(model_proto=parent.spm)
    sentences = (normaliser.normalize(parent.spaced(line)).replace(WORD_START, " ").strip() for line in lines)
    learned = learn_sentencepiece(sentences, len(parent) + count, algorithm, 1.0, parent.use_unk, byte_fallback=True)

    offered = [piece for piece in schema.ModelProto.FromString(learned.spm).pieces if piece.type == piece.NORMAL]
    offered.sort(key=lambda piece: (len(piece.piece) > 1, -piece.score))
    new_pieces = [piece for piece in offered if piece.piece not in parent.ids][:count]
    in_model = {piece.piece for piece in model.pieces}  # a pruned vocabulary has fewer
    last_merge = min(piece.score for piece in model.pieces)
    for rank, piece in enumerate(new_pieces, 1):
        if piece.piece not in in_model:
            # BPE merges in the order of the scores, and the parent's merges stay first.
            model.pieces.add(piece=piece.piece, score=last_merge - rank if algorithm == "bpe" else piece.score)
    tokens = parent.tokens + [piece.piece for piece in new_pieces]
    return replace(parent, tokens=tokens, spm=model.SerializeToString())


def _vocabulary_of(model: bytes, use_unk: bool) -> Vocabulary:
    """A model's own special ids do not matter: its pieces are numbered anew, after our specials."""
    segmenter = require("sentencepiece", "nmt").SentencePieceProcessor()
    segmenter.load_from_serialized_proto(model)
    tokens = special_tokens(use_unk)
    for index in range(len(segmenter)):
        if not (segmenter.is_control(index) or segmenter.is_unknown(index)):
            tokens.append(segmenter.id_to_piece(index))
    return Vocabulary(tokens, "sentencepiece", use_unk, spm=model)


def _short_sentences(lines: Iterable[str]) -> Iterator[str]:
    """The text in a form of which SentencePiece passes over nothing."""
    for line in lines:
        for start in range(0, len(line), SENTENCE_CHARACTERS):
            yield line[start : start + SENTENCE_CHARACTERS].replace(RESERVED, " ")


def _sample(sentences: Iterable[str]) -> list[str]:
    """Reservoir sampling: every sentence is as likely to be among the `SAMPLE_SENTENCES`."""
    sample: list[str] = []
    rng = random.Random(0)
    for seen, sentence in enumerate(sentences):
        if seen < SAMPLE_SENTENCES:
            sample.append(sentence)
            continue
        place = rng.randrange(seen + 1)
        if place < SAMPLE_SENTENCES:
            sample[place] = sentence
    return sample


def _without_rare_characters(sample: list[str], characters: Counter[str], kept: int) -> list[str]:
    rare = [character for character, _ in characters.most_common()[kept:]]
    to_spaces = str.maketrans(dict.fromkeys(rare, " "))
    return [sentence.translate(to_spaces) for sentence in sample]
