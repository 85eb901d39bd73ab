"""The `write` tool."""

from toolwave.dispatcher.builtin.files.atomic import locked_parent, replace_file, utf8
from toolwave.dispatcher.builtin.files.base import FILE_PATH, FileTool, counted, object_schema
from toolwave.dispatcher.builtin.files.threads import Stop
from toolwave.dispatcher.output.spool import Spool
from toolwave.dispatcher.tool import Arguments, Effect, Outcome, Prepared, ToolSpec


class Write(FileTool):
    spec = ToolSpec(
        "write",
        "Create a file, with its folders, or replace all of its content.",
        object_schema(
            {
                "file_path": FILE_PATH,
                "content": {"type": "string", "description": "The file's whole text."},
            }
        ),
        Effect(writes=("file:{file_path}",)),
    )

    def prepare(self, arguments: Arguments) -> Prepared:
        location = self._locate_file(arguments["file_path"])

        def write(spool: Spool, stop: Stop) -> Outcome:
            data = utf8(arguments["content"], "content")
            with locked_parent(location, stop, create=True) as parent:
                existed = replace_file(location, parent, data, stop)
            verb = "Overwrote" if existed else "Created"
            return Outcome(f"{verb} {location} ({counted(len(data), 'byte')}).")

        return self._prepared(location, write)
