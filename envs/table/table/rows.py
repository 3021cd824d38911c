"""Read a table as people save it. This file imports no other of the package, so it can be run without Verifiers."""

import csv
import io
import json
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

HUGGING_FACE = "hf:"
DELIMITERS = ",;\t|"
# Titles and notes may stand above the header, in at most this many lines.
MOST_TITLE_LINES = 50
ROLES = ("system", "user", "assistant")
CHAT_AS_TEXT = re.compile(r"""\[\s*\{\s*["'](role|content)["']\s*:""")


class TableError(ValueError):
    """The table or the reward is wrong. The message names the cause and the fix."""


class Record(NamedTuple):
    place: str
    """Where it stands, for messages."""
    cells: dict[str, Any]
    as_typed: dict[str, Any]
    """The same, but with a JSON file's numbers as their text."""


class Row(NamedTuple):
    place: str
    prompt: str | list[dict[str, Any]]
    answer: Any
    """Text, unless the cell holds a list or an object. None if the table has no such column."""
    others: dict[str, Any]


def plain_name(column: str) -> str:
    """`Ticket ID` is `ticket_id`."""
    return re.sub(r"\W+", "_", column.casefold()).strip("_")


def read_rows(source: str, split: str, prompt_column: str, answer_column: str, needs_answer: bool) -> Iterator[Row]:
    """`split` is for a Hugging Face dataset."""
    empty = True
    for place, cells, as_typed in _records(source, split, prompt_column, answer_column):
        if all(cell is None or cell == "" for cell in cells.values()):
            continue
        empty = False
        prompt, answer = (_find(cells, name, place) for name in (prompt_column, answer_column))
        if prompt is None:
            raise _no_column(place, "prompt", prompt_column, cells)
        if answer is None and needs_answer:
            raise _no_column(place, "answer", answer_column, cells)
        known = None if answer is None else _text(as_typed[answer])
        if needs_answer and isinstance(known, str) and not known.strip():
            raise TableError(f"{place}: the column {answer!r} is empty. Fill it in, or delete the row.")
        taken = {name for name, role in ((prompt, "prompt"), (answer, "answer")) if name and plain_name(name) == role}
        others = {name: cell for name, cell in cells.items() if name not in taken}
        yield Row(place, _prompt(_text(as_typed[prompt]), place, prompt), known, others)
    if empty:
        raise TableError(f"{source} has no rows. Give it one for each task.")


def _find(columns: Iterable[str], wanted: str, place: str) -> str | None:
    alike = [name for name in columns if plain_name(name) == plain_name(wanted)]
    if wanted in alike:
        return wanted
    if len(alike) > 1:
        raise TableError(f"{place}: both {alike[0]!r} and {alike[1]!r} could be the column {wanted!r}. Rename one.")
    return alike[0] if alike else None


def _no_column(place: str, role: str, wanted: str, columns: Iterable[str]) -> TableError:
    names = ", ".join(repr(name[:40]) for name in list(columns)[:20])
    return TableError(
        f"{place}: there is no column {wanted!r}. The columns are {names}. Name the right one with --{role}-column."
    )


def _text(cell: Any) -> Any:
    if isinstance(cell, list | dict):
        return cell
    if cell is None or cell != cell:  # pandas writes NaN for an empty cell.
        return ""
    return json.dumps(cell) if isinstance(cell, bool) else str(cell)


def _prompt(cell: Any, place: str, column: str) -> str | list[dict[str, Any]]:
    if isinstance(cell, str):
        if not cell.strip():
            raise TableError(f"{place}: the column {column!r} is empty. Fill it in, or delete the row.")
        if CHAT_AS_TEXT.match(cell):
            raise TableError(f"{place}: {column!r} holds chat messages as text. Give them as a list, in a JSONL file.")
        return cell
    if not (cell and isinstance(cell, list) and all(map(_is_message, cell))):
        raise TableError(
            f'{place}: {column!r} must be text, or a list of messages such as {{"role": "user", "content": "Hi"}}. '
            f"Each needs text as its content, one of the roles {', '.join(ROLES)}, and no tool calls."
        )
    if cell[-1]["role"] != "user":
        raise TableError(
            f"{place}: the last message of {column!r} must be the user's, since the model writes the reply. If it is "
            "the right reply, move it to the answer column."
        )
    return [{"role": message["role"], "content": message["content"]} for message in cell]


def _is_message(item: Any) -> bool:
    if not isinstance(item, dict):
        return False
    return item.get("role") in ROLES and isinstance(item.get("content"), str) and not item.get("tool_calls")


def _records(source: str, split: str, prompt_column: str, answer_column: str) -> Iterator[Record]:
    if source.startswith(HUGGING_FACE):
        return _dataset_records(source, split)
    path = Path(source).expanduser()
    match path.suffix.lower():
        case ".csv" | ".tsv":
            return _csv_records(path, prompt_column, answer_column)
        case ".jsonl" | ".ndjson" | ".json":
            return _json_records(path)
        case ".parquet":
            return _parquet_records(path)
    raise TableError(
        f"{path} is not a .csv, .tsv, .jsonl, .json or .parquet file. Unpack it, or save it as one of those. In a "
        "spreadsheet, choose CSV UTF-8."
    )


def _read_text(path: Path) -> str:
    fix = "Save the file as UTF-8. In a spreadsheet, choose CSV UTF-8."
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise TableError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise TableError(f"{path}, line {line}: this is not UTF-8 text. {fix}") from error
    if "\0" in text:
        raise TableError(f"{path} holds zero bytes, so it is not UTF-8 text. {fix}")
    return text.replace("\n\ufeff", "\n")  # Files that were joined each bring a byte-order mark.


