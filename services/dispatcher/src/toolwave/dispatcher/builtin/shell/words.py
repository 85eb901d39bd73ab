"""Works out what one word of a command stands for, as far as its text shows."""

import re
from enum import Enum, auto
from typing import NamedTuple


class Unsure(Exception):
    """The command has a form that is not known to be harmless."""


class Shape(Enum):
    LITERAL = auto()
    OPERANDS = auto()
    """Any number of arguments, none of which starts with a dash: `src/*.py`."""
    SINGLE = auto()
    """One unknown argument: `"$name"`."""
    ANYTHING = auto()
    """Any number of unknown arguments: `$name`, `*.py`."""


class Word(NamedTuple):
    shape: Shape
    text: str = ""
    """The argument, if it is literal."""

    @property
    def literal(self) -> bool:
        return self.shape is Shape.LITERAL


# Other forms of `$` can run a command or assign a variable, some by way of arithmetic.
_VARIABLE = r"\$(?:[A-Za-z_]\w*|\{[A-Za-z_]\w*\}|[0-9?$#])"
_UNQUOTED = re.compile(
    rf"""(?P<text>[^\s\\'"`$;&|<>()*?\[{{~]+)
    | \\(?P<escaped>[^\n])
    | '(?P<raw>[^']*)'
    | "(?P<quoted>(?:[^"\\]|\\.)*)"
    | (?P<single>\$'(?:[^'\\]|\\.)*')
    | (?P<pattern>[*?\[{{~])
    | (?P<split>{_VARIABLE})""",
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_QUOTED = re.compile(
    rf"""\\(?P<escaped>[\\"`$])
    | (?P<text>[^\\`$]+ | \\[^\n] | \$(?=[ |)/]|\\[^\n]|\Z))
    | (?P<single>{_VARIABLE})""",
    re.VERBOSE | re.ASCII,
)


def read_word(source: str) -> Word:
    """Raises `Unsure` unless bash takes `source` as one word, and expands it with no effect."""
    pieces = _pieces(_UNQUOTED, source)
    kinds = {kind for kind, _ in pieces}
    if "split" in kinds:
        return Word(Shape.ANYTHING)
    if "pattern" in kinds:
        kind, start = pieces[0]
        dashless = start == "~" or (kind == "text" and not start.startswith("-"))
        return Word(Shape.OPERANDS if dashless else Shape.ANYTHING)
    if "single" in kinds:
        return Word(Shape.SINGLE)
    return Word(Shape.LITERAL, "".join(text for _, text in pieces))


def _pieces(grammar: re.Pattern[str], source: str) -> list[tuple[str, str]]:
    pieces: list[tuple[str, str]] = []
    position = 0
    while position < len(source):
        match = grammar.match(source, position)
        if match is None or (kind := match.lastgroup) is None:
            raise Unsure
        pieces += _pieces(_QUOTED, match[kind]) if kind == "quoted" else [(kind, match[kind])]
        position = match.end()
    return pieces
