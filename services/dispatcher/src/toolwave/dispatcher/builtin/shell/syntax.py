"""Flattens a command's syntax tree into simple commands and the operators between them.

tree-sitter-bash is made for editors, and at the edges it differs from bash. It skips some
characters, misses backquotes in places, and files a command's last words under a redirection. So
the tree gives the tokens, and each token and each gap between two is then checked by bash's rules.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cache

lazy import tree_sitter_bash
lazy from tree_sitter import Language, Node, Parser

from toolwave.dispatcher.builtin.shell.words import Shape, Unsure, Word, read_word

# The parser takes quadratic time on long pipelines and on runs of stray brackets.
MAX_CHARS = 8192
MAX_PUNCTUATION = 256
_PUNCTUATION = "|&;()<>{}[]$`"

_STATEMENTS = {
    "program", "list", "pipeline", "redirected_statement", "negated_command", "subshell",
    "compound_statement", "for_statement", "do_group", "if_statement", "elif_clause", "else_clause",
}  # fmt: skip
_MADE_OF_WORDS = {"command", "test_command", "unary_expression", "binary_expression"}
_SEPARATORS = {";", "&&", "||", "|", "|&", ")"}
_KEYWORDS = {"(", "{", "}", "!", "do", "done", "if", "then", "elif", "else", "fi"}
_TEST_BRACKETS = {"[", "]", "[[", "]]"}
_TEST_OPERATORS = {"&&", "||", "<", ">"}

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f]")
_GAP = re.compile(rb"(?:[ \t\n](?:\\\n)*)*")
_DISCARD = re.compile(r"[12&]?>>? */dev/null|[12]?>&[12]")
_INPUT = re.compile(r"(<<<|<) *(.+)", re.DOTALL)


@dataclass(slots=True)
class Command:
    words: list[Word] = field(default_factory=list)
    inputs: list[str] = field(default_factory=list)
    """The files that it reads by redirection."""


class _Token(Enum):
    WORD = auto()
    REDIRECTION = auto()
    OPERATOR = auto()
    COMMENT = auto()


def flatten(command: str) -> Iterator[Command | str]:
    """Raises `Unsure` at any syntax that could write, or run something out of sight."""
    current: Command | None = None
    previous = ""
    for kind, text, gap in _tokens(command):
        if current and b"\n" in gap.replace(b"\\\n", b""):
            yield current
            yield ";"
            current = None
        elif previous in (")", "}", "done", "fi") and b"\n" in gap:
            yield ";"
        if kind is _Token.OPERATOR:
            # After a word, a keyword is only an argument; and `((` opens arithmetic.
            if (current and text in _KEYWORDS) or (previous == text == "(" and not gap):
                raise Unsure
            if current:
                yield current
            yield text
            current = None
        elif not gap and (current or (previous and kind is _Token.COMMENT)):
            raise Unsure  # For bash, this goes on with the word before.
        elif kind is not _Token.COMMENT:
            current = current or Command()
            if kind is _Token.WORD:
                current.words.append(_word(text, current))
            else:
                current.inputs += _redirected_files(text)
        previous = text
    if current:
        yield current


def _word(text: str, command: Command) -> Word:
    in_test = command.words[:1] == [Word(Shape.LITERAL, "[[")]
    if text in _TEST_BRACKETS or (in_test and text in _TEST_OPERATORS):
        return Word(Shape.LITERAL, text)
    return read_word(text)


def _redirected_files(redirection: str) -> list[str]:
    if _DISCARD.fullmatch(redirection):
        return []
    if match := _INPUT.fullmatch(redirection):
        source = read_word(match[2])
        if match[1] == "<<<":
            return []
        # Bash itself opens a connection for these names.
        if source.literal and not source.text.startswith(("/dev/tcp/", "/dev/udp/")):
            return [source.text]
    raise Unsure


def _tokens(command: str) -> Iterator[tuple[_Token, str, bytes]]:
    """Each token, with the blanks before it."""
    if (
        len(command) > MAX_CHARS
        or sum(map(command.count, _PUNCTUATION)) > MAX_PUNCTUATION
        or _CONTROL_CHARACTER.search(command)
    ):
        raise Unsure
    source = command.encode()
    position = 0
    for kind, node in _leaves(_parse(source)):
        if not _GAP.fullmatch(gap := source[position : node.start_byte]):
            raise Unsure
        position = node.end_byte
        yield kind, source[node.start_byte : position].decode(), gap
    if not _GAP.fullmatch(source[position:]):
        raise Unsure


def _leaves(root: Node) -> Iterator[tuple[_Token, Node]]:
    pending = [(root, "")]
    while pending:
        node, parent = pending.pop()
        kind = node.type
        if kind in _STATEMENTS or kind in _MADE_OF_WORDS:
            pending += ((child, kind) for child in reversed(node.children))
        elif kind == "comment":
            yield _Token.COMMENT, node
        elif kind in ("file_redirect", "herestring_redirect"):
            yield _Token.REDIRECTION, node
        elif parent in _STATEMENTS and (kind in _SEPARATORS or kind in _KEYWORDS):
            yield _Token.OPERATOR, node
        elif parent in _MADE_OF_WORDS or parent == "for_statement":
            yield _Token.WORD, node
        else:
            raise Unsure


def _parse(source: bytes) -> Node:
    # A parser belongs to one thread, and costs next to nothing.
    root = Parser(_language()).parse(source).root_node
    if root.has_error:
        raise Unsure
    return root


@cache
def _language() -> Language:
    return Language(tree_sitter_bash.language())
