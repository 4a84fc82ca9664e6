import functools

import seq2seq_helpers

from readers.sample import Reader, lines
from tasks.seq2seq import problem
from tasks.seq2seq import reading as seq2seq_reading


@functools.cache
def integer_settings():
    return seq2seq_helpers.parse("--data_types int[2]:int")


def examples(path):
    args = integer_settings()
    return [example for _, example in seq2seq_reading.ExampleFile(path, problem.encoding_of(args), args)]


def questions(path):
    args = integer_settings()
    return [ids for _, ids in seq2seq_reading.read_inputs(path, problem.encoding_of(args), args) if ids]


READERS = {
    "tokens.txt": Reader(examples, "V2 + 12 + 18\t+ 6\nV2 - 1 500 + 35\t+ 5\n"),
    "integers.csv": Reader(examples, "a,b,output\n12,18,6\n-1500,35,5\n1234567,7,1\n"),
    "integers.jsonl": Reader(examples, lines({"input": [12, 18], "output": 6}, {"input": [-1500, 35], "output": 5})),
    "questions.csv": Reader(questions, "a,b\n12,18\n-1500,35\n"),
}
