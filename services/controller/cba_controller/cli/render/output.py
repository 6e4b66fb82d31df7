"""Prints text, tables and JSON. Text from outside never acts as markup or terminal codes."""

import json
import re
import sys
import textwrap
import unicodedata
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import msgspec
from rich.console import Console
from rich.text import Text

from cba_controller.model.verdicts import name_list as name_list
from cba_controller.orders.wording import counted as counted

_GAP = "  "
_NARROWEST_NOTE = 44


class Line(NamedTuple):
    """One line of output, with its rich style."""

    text: str = ""
    style: str = ""


class Row(NamedTuple):
    """One row of a table."""

    cells: Sequence[str]
    note: str = ""
    """A sentence that follows the cells, or goes below them where the terminal is too narrow."""
    style: str = ""


def printable(text: str) -> str:
    """Returns the text with line breaks as spaces, and other control characters escaped."""
    if text.isprintable():
        return text
    return "".join(
        c if c.isprintable() or unicodedata.category(c) == "Zs" else " " if c.isspace() else ascii(c)[1:-1]
        for c in text
    )


def width() -> int | None:
    """Returns the terminal's width, or None in a pipe, where nothing is wrapped."""
    return Console().width if sys.stdout.isatty() else None


def table(headings: Sequence[str], rows: Sequence[Row], note_heading: str = "") -> list[Line]:
    """Lays rows out in columns.

    rich.table cannot put a note below its row, and takes seconds for thousands of nodes.
    """
    everything = [Row(headings, note_heading, "bold"), *rows]
    cells = [[printable(cell) for cell in row.cells] for row in everything]
    sizes = [max(map(len, column)) for column in zip(*cells, strict=True)]
    used, available = sum(sizes) + len(_GAP) * len(sizes), width()
    lines = []
    for number, (row, texts) in enumerate(zip(everything, cells, strict=True)):
        start = "".join(text.ljust(size) + _GAP for text, size in zip(texts, sizes, strict=True))
        note = printable(row.note)
        if available is None or available - used >= _NARROWEST_NOTE:
            first, *rest = [note] if available is None else _wrapped(note, available - used) or [""]
            lines.append(Line((start + first).rstrip(), row.style))
            lines += (Line(" " * used + part, row.style) for part in rest)
        else:
            lines.append(Line(start.rstrip(), row.style))
            lines += paragraph(note, "dim", indent=4) if number and note else []
    return lines


def paragraph(text: str, style: str = "", indent: int = 0) -> list[Line]:
    """Wraps the text to the terminal's width."""
    available = width()
    parts = [text] if available is None else _wrapped(printable(text), max(available - indent, 20))
    return [Line(" " * indent + part, style) for part in parts]


def _wrapped(text: str, size: int) -> list[str]:
    """Wraps the text, but keeps names and `commands` whole, so that they can be copied."""
    # A printable text holds no NUL, so that can stand for a space that must not break.
    glued = re.sub(r"`[^`]{1,40}`", lambda command: command[0].replace(" ", "\0"), text)
    lines = textwrap.wrap(glued, size, break_long_words=False, break_on_hyphens=False)
    return [line.replace("\0", " ") for line in lines]


def rendered(lines: Iterable[Line]) -> Text:
    """Joins the lines into one text that is safe to print."""
    return Text("\n").join(Text(printable(line.text), line.style) for line in lines)


def show(lines: Iterable[Line]) -> None:
    """Prints lines on standard output."""
    Console(soft_wrap=True).print(rendered(lines))
    sys.stdout.flush()


def say(text: str) -> None:
    """Prints a paragraph on standard output."""
    show(paragraph(text))


def log(text: str, style: str = "") -> None:
    """Prints a line on standard error, which keeps it out of `-o json`."""
    Console(stderr=True, soft_wrap=True).print(rendered([Line(text, style)]))


def warn(text: str) -> None:
    """Prints a warning, unless the text is empty."""
    if text:
        log(f"warning: {text}", "yellow")


def warn_about(problem: str, names: Sequence[str]) -> None:
    """Prints a warning that lists the names, if there are any."""
    warn(f"{problem}: {name_list(names)}" if names else "")


def warn_of(caveats: Iterable[str]) -> None:
    """Prints what to bear in mind about the status that a result comes from."""
    for caveat in caveats:
        log(caveat, "yellow")


def error(text: str) -> None:
    log(f"error: {text}", "red")


def show_json(value: object, *, one_line: bool = False) -> None:
    print(json.dumps(msgspec.to_builtins(value), indent=None if one_line else 2), flush=True)


def show_result(as_json: bool, data: object, text: str | Iterable[Line]) -> None:
    """Prints a command's result: the data as JSON, or else the text, which is a paragraph or lines."""
    if as_json:
        show_json(data)
    else:
        show(paragraph(text) if isinstance(text, str) else text)
