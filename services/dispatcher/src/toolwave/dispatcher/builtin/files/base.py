"""What the file tools share: their schemas' shape, and the way that a call runs."""

import errno
from collections.abc import Callable
from functools import partial
from typing import Any

from toolwave.dispatcher.builtin.files.threads import Stop, in_thread
from toolwave.dispatcher.builtin.files.workspace import Location, Workspace
from toolwave.dispatcher.output.spool import Spool
from toolwave.dispatcher.tool import (
    Arguments,
    BatchScope,
    Effect,
    InvalidCall,
    Outcome,
    Prepared,
    ServerTool,
    ToolFailure,
)

Schema = dict[str, Any]

FILE_PATH: Schema = {
    "type": "string",
    "minLength": 1,
    "description": "Relative to the workspace, or absolute inside it.",
}

_NEXT_STEP: dict[int | None, str] = {
    errno.ENOENT: "check the path, or find the file with glob",
    errno.ENOTDIR: "a part of the path is not a real folder, so check the path",
    errno.ELOOP: "the path changed during the call, so check it and send the call again",
    errno.EACCES: "check the permissions of the file and its folders",
    errno.ENOSPC: "free some space and send the call again",
}


def object_schema(required: dict[str, Schema], optional: dict[str, Schema] | None = None) -> Schema:
    # Models in a provider's strict mode send null for what they mean to leave out.
    nullable = {
        name: schema | {"type": [schema["type"], "null"]}
        for name, schema in (optional or {}).items()
    }
    return {
        "type": "object",
        "properties": required | nullable,
        "required": list(required),
        "additionalProperties": False,
    }


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


class FileTool(ServerTool):
    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace

    def foresee(self, arguments: Arguments) -> Effect:
        path = arguments.get("file_path", arguments.get("path"))
        return self._effect(self.workspace.locate(path).path if isinstance(path, str) else "*")

    def _effect(self, path: object) -> Effect:
        resources = (f"file:{path}",)
        return Effect(reads=resources) if self.spec.effect.read_only else Effect(writes=resources)

    def _locate_file(self, given: str) -> Location:
        location = self.workspace.locate(given)
        # Resolving drops the slash, and `write` would then make a file of that name.
        if given.endswith(("/", "/.")):
            raise InvalidCall(f'"{given}" names a folder; name a file in it (glob lists them)')
        return location

    def _prepared(self, location: Location, work: Callable[[Spool, Stop], Outcome]) -> Prepared:
        """A call that does blocking `work` on `location`."""

        def attempt(spool: Spool, stop: Stop) -> Outcome:
            location.confirm()
            try:
                return work(spool, stop)
            except OSError as error:
                step = _NEXT_STEP.get(error.errno, "repair that, or use another path")
                raise ToolFailure(
                    f'cannot {self.spec.name} "{location}": {error.strerror or error}; {step}'
                ) from error

        async def run(spool: Spool, scope: BatchScope) -> Outcome:
            return await self._perform(location, partial(attempt, spool))

        return Prepared(self._effect(location.path), run)

    async def _perform(self, location: Location, work: Callable[[Stop], Outcome]) -> Outcome:
        return await in_thread(work)
