"""Fills a tool's resource templates, such as `file:{path}`, with a call's arguments."""

import posixpath
import re
from collections.abc import Iterable

from toolwave.dispatcher.tool import Arguments, Effect

ANY_FOLDER = "*"
"""For a host whose folder is unknown, so that a relative path may be any file."""

_PLACEHOLDER = re.compile(r"\{([^{}]+)\}")
_FILE = "file:"
_MAX_RESOURCES = 1000
_MAX_VALUE_CHARS = 4096
"""A template with more resources or a longer value than these takes its widest, which is safe."""


class Template:
    def __init__(self, text: str) -> None:
        """Raises ValueError if `text` is no template."""
        self._prefix, *rest = _PLACEHOLDER.split(text)
        self._parts = [
            (field.strip().split("."), literal)
            for field, literal in zip(rest[::2], rest[1::2], strict=True)
        ]
        if not text.strip() or re.search("[{}]", _PLACEHOLDER.sub("", text)):
            raise ValueError(f"{text!r} is no resource; write one like 'db' or 'file:{{path}}'")

    @property
    def fields(self) -> list[str]:
        return [path[0] for path, _ in self._parts]

    def fill(self, arguments: Arguments, folder: str) -> list[str]:
        resources = [self._prefix]
        for path, literal in self._parts:
            values = _values(arguments, path)
            if not values or len(values) * len(resources) > _MAX_RESOURCES:
                resources = [f"{resource}*" for resource in resources]
                break
            resources = [
                f"{resource}{value}{literal}" for resource in resources for value in values
            ]
        return [_absolute(r, folder) if r.startswith(_FILE) else r for r in resources]


class EffectTemplate:
    def __init__(self, declared: Effect) -> None:
        self._reads = [Template(text) for text in declared.reads]
        self._writes = [Template(text) for text in declared.writes]
        self.fields = {field for each in self._reads + self._writes for field in each.fields}
        self.varies = bool(self.fields) or any(
            text.startswith(_FILE) for text in declared.reads + declared.writes
        )
        """Whether `fill` depends on the call."""

    def fill(self, arguments: Arguments, folder: str) -> Effect:
        """An argument that is missing takes its widest value."""
        return Effect(
            tuple([each for template in self._reads for each in template.fill(arguments, folder)]),
            tuple([each for template in self._writes for each in template.fill(arguments, folder)]),
        )


def union(effects: Iterable[Effect]) -> Effect:
    reads: list[str] = []
    writes: list[str] = []
    for effect in effects:
        if effect.opaque:
            return effect
        reads += effect.reads
        writes += effect.writes
    return Effect(tuple(reads), tuple(writes))


def _values(arguments: Arguments, path: list[str]) -> list[str] | None:
    """The texts that a field stands for, or None if it could be anything."""
    values: list[object] = [arguments]
    for key in path:
        found: list[object] = []
        for holder in values:
            value = holder.get(key) if isinstance(holder, dict) else None
            found += value if isinstance(value, list) else (value,)
        values = found
    texts = []
    for value in values:
        if isinstance(value, float) and value.is_integer():
            value = int(value)  # 1.0 passes a schema as an integer, and reaches the tool as 1.
        if not isinstance(value, str | int | float) or value == "":
            return None
        if len(text := str(value)) > _MAX_VALUE_CHARS:
            return None
        texts.append(text)
    return texts


def _absolute(resource: str, folder: str) -> str:
    path = resource[len(_FILE) :]
    # Only the host knows where `~` leads.
    if path.startswith(("*", "~")) or (folder == ANY_FOLDER and not path.startswith("/")):
        return f"{_FILE}*"
    return _FILE + posixpath.normpath(path if path.startswith("/") else f"{folder or '/'}/{path}")
