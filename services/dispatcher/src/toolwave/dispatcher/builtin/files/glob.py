"""The `glob` tool."""

import os
from collections.abc import Generator
from contextlib import closing
from functools import partial

from toolwave.dispatcher.builtin.files.base import FileTool, object_schema
from toolwave.dispatcher.builtin.files.ripgrep import Ripgrep
from toolwave.dispatcher.builtin.files.search import Found, Search, Selection, in_order, report
from toolwave.dispatcher.builtin.files.threads import Stop
from toolwave.dispatcher.output.spool import Spool
from toolwave.dispatcher.tool import Arguments, Effect, Outcome, Prepared, ToolSpec

_SORTED_IN_MEMORY = 50_000


class Glob(FileTool):
    spec = ToolSpec(
        "glob",
        "List the files that match a glob, sorted by path. "
        "Skips what .gitignore hides, unless you name that folder.",
        object_schema(
            {
                "pattern": {
                    "type": "string",
                    "minLength": 1,
                    "description": "Such as src/**/*.{ts,tsx}. With no slash, at any depth.",
                }
            },
            {"path": {"type": "string", "description": "Folder to search; default the workspace."}},
        ),
        Effect(reads=("file:{path}",)),
    )

    def prepare(self, arguments: Arguments) -> Prepared:
        selection = Selection.parse(self.workspace, arguments.get("path"), arguments["pattern"])
        return self._prepared(selection.start, partial(_glob, selection))


def _glob(selection: Selection, spool: Spool, stop: Stop) -> Outcome:
    ripgrep = Ripgrep(stop)
    with Search(selection, ripgrep) as search, closing(_paths(search)) as paths:
        return report(paths, "No files match (ignored files are skipped).", ripgrep, spool)


def _paths(search: Search) -> Generator[bytes]:
    if not search.begin():
        return

    def walk(*more: str) -> Generator[Found]:
        with closing(search.run(["--files", *more], b"\0")) as paths:
            yield from ((path, b"") for path in paths)

    for folder, prefix, results in search.by_folder(in_order(walk, _SORTED_IN_MEMORY)):
        for name, _ in results:
            if os.access(name, os.F_OK, dir_fd=folder, follow_symlinks=False):
                yield prefix + name
