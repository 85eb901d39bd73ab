"""Reads prefill samples from a CSV file."""

import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path

import webencodings

from toolwave.budget.curve import MAX_TOKENS, Sample
from toolwave.wire.errors import Reason, ToolwaveError

MAX_FILE_MIB = 32
MAX_PREFILL_MS = 1_000_000_000
COLUMNS = ("cached_tokens", "new_tokens", "prefill_ms")

_DELIMITERS = ",;\t|"
_HEADER_LINES = 50
_PLAIN = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE)
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([,. '\u2019])\d{3}(?:\1\d{3})*(?:(?!\1)[.,](\d+))?")
_EITHER_WAY = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}")
_UNKNOWN = {"", "-", "?", "na", "n/a", "#n/a", "nan", "none", "null"}

Row = tuple[int, list[str]]


class _BadValue(Exception):
    """What is wrong with a cell, and the next step."""


def read_samples(path: Path) -> list[Sample]:
    """Return one sample or more. Raise `ToolwaveError` at the first that is bad or ambiguous."""
    lines = _read_lines(path)
    start, delimiter, names = _find_header(path, lines)
    places = [names.index(column) for column in COLUMNS]
    rows: list[Row] = []
    for line, cells in _split(path, lines, start, delimiter):
        if any(cells[len(names) :]) or len(cells) <= max(places):
            raise _refuse(
                f"{path} line {line} has {len(cells)} values where the header has {len(names)}: "
                f"{_quote(lines[line - 1].strip())}; give one value for each column, "
                "and write numbers like 1234.5"
            )
        wanted = [cells[place] for place in places]
        # Files joined with `cat` repeat their header.
        if wanted[0].isdigit() or tuple(map(_name, wanted)) != COLUMNS:
            rows.append((line, wanted))
    if not rows:
        raise _refuse(f"{path} has a header but no samples; add a row such as 0,2048,685.6")
    decimal_mark = _decimal_mark(rows, delimiter)
    return [_sample(path, line, cells, decimal_mark) for line, cells in rows]


def _refuse(message: str) -> ToolwaveError:
    return ToolwaveError(Reason.INVALID_REQUEST, message)


def _quote(text: str) -> str:
    return repr(text if len(text) <= 60 else text[:60] + "...")


def _read_lines(path: Path) -> list[str]:
    limit = MAX_FILE_MIB << 20
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise _refuse(f"cannot read {path}: {error.strerror}; give a CSV file of samples") from None
    if len(data) > limit:
        raise _refuse(f"{path} is over the limit of {MAX_FILE_MIB} MiB; keep only the latest rows")
    # Only digits are read, so a note in another encoding may be garbled without harm.
    text, _ = webencodings.decode(data, "utf-8", errors="replace")
    if "\0" in text:
        raise _refuse(f"{path} is not UTF-8 text; save it as CSV in UTF-8")
    if not text.strip():
        raise _refuse(f"{path} is empty; it needs the header {','.join(COLUMNS)} and some rows")
    return io.StringIO(text, newline=None).readlines()


def _name(cell: str) -> str:
    return "_".join(re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", cell).lower()))


def _find_header(path: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    """The header's line number, delimiter and names. A title or comments may come before it."""
    start, delimiter, names = max(
        (
            (line, delimiter, [_name(cell) for cell in cells])
            for line, text in enumerate(lines[:_HEADER_LINES], 1)
            for delimiter in _DELIMITERS
            for cells in csv.reader([text[: csv.field_size_limit()]], delimiter=delimiter)
            if text.strip()
        ),
        key=lambda header: (len(set(COLUMNS) & set(header[2])), not _is_comment(lines, header[0])),
        default=(1, ",", []),
    )
    if missing := [column for column in COLUMNS if column not in names]:
        raise _refuse(
            f"{path} line {start} has no column {' or '.join(missing)}: "
            f"{_quote(lines[start - 1].strip())}; start with the header {','.join(COLUMNS)}"
        )
    if repeated := [column for column in COLUMNS if names.count(column) > 1]:
        raise _refuse(f"{path} line {start} has the column {repeated[0]} twice; remove one")
    return start, delimiter, names


def _is_comment(lines: list[str], line: int) -> bool:
    # A spreadsheet's #N/A or #REF! in the first column is a bad sample, not a remark.
    return re.match(r"#(?!N/A|[A-Z/0]+[!?])", lines[line - 1]) is not None


def _split(path: Path, lines: list[str], start: int, delimiter: str) -> Iterator[Row]:
    # Strict, or an unclosed quote in a note would silently swallow every row after it.
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    line = start + 1
    try:
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            if any(cells) and not _is_comment(lines, line):
                yield line, cells
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise _refuse(f"{path} line {line} is not valid CSV: {error}; check its quotes") from None


def _decimal_mark(rows: list[Row], delimiter: str) -> str:
    """The mark that the file's unambiguous numbers agree on, or "" if they do not settle it."""
    marks = {
        found[1]
        for _, cells in rows
        for cell in cells
        if (found := re.search(r"([.,])\d+$", cell))
        and cell.count(found[1]) == 1
        and not _EITHER_WAY.fullmatch(cell)
    }
    if not marks and delimiter == ",":
        return "."
    return marks.pop() if len(marks) == 1 else ""


def _sample(path: Path, line: int, cells: list[str], decimal_mark: str) -> Sample:
    values = []
    for column, cell in zip(COLUMNS, cells, strict=True):
        try:
            values.append(_value(column, cell, decimal_mark))
        except _BadValue as problem:
            found = _quote(cell) if cell else "empty"
            raise _refuse(f"{path} line {line}: {column} is {found}, {problem}") from None
    return Sample(int(values[0]), int(values[1]), values[2])


def _value(column: str, cell: str, decimal_mark: str) -> float:
    if cell.lower() in _UNKNOWN:
        if column == "cached_tokens":
            raise _BadValue(
                "and an unknown count is not zero; write 0 if nothing was cached, or remove the row"
            )
        raise _BadValue("so the sample is incomplete; fill it in, or remove the row")
    is_time = column == "prefill_ms"
    text = " ".join(cell.replace("\u2212", "-").split())
    value = _number(text.removesuffix("ms").rstrip() if is_time else text, is_time, decimal_mark)
    most = MAX_PREFILL_MS if is_time else MAX_TOKENS
    if value < 0:
        raise _BadValue("which is negative; correct it, or remove the row")
    if value > most:
        raise _BadValue(f"which is over the limit of {most:,}; check its unit, or remove the row")
    if not is_time and not value.is_integer():
        raise _BadValue("which is not a whole number of tokens; correct it, or remove the row")
    if not value and column != "cached_tokens":
        raise _BadValue("so nothing was measured; remove the row")
    return value


def _number(text: str, is_time: bool, decimal_mark: str) -> float:
    if either := _EITHER_WAY.fullmatch(text):
        mark = either[1]
        whole, fraction = text.replace(mark, ""), text.replace(mark, ".")
        if is_time and mark == decimal_mark:
            return float(fraction)
        # Nobody counts tokens to three decimals, but a time may be a thousand times off.
        if not is_time and decimal_mark and mark != decimal_mark:
            return float(whole)
        # A fourth decimal is what makes a fraction unambiguous.
        fix = f"{whole} or {fraction}0" if is_time else "the count with digits only"
        raise _BadValue(f"which could mean {whole} or {fraction}; write {fix}")
    if _PLAIN.fullmatch(plain := text.replace(",", ".")):
        return float(plain)
    if grouped := _GROUPED.fullmatch(text):
        return float(text.replace(grouped[1], "").replace(",", "."))
    example = "milliseconds like 1234.5" if is_time else "a count like 2048"
    raise _BadValue(f"which is not a number; write {example}, or remove the row")