def _csv_records(path: Path, prompt_column: str, answer_column: str) -> Iterator[Record]:
    csv.field_size_limit(sys.maxsize)
    lines = io.StringIO(_read_text(path)).readlines()
    if not any(map(str.strip, lines)):
        return
    start, delimiter = _find_header(path, lines[: MOST_TITLE_LINES + 1], prompt_column, answer_column)
    rows = _csv_rows(path, lines, start, delimiter)
    place, header = next(rows)
    if twice := [name for name in header if name and header.count(name) > 1]:
        raise TableError(f"{place}: two columns are called {twice[0]!r}. Rename one.")
    for place, cells in rows:
        if len(cells) > len(header):
            raise TableError(
                f"{place}: the row has {len(cells)} cells, and the header has {len(header)}. Put a cell that holds "
                f"{delimiter!r} in double quotes."
            )
        if cells != header:  # Files that were joined repeat it.
            padded = cells + [""] * (len(header) - len(cells))
            named = {name: cell for name, cell in zip(header, padded, strict=True) if name}
            yield Record(place, named, named)


def _csv_rows(path: Path, lines: list[str], start: int, delimiter: str) -> Iterator[tuple[str, list[str]]]:
    """Each row with its place, and without the empty cells at its end."""
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    place = f"{path}, line {start + 1}"
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            yield place, cells
            place = f"{path}, line {start + reader.line_num + 1}"
    except csv.Error as error:
        raise TableError(
            f'{place}: a quoted cell does not end where it should ({error}). Close it, and write "" for a quote in it.'
        ) from error


def _find_header(path: Path, lines: list[str], prompt_column: str, answer_column: str) -> tuple[int, str]:
    """The index of the line that names the columns, and the delimiter under which it does."""
    delimiters = "\t" + DELIMITERS if path.suffix.lower() == ".tsv" else DELIMITERS
    readings = [
        (index, delimiter, [cell.strip() for cell in _cells(line, delimiter) if cell.strip()])
        for index, line in enumerate(lines)
        # The one that gives the most cells is first, since ";prompt" would also pass for a single column's name.
        for delimiter in sorted(delimiters, key=lambda one: -len(_cells(line, one)))
    ]
    for wanted in ((prompt_column, answer_column), (prompt_column,)):
        for index, delimiter, names in readings:
            if set(map(plain_name, wanted)) <= set(map(plain_name, names)):
                return index, delimiter
    # To list the columns, the first line that has several is the best guess.
    index, _, names = min(readings, key=lambda one: (len(one[2]) < 2, not one[2], one[0], -len(one[2])))
    error = _no_column(f"{path}, line {index + 1}", "prompt", prompt_column, names)
    raise TableError(f"{error} If the file has no header, add one.")


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))


def _json_records(path: Path) -> Iterator[Record]:
    """Objects that follow one another, each on a line or on several, or one list of them."""
    text, line, counted = _read_text(path), 1, 0
    usual, verbatim = json.JSONDecoder(), json.JSONDecoder(parse_int=str, parse_float=str)
    end, visible = 0, re.compile(r"\S")
    while found := visible.search(text, end):
        line, counted = line + text.count("\n", counted, found.start()), found.start()
        try:
            (value, end), (as_typed, _) = (decoder.raw_decode(text, counted) for decoder in (usual, verbatim))
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", error)
            raise TableError(
                f"{path}, line {getattr(error, 'lineno', line)}: this is not valid JSON ({cause}). Write each row as "
                '{"prompt": "...", "answer": "..."}.'
            ) from error
        places = [f"item {number + 1}" for number in range(len(value))] if isinstance(value, list) else None
        items = zip(places, value, as_typed, strict=True) if places is not None else [(f"line {line}", value, as_typed)]
        for place, cells, typed in items:
            if not isinstance(cells, dict):
                raise TableError(f'{path}, {place}: a row must be an object, as in {{"prompt": "..."}}.')
            yield Record(f"{path}, {place}", cells, _scalars_from(typed, cells))


def _scalars_from(typed: dict[str, Any], cells: dict[str, Any]) -> dict[str, Any]:
    return {name: cell if isinstance(cell, list | dict) else typed[name] for name, cell in cells.items()}


def _parquet_records(path: Path) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            rows = (cells for batch in file.iter_batches(1024) for cells in batch.to_pylist())
            yield from (Record(f"{path}, row {number}", cells, cells) for number, cells in enumerate(rows, 1))
    except (pyarrow.ArrowException, OSError) as error:
        raise TableError(f"{path} cannot be read as Parquet ({error}). Check the path and the file.") from error


def _dataset_records(source: str, split: str) -> Iterator[Record]:
    import datasets

    name, _, subset = source.removeprefix(HUGGING_FACE).partition(":")
    try:
        dataset = datasets.load_dataset(name, subset or None, split=split)
    except (ValueError, OSError) as error:
        raise TableError(
            f"The split {split!r} of {source} cannot be loaded. {type(error).__name__}: {str(error).rstrip('.')}. "
            f"Write {HUGGING_FACE}OWNER/NAME:SUBSET for a subset, and env.args.split=NAME to train on another split."
        ) from error
    # A class is stored as its number, and the model would have to guess that.
    classes = {column: kind.names for column, kind in dataset.features.items() if isinstance(kind, datasets.ClassLabel)}
    for number, cells in enumerate(dataset, 1):
        for column, names in classes.items():
            cells[column] = None if cells[column] in (None, -1) else names[cells[column]]
        yield Record(f"{source}, row {number} of {split!r}", cells, cells)
