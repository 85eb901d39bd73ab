"""Decides from a command's text whether it only reads, and whether its exit status 1 means "no"."""

import os
import re
from dataclasses import dataclass
from enum import Flag, auto
from pathlib import Path

from toolwave.dispatcher.builtin.shell import programs
from toolwave.dispatcher.builtin.shell.syntax import Command, flatten
from toolwave.dispatcher.builtin.shell.words import Unsure, Word

_LOCALE_SETTING = re.compile(r"(?:LANG|LC_[A-Z]+)=[\w.-]*")


@dataclass(frozen=True, slots=True)
class Analysis:
    read_only: bool = False
    searches: bool = False
    """Only a search or a comparison can make it exit with 1, if the paths in `needs` open."""
    needs: tuple[tuple[str, int], ...] = ()
    """The paths of its `cd` and `<`, with an access mode. Bash exits with 1 for these too."""

    def answered_no(self, exit_code: int, workdir: Path) -> bool:
        return (
            exit_code == 1
            and self.searches
            and all(os.access(os.path.join(workdir, path), mode) for path, mode in self.needs)
        )


def analyse(command: str) -> Analysis:
    reader = _Reader()
    try:
        for item in flatten(command):
            if isinstance(item, Command):
                reader.command(item)
            else:
                reader.operator(item)
    except Unsure:
        return Analysis()
    return reader.result()


class _Cause(Flag):
    """What may be behind an exit status of 1."""

    NOTHING = 0
    SEARCH = auto()
    ERROR = auto()


@dataclass(slots=True)
class _Group:
    """The commands read so far at one level of brackets, of a loop or of an `if`."""

    folder: str
    """Where the group began, relative to the working folder."""
    earlier: _Cause = _Cause.NOTHING
    """From the pipelines that `&&` joins to the last one."""
    last: _Cause = _Cause.NOTHING
    joined_by: str = ";"
    negated: bool = False

    def add(self, cause: _Cause) -> None:
        if self.joined_by == "&&":
            self.earlier |= self.last
        elif self.joined_by in (";", "||"):
            self.earlier = _Cause.NOTHING
        # Under `!`, a 1 is a success, and only that of a search is an answer.
        self.last = _Cause.ERROR if self.negated and cause != _Cause.SEARCH else cause

    @property
    def cause(self) -> _Cause:
        return self.earlier | self.last


class _Reader:
    def __init__(self) -> None:
        self._read_only = True
        self._traceable = True
        self._folder = "."
        self._needs: list[tuple[str, int]] = []
        self._groups = [_Group(self._folder)]

    def result(self) -> Analysis:
        searches = self._traceable and self._groups[0].cause == _Cause.SEARCH
        return Analysis(self._read_only, searches, tuple(self._needs))

    def operator(self, text: str) -> None:
        group = self._groups[-1]
        if text in ("(", "{", "do", "if"):
            self._groups.append(_Group(self._folder))
        elif text in (")", "}", "done", "fi"):
            if len(self._groups) == 1:
                raise Unsure
            self._groups.pop()
            self._groups[-1].add(_Cause.ERROR if text == "fi" else group.cause)
            if text == ")":
                self._folder = group.folder
        elif text == "!":
            group.negated = True
        else:
            group.joined_by = text
            group.negated &= text in ("|", "|&")

    def command(self, command: Command) -> None:
        self._needs += ((os.path.join(self._folder, path), os.R_OK) for path in command.inputs)
        words = command.words
        while len(words) > 1 and _LOCALE_SETTING.fullmatch(words[0].text):
            words = words[1:]
        if words:  # Otherwise, these are the redirections of a group.
            self._groups[-1].add(self._run(words[0].text, words[1:]))

    def _run(self, name: str, arguments: list[Word]) -> _Cause:
        searches = programs.searches(name, arguments)
        if not programs.only_reads(name, arguments):
            if not searches:
                raise Unsure
            self._read_only = False
        if searches:
            return _Cause.SEARCH
        if name == "cd" and len(arguments) == 1 and arguments[0].text[:1] not in ("", "-"):
            self._folder = os.path.normpath(os.path.join(self._folder, arguments[0].text))
            self._needs.append((self._folder + "/", os.X_OK))
            return _Cause.NOTHING
        if name in ("cd", "exit"):
            self._traceable = False
        return _Cause.NOTHING if name in programs.NEVER_FAIL else _Cause.ERROR
