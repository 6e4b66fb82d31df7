"""Reads the rows of a CSV file as spreadsheets and people save it."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from cba_controller.simulator.workload import WorkloadError

MOST_BYTES = 64 * 2**20
_SEPARATORS = ",;\t|"
_LINES_ABOVE_HEADER = 20
_ERRORS_SHOWN = 10
_THOUSANDS = re.compile(r"[1-9]\d{0,2}\.\d{3}")
_CELL_START, _FORMULA = r"(^|[;\t\r\n])", r"""(?=['"\s]{0,99}[=+@-])"""
"""A spreadsheet may split a line at semicolons or tabs, whatever we separate it with."""
_BARE_FORMULA, _MARKED_FORMULA = re.compile(_CELL_START + _FORMULA), re.compile(f"{_CELL_START}'{_FORMULA}")


class Column(NamedTuple):
    """One column of a file. If it is optional and absent, its cells count as empty."""

    name: str
    parse: Callable[[str], Any]
    optional: bool = False
    other_names: tuple[str, ...] = ()


def as_text(row: Iterable[object]) -> list[object]:
    """Puts an apostrophe before any text that a spreadsheet would run as a formula. Reading takes it off."""
    return [_BARE_FORMULA.sub(r"\1'", cell) if isinstance(cell, str) else cell for cell in row]


def read_table(path: Path, columns: Sequence[Column], most: int) -> list[tuple[int, dict[str, Any]]]:
    """Returns each row's line number and parsed cells. More than `most` rows are an error."""
    rows, errors = [], []
    for line, cells in _records(path, columns):
        row = {}
        for column in columns:
            text = cells.get(column.name, "")
            if "'" in text:
                text = _MARKED_FORMULA.sub(r"\1", text)
            try:
                row[column.name] = column.parse(text)
            except ValueError as wanted:
                errors.append(f"{path}, line {line}: {column.name} is {text[:40]!r}, and must be {wanted}")
        if not row["name"]:
            errors.append(f"{path}, line {line}: the name is empty")
        rows.append((line, row))
        if len(rows) > most:
            raise WorkloadError(f"{path} has more than {most:,} rows, which is the limit")
        if len(errors) >= _ERRORS_SHOWN:
            break
    if errors or not rows:
        raise WorkloadError("\n".join(errors) or f"{path} has no rows below its header")
    return rows


def _records(path: Path, columns: Sequence[Column]) -> Iterator[tuple[int, dict[str, str]]]:
    """Yields the line number and the wanted cells of each row that is not empty."""
    lines = io.StringIO(_text(path), newline="").readlines()
    above, separator, header = _find_header(path, lines, columns)
    last_required = max(header.index(column.name) for column in columns if not column.optional)
    wanted = {column.name for column in columns}
    reader = csv.reader(lines[above:], delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for record in reader:
            line, cells = above + reader.line_num, [cell.strip() for cell in record]
            if any(cells[len(header) :]):
                raise WorkloadError(f"{path}, line {line}: it has more cells than the header's {len(header)}")
            if any(cells):
                if len(cells) <= last_required:
                    raise WorkloadError(f"{path}, line {line}: it has no cell for {header[len(cells)]}")
                row = {name: cell for name, cell in zip(header, cells, strict=False) if name in wanted}
                numbers = (cell for name, cell in row.items() if name != "name")
                if separator == ";" and (unclear := next(filter(_THOUSANDS.fullmatch, numbers), None)):
                    raise WorkloadError(
                        f"{path}, line {line}: in a file with semicolons, {unclear} may mean thousands "
                        f"or a fraction; write {unclear.replace('.', '')} or {unclear}0"
                    )
                yield line, row
    except csv.Error as error:
        raise WorkloadError(f"{path}, line {above + reader.line_num}: {error}") from None


def _text(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            text = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise WorkloadError(f"{path} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise WorkloadError(f'{path} is not UTF-8 text: save it as "CSV UTF-8"') from None
    if len(text) > MOST_BYTES:
        raise WorkloadError(f"{path} is larger than {MOST_BYTES // 2**20} MiB, which is the limit")
    return text


def _find_header(path: Path, lines: list[str], columns: Sequence[Column]) -> tuple[int, str, list[str]]:
    """Returns the header's line number, its separator and its column names.

    csv.Sniffer gives up on title lines, and on rows that leave out their optional cells.
    """
    required = [column.name for column in columns if not column.optional]
    missing = set(required)
    for number, line in enumerate(lines[:_LINES_ABOVE_HEADER], 1):
        for separator in _SEPARATORS:
            header = _named([cell.strip().strip('"') for cell in line.split(separator)], columns)
            if twice := [column.name for column in columns if header.count(column.name) > 1]:
                raise WorkloadError(f"{path}, line {number}: the header has {twice[0]} twice")
            missing = min(missing, set(required).difference(header), key=len)
            if not missing:
                return number, separator, header
    lacking = ", ".join(name for name in required if name in missing)
    raise WorkloadError(f"{path} needs a header with {', '.join(required)}; it lacks {lacking}")


def _named(titles: list[str], columns: Sequence[Column]) -> list[str]:
    """Gives each title its column's name. Another name for a column counts only if its own is absent."""
    spelt = [_letters(title) for title in titles]
    names = {}
    for column in columns:
        present = (it for it in map(_letters, (column.name, *column.other_names)) if it in spelt)
        names[next(present, None)] = column.name
    return [names.get(letters, title) for letters, title in zip(spelt, titles, strict=True)]


def _letters(title: str) -> str:
    return re.sub(r"[\s_-]", "", title.lower())
