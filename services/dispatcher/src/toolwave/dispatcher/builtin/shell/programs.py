"""The programs that are known to only read, and the arguments with which that holds."""

import re
from collections.abc import Callable, Sequence
from itertools import pairwise

from toolwave.dispatcher.builtin.shell.words import Shape, Word

Check = Callable[[Sequence[Word]], bool]

NEVER_FAIL = {":", "echo", "for", "pwd", "true"}
_SEARCHES = {
    "[", "[[", "cmp", "command", "diff", "egrep", "fgrep", "grep", "pgrep", "rg", "test", "type",
    "which",
}  # fmt: skip
_HARMLESS_WITH_ANY_ARGUMENTS = {
    ":", "b2sum", "basename", "cat", "cd", "cksum", "cmp", "column", "comm", "cut", "df", "diff",
    "dirname", "du", "echo", "egrep", "exit", "expand", "expr", "false", "fgrep", "fmt", "fold",
    "grep", "head", "hexdump", "id", "join", "jq", "ls", "md5sum", "nl", "nproc", "od", "paste",
    "pgrep", "printenv", "ps", "pwd", "readlink", "realpath", "rev", "seq", "sha1sum", "sha256sum",
    "sha512sum", "sleep", "stat", "strings", "tac", "tail", "tr", "true", "type", "uname", "wc",
    "which", "whoami", "yes",
}  # fmt: skip


def only_reads(name: str, arguments: Sequence[Word]) -> bool:
    check = _CHECKS.get(name)
    return check(arguments) if check else name in _HARMLESS_WITH_ANY_ARGUMENTS


def searches(name: str, arguments: Sequence[Word]) -> bool:
    """Whether the program exits with 1 to say "no", and with more for an error."""
    if name == "git":
        # Never read-only, since a repository's settings can make any of its commands run programs.
        return bool(arguments) and arguments[0].text in ("grep", "diff")
    return name in _SEARCHES and (name != "command" or _command(arguments))


def _refusing(refused: Callable[[str], bool]) -> Check:
    """Every word counts as a possible option, since which ones are values differs by version."""
    return lambda arguments: all(
        word.shape is Shape.OPERANDS or (word.literal and not refused(word.text))
        for word in arguments
    )


def _without_options(letters: str, *names: str) -> Check:
    def refused(text: str) -> bool:
        if text.startswith("--"):
            start = text[2:].partition("=")[0]
            return bool(start) and any(name.startswith(start) for name in names)
        return text.startswith("-") and any(letter in text for letter in letters)

    return _refusing(refused)


def _all_match(pattern: str, arguments: Sequence[Word]) -> bool:
    return all(word.literal and re.fullmatch(pattern, word.text) for word in arguments)


_only_operands = _refusing(lambda text: text.startswith("-") and text != "-")


def _uniq(arguments: Sequence[Word]) -> bool:
    # A second operand is the output file.
    return _all_match(r"--?[a-zA-Z0-9].*", arguments[:-1]) and _all_match(".*", arguments[-1:])


def _printf(arguments: Sequence[Word]) -> bool:
    # Both `-v` and `%n` assign a variable, which may be PATH.
    return _all_match(r"(?s)(?!-)(?:[^%]|%[-+ #0-9.*]*[%bcdeEfgGioqsuxX])*", arguments[:1])


def _command(arguments: Sequence[Word]) -> bool:
    return bool(arguments) and arguments[0].text in ("-v", "-V")


def _for(arguments: Sequence[Word]) -> bool:
    # The variables that steer bash and other programs are in upper case.
    return _all_match("[a-z_][a-z0-9_]*", arguments[:1])


def _test(arguments: Sequence[Word]) -> bool:
    # `-v 'a[$(command)]'` runs the command, and an unknown word may be either half of that.
    return all(word.shape in (Shape.LITERAL, Shape.SINGLE) for word in arguments) and not any(
        (option.text == "-v" or not option.literal) and ("[" in name.text or not name.literal)
        for option, name in pairwise(arguments)
    )


def _double_bracket(arguments: Sequence[Word]) -> bool:
    # Here a number is an arithmetic expression, which can assign variables and run commands.
    texts = [word.text for word in arguments]
    return (
        "-v" not in texts
        and texts[-1:] == ["]]"]
        and texts.count("]]") == 1
        and all(
            _all_match("[0-9]+", (arguments[index - 1], arguments[index + 1]))
            for index, text in enumerate(texts)
            if text in ("-eq", "-ne", "-lt", "-le", "-gt", "-ge")
        )
    )


def _sed_regex(delimiter: str) -> str:
    # Versions of sed disagree on a delimiter or a backslash in brackets, so neither is accepted.
    # A leading `]` is a member.
    brackets = rf"\[\^?+\]?+(?:\[:[a-z]+:\]|[^\[\]\\\n{delimiter}])*\]"
    return rf"(?:[^\[\\\n{delimiter}]|\\.|{brackets})*"


_SED_ADDRESS = rf"(?:[0-9]+|\$|/{_sed_regex('/')}/)"
_SED_SUBSTITUTION = "|".join(
    rf"s[{mark}]{_sed_regex(mark)}[{mark}](?:[^\\\n{mark}]|\\.)*[{mark}][gpiI0-9]*"
    for mark in "/|#"
)
_SED_SCRIPT = (
    rf"(?: *(?:{_SED_ADDRESS}(?:,(?:{_SED_ADDRESS}|\+[0-9]+))?)?!?"
    rf"(?:[pdq=]|{_SED_SUBSTITUTION}) *(?:;|\Z))+"
)


def _sed(arguments: Sequence[Word]) -> bool:
    words = list(arguments)
    while words and re.fullmatch("-[nErsz]+|--quiet", words[0].text):
        del words[0]
    scripts = []
    while len(words) > 1 and words[0].text == "-e":
        scripts.append(words[1])
        del words[:2]
    if not scripts:
        scripts, words = words[:1], words[1:]
    return _all_match(_SED_SCRIPT, scripts) and _only_operands(words)


def _awk(arguments: Sequence[Word]) -> bool:
    if len(arguments) > 1 and arguments[0].text.startswith("-F"):
        separator = 2 if arguments[0].text == "-F" else 1
        if not arguments[separator - 1].literal:
            return False
        arguments = arguments[separator:]
    # `>` is refused as a comparison too, since telling the two apart takes a parser for awk.
    program = r"(?s)(?!-)(?:(?!system|getline|extension|ARGV|\\\n)[^>|@])*"
    return _all_match(program, arguments[:1]) and _only_operands(arguments[1:])


_FIND_ACTIONS = ("-delete", "-exec", "-fls", "-fprint", "-ok")

_CHECKS: dict[str, Check] = {
    "[": _test,
    "[[": _double_bracket,
    "awk": _awk,
    "base64": _without_options("o", "output"),
    "command": _command,
    "date": lambda arguments: _all_match(r"\+.*|-[uR]|-I[a-z]*", arguments),
    "env": lambda arguments: not arguments,
    "file": _without_options("CpzZ", "compile", "preserve-date", "uncompress-noreport"),
    "find": _refusing(lambda text: text.startswith(_FIND_ACTIONS)),
    "for": _for,
    "printf": _printf,
    "rg": _without_options("z", "pre", "hostname-bin", "search-zip"),
    "sed": _sed,
    "sort": _without_options("oT", "output", "compress-program", "temporary-directory"),
    "test": _test,
    "tree": _without_options("oR"),
    "uniq": _uniq,
}
