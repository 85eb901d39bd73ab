"""Runs one call as the dispatcher would, without a scheduler."""

import struct
import zlib
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import jsonschema_rs

from toolwave.dispatcher.builtin.files import Edit, Glob, Grep, Read, Workspace, Write
from toolwave.dispatcher.output.spool import Spool
from toolwave.dispatcher.tool import BatchScope, Outcome, Prepared, ServerTool


async def run(prepared: Prepared) -> Outcome:
    """The outcome, with its output as a string."""
    with closing(Spool()) as spool:
        async with BatchScope() as scope:
            outcome = await prepared.run(spool, scope)
        if isinstance(outcome.output, Spool):
            return replace(outcome, output="".join(outcome.output.chunks()))
        return outcome


async def call(tool: ServerTool, **arguments: Any) -> Outcome:
    jsonschema_rs.validate(tool.spec.schema, arguments)
    return await run(tool.prepare(arguments))


async def text(tool: ServerTool, **arguments: Any) -> str:
    outcome = await call(tool, **arguments)
    assert outcome.ok
    return str(outcome.output)


class Files:
    """The file tools of one workspace."""

    def __init__(self, root: Path, *protected: Path) -> None:
        self.root = root
        self.workspace = Workspace(root, protected)

    def make(self, contents: dict[str, str | bytes]) -> None:
        for name, content in contents.items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_bytes(
                content.encode() if isinstance(content, str) else content
            )

    async def read(self, path: str, **more: Any) -> str:
        return await text(Read(self.workspace), file_path=path, **more)

    async def write(self, path: str, content: str = "new") -> str:
        return await text(Write(self.workspace), file_path=path, content=content)

    async def edit(self, path: str, old: str = "old", new: str = "new", **more: Any) -> str:
        tool = Edit(self.workspace)
        return await text(tool, file_path=path, old_string=old, new_string=new, **more)

    async def grep(self, pattern: str, **more: Any) -> list[str]:
        return (await text(Grep(self.workspace), pattern=pattern, **more)).split("\n")[:-1]

    async def glob(self, pattern: str, **more: Any) -> list[str]:
        return (await text(Glob(self.workspace), pattern=pattern, **more)).split("\n")[:-1]


def png(width: int, height: int) -> bytes:
    def chunk(body: bytes) -> bytes:
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = chunk(b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0))
    pixels = chunk(b"IDAT" + zlib.compress(bytes((width + 1) * height)))
    return b"\x89PNG\r\n\x1a\n" + header + pixels + chunk(b"IEND")
