"""Turns what a tool returned or raised into its result."""

import logging
from collections.abc import Sequence

import msgspec
lazy import pydantic_core

from toolwave.v1 import dispatcher_pb2 as pb
from toolwave.wire.image import Image
from toolwave.wire.limits import check_size

log = logging.getLogger("toolwave")

_MAX_ERROR_CHARS = 100_000


class ToolError(Exception):
    """Raise it in a tool to fail with exactly this message. Other exceptions add their type."""


class Reply(msgspec.Struct, gc=False):
    text: str
    size_bytes: int = 0
    is_error: bool = False
    structured: bool = False
    images: Sequence[Image] = ()
    stopped: bool = False

    def write_to(self, result: pb.ToolResult) -> pb.ToolResult:
        result.text = self.text
        if self.is_error or self.structured or self.images:
            result.is_error, result.structured = self.is_error, self.structured
            result.stopped = self.stopped
            for media_type, data in self.images:
                result.images.add(media_type=media_type, data=data)
        return result


def returned(value: object) -> Reply:
    """Text stays text, images stay images, and anything else becomes JSON."""
    if isinstance(value, str):
        return _sized(Reply(value))
    if value is None:
        return Reply("")
    if isinstance(value, bytes):
        return _sized(Reply(value.decode(errors="replace")))
    parts = [value] if isinstance(value, Image) else value
    if isinstance(parts, list | tuple) and (images := [p for p in parts if isinstance(p, Image)]):
        text = "\n".join(returned(part).text for part in parts if not isinstance(part, Image))
        images = [Image(str(media_type), bytes(data)) for media_type, data in images]
        return _sized(Reply(text or "(see the image)", images=images))
    try:
        data = pydantic_core.to_json(value, fallback=str, inf_nan_mode="strings")
    except ValueError:  # The tool has done its work, so this must not make it a failure.
        return _sized(Reply(repr(value)))
    return _sized(Reply(data.decode(), structured=True))


def raised(tool: str, error: BaseException, interrupted: bool) -> Reply:
    log.debug("the tool %s raised", tool, exc_info=error)
    text = str(error)[:_MAX_ERROR_CHARS]
    if not isinstance(error, ToolError):
        text = f"{type(error).__name__}: {text}".removesuffix(": ")
    return _sized(Reply(f"Error: {text}", is_error=True, stopped=interrupted))


def _sized(reply: Reply) -> Reply:
    if reply.text.isascii():
        reply.size_bytes = len(reply.text)
    else:  # Protobuf refuses a lone surrogate, such as an undecodable file name leaves.
        data = reply.text.encode(errors="replace")
        reply.text, reply.size_bytes = data.decode(), len(data)
    for image in reply.images:
        reply.size_bytes += len(image.data)
    check_size("the tool ran, but its result", reply.size_bytes, "ask it for less")
    return reply
