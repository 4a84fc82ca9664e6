"""Which columns of a table hold the input, and which the output."""

from argparse import Namespace
from collections.abc import Sequence

from common.cli.errors import InputError
from tasks.seq2seq import integers
from tasks.seq2seq.encoding import Encoding
from tasks.seq2seq.operations import BUILT_IN

FLAGS = "input_columns", "output_columns"
OUTPUT_NAMES = "output", "target", "label", "answer", "result"
ID_NAMES = "id", "idx", "unnamed: 0"
ADVICE = "name the columns with --input_columns and --output_columns"


def _stem(name: str) -> str:
    return name.rstrip("0123456789").rstrip("_ ")


def _is_id(name: str) -> bool:
    return name in ID_NAMES or name.endswith(("_id", " id"))


class Columns:
    """`inputs` and `outputs` are places in the header. `outputs` may be empty until `settle_outputs`.

    The names in `args` are the user's, or else those of the training file. A header that has none of the latter is
    taken by position. If `named_here`, the user's must be in this one.
    """

    def __init__(
        self, header: list[str], args: Namespace, named_here: bool, keep_ids: bool = False, has_input: bool = True
    ) -> None:
        self.header = header
        self._names = [name.casefold() for name in header]
        inputs = self._places(args, "input_columns", named_here)
        outputs = self._places(args, "output_columns", named_here)
        if set(inputs) & set(outputs):
            raise InputError("--input_columns and --output_columns name the same column")
        free = {place: name for place, name in enumerate(self._names) if name and place not in inputs + outputs}
        free = {place: name for place, name in free.items() if keep_ids or not _is_id(name)}
        output_names = [*OUTPUT_NAMES, args.operation] if args.operation in BUILT_IN else OUTPUT_NAMES
        guessed = {} if outputs else {place: name for place, name in free.items() if _stem(name) in output_names}
        rest = [place for place in free if place not in guessed]
        self.inputs = inputs or (rest if has_input else [])
        self.outputs = outputs or list(guessed) or (rest if inputs or not has_input else [])
        self.unused = [place for place in range(len(header)) if place not in self.inputs + self.outputs]
        if has_input and not self.inputs:
            raise InputError(f"has no column for the input; {ADVICE}")
        self._index_in_doubt = not inputs and not keep_ids and "index" in free.values()
        self._output_in_doubt = len(set(map(_stem, guessed.values()))) > 1

    def _places(self, args: Namespace, flag: str, named_here: bool) -> list[int]:
        wanted = []
        for name in map(str.casefold, getattr(args, flag) or ()):
            wanted += [name] if name in self._names else [part.strip() for part in name.split(",")]
        missing = [name for name in wanted if self._names.count(name) != 1]
        if not missing:
            return [self._names.index(name) for name in wanted]
        if len(missing) < len(wanted) or (named_here and flag in args.given):
            columns = ", ".join(self.header)[:200]
            raise InputError(f"needs one column {missing[0]!r}, but has {columns}; name the right ones with --{flag}")
        return []

    def cells(self, row: Sequence[str]) -> Sequence[str]:
        """A cell for each column."""
        if len(row) == len(self.header):
            return row
        row = integers.whole_lists(row)
        if len(row) == 1 and len(numbers := row[0].strip("[]()").replace(", ", " ").split()) == len(self.header):
            return numbers
        if len(row) <= max(self.inputs, default=0) or len(row) > len(self.header):
            raise InputError(f"has {len(row)} field(s) under {len(self.header)} names")
        return [*row, *[""] * (len(self.header) - len(row))]

    def numbers(self, cells: Sequence[str], places: Sequence[int]) -> list[list[int]]:
        numbers = []
        for place in places:
            try:
                numbers.append(integers.in_cell(cells[place]))
            except InputError as error:
                raise InputError(f"column {self.header[place][:40]!r}: {error}") from error
        return numbers

    def settle_outputs(self, first_row: Sequence[str], encoding: Encoding) -> None:
        """Where no name tells, the output is in as many last columns as its type needs. Refuses what is in doubt."""
        if self._output_in_doubt:
            raise InputError(f"several columns could be the output; {ADVICE}")
        if self._index_in_doubt and not encoding.source.size:
            raise InputError(f"the column index could be an input, or number the rows; {ADVICE}")
        if self.outputs:
            return
        try:
            numbers = self.numbers(first_row, self.inputs)
            _, output = split_row(numbers, encoding)
        except InputError as error:
            raise InputError(f"{error}; {ADVICE}") from error
        while output:
            if len(numbers[-1]) > len(output):
                raise InputError(f"its output starts within a column; see --data_types, or {ADVICE}")
            output = output[: -len(numbers.pop())]
            self.outputs.insert(0, self.inputs.pop())

    def names(self, places: Sequence[int]) -> list[str]:
        return [self.header[place] for place in places]

    def describe(self, with_output: bool) -> str:
        outputs = self.outputs if with_output else []
        unused = [place for place in range(len(self.header)) if place not in self.inputs + outputs]
        roles = {"input": self.inputs, "output": outputs, "not used": unused}
        listed = {role: ", ".join(name or "(unnamed)" for name in self.names(places)) for role, places in roles.items()}
        return "; ".join(f"{role}: {names[:200]}" for role, names in listed.items() if names)


def split_row(cells: list[list[int]], encoding: Encoding) -> tuple[list[int], list[int]]:
    """The input and the output of a row that no header explains: by their types, or else at its last cell."""
    source = encoding.source
    target = encoding.target
    row = [number for cell in cells for number in cell]
    if source.kind == "none":
        return [], row
    if target.size:
        outputs = target.size
    elif source.size:
        outputs = len(row) - source.size
    elif target.dims and (len(cells) != 2 or len(row) == 2):
        raise InputError('a flat row does not show where its output starts; use {"input": ..., "output": ...}')
    else:
        outputs = len(cells[-1]) if len(cells) > 1 else 1
    if not 0 < outputs < len(row) or (source.size and source.size + outputs != len(row)):
        raise InputError(f"has {len(row)} number(s), which is not an input and an output of {source}:{target}")
    return row[:-outputs], row[-outputs:]
