"""The `edit` tool."""

import os
from functools import partial

import webencodings

from toolwave.dispatcher.builtin.files.atomic import locked_parent, replace_file, utf8
from toolwave.dispatcher.builtin.files.base import FILE_PATH, FileTool, counted, object_schema
from toolwave.dispatcher.builtin.files.replacement import Occurrences
from toolwave.dispatcher.builtin.files.threads import Stop
from toolwave.dispatcher.builtin.files.workspace import Location
from toolwave.dispatcher.output.spool import Spool
from toolwave.dispatcher.tool import (
    Arguments,
    Effect,
    InvalidCall,
    Outcome,
    Prepared,
    ToolFailure,
    ToolSpec,
)

_FILE_MIB = 128


class Edit(FileTool):
    spec = ToolSpec(
        "edit",
        "Replace an exact string in a file. It must occur once, unless replace_all is set.",
        object_schema(
            {
                "file_path": FILE_PATH,
                "old_string": {"type": "string", "description": "Exact text, whitespace included."},
                "new_string": {"type": "string", "description": "Text to put in its place."},
            },
            {"replace_all": {"type": "boolean", "description": "Replace every occurrence."}},
        ),
        Effect(writes=("file:{file_path}",)),
    )

    def prepare(self, arguments: Arguments) -> Prepared:
        location = self._locate_file(arguments["file_path"])
        old, new = arguments["old_string"], arguments["new_string"]
        if not old:
            raise InvalidCall("old_string is empty; give the text to replace, or use write")
        if old == new:
            raise InvalidCall("old_string and new_string are the same; give the changed text")
        replace_all = bool(arguments.get("replace_all"))
        return self._prepared(location, partial(_edit, location, old, new, replace_all))


def _edit(
    location: Location, old: str, new: str, replace_all: bool, spool: Spool, stop: Stop
) -> Outcome:
    growth = len(utf8(new, "new_string")) - len(utf8(old, "old_string"))
    with locked_parent(location, stop) as parent:
        with location.open_file(parent) as file:
            _check_size(location, os.fstat(file.fileno()).st_size)
            data = file.read()
        # The BOM stays in the text, and these handlers bring invalid input back byte for byte.
        encoding = webencodings.decode(data[:3], "utf-8")[1].name
        errors = "surrogateescape" if encoding == "utf-8" else "surrogatepass"
        try:
            found = Occurrences(data.decode(encoding, errors), old)
        except UnicodeDecodeError:
            raise ToolFailure(f'"{location}" is damaged UTF-16; replace it with write') from None
        if not found.count:
            raise ToolFailure(f'old_string is not in "{location}"; {_advice_when_absent(old)}')
        if not (replace_all or found.unique):
            times = f"{found.count:,} times" if found.count > 1 else "in overlapping places"
            raise ToolFailure(
                f'old_string occurs {times} in "{location}"; add surrounding text to single '
                "one out, or set replace_all"
            )
        _check_size(location, len(data) + found.count * growth)
        replace_file(location, parent, found.replaced(new, stop).encode(encoding, errors), stop)
    return Outcome(f"Edited {location} ({counted(found.count, 'replacement')}).")


def _check_size(location: Location, size_bytes: int) -> None:
    if size_bytes > _FILE_MIB * 2**20:
        raise ToolFailure(
            f'"{location}" is or would be over {_FILE_MIB} MiB, the most that edit handles; '
            "use a stream editor such as sed"
        )


def _advice_when_absent(old: str) -> str:
    if "\N{REPLACEMENT CHARACTER}" in old:
        return "read shows invalid bytes as U+FFFD, so choose text without that character"
    return "read the file again and copy the text exactly, whitespace included"
