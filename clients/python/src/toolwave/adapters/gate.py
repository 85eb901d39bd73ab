"""What every adapter shares: the tools' effects, and a dispatcher that releases their calls."""

import asyncio
import functools
import os
import re
import threading
from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import Any, TypedDict, Unpack

import msgspec

from toolwave.adapters.releaser import Releaser
from toolwave.adapters.turn import Call, Turn
from toolwave.client import Tls, Tool
from toolwave.client.dispatcher import folder_text
from toolwave.client.link import require_local
lazy from toolwave.local.conflicts import Conflicts


class Effect(TypedDict, total=False):
    """As for `@tool`."""

    reads: str | Sequence[str]
    writes: str | Sequence[str]
    read_only: bool


Effects = Mapping[str, Effect]
"""By tool name. A tool that is not here runs alone."""


class Options(TypedDict, total=False):
    """As for `Dispatcher`."""

    address: str | None
    token: str | None
    tls: Tls | bool | None
    reconnect_s: float
    folder: str | os.PathLike[str] | None


_UNDECLARED = "tool"
_NEVER_MS = 2**32 - 1
_NO_LIMITS = {
    "turn_max_calls": 10**6,
    "turn_max_parallel": 10**6,
    "max_batches": 10**6,
    "max_bytes": 2**62,
}
_FIELD = re.compile(r"\{\s*([^{}.]*?)\s*[.}]")


class Gate:
    """Serves any number of runs, event loops and threads."""

    def __init__(self, effects: Effects, **options: Unpack[Options]) -> None:
        if unknown := options.keys() - Options.__annotations__.keys():
            known = ", ".join(Options.__annotations__)
            raise TypeError(f"there is no option {min(unknown)}; use {known}")
        self._remote = options.get("address") is not None
        if not self._remote:
            require_local()
        self._options: dict[str, Any] = {**options, **({} if self._remote else _NO_LIMITS)}
        self._tools = [_stand_in(_UNDECLARED, {})]
        self._declared: dict[str, tuple[str, list[str], bool]] = {}
        for number, (name, effect) in enumerate(effects.items()):
            if not isinstance(effect, Mapping) or effect.keys() - Effect.__annotations__.keys():
                raise TypeError(
                    f"the effect of {name!r} cannot be {effect!r}; give a dict with reads, writes "
                    'or read_only, such as {"writes": "file:{path}"}'
                )
            # The dispatcher reserves some names, and takes fewer characters than a framework.
            alias = f"tool.{name if re.fullmatch(r'[A-Za-z0-9_-]{1,100}', name) else f'.{number}'}"
            self._tools.append(tool := _stand_in(alias, effect))
            reads, writes = tool.hosted.declaration.reads, tool.hosted.declaration.writes
            fields = [field for each in (*reads, *writes) for field in _FIELD.findall(each)]
            self._declared[name] = alias, fields, bool(reads and not writes)
        declarations = (tool.hosted.declaration for tool in self._tools)
        self._conflicts = None if self._remote else Conflicts(declarations)
        folder = options.get("folder")
        self._folder = self._options["folder"] = os.path.realpath(folder) if folder else None
        self._releasers: dict[asyncio.AbstractEventLoop, tuple[Releaser, object]] = {}

    def call(self, call_id: str | None, name: str, arguments: object) -> Call:
        """`arguments` is a dict or JSON. Only those that the effect names leave this process."""
        alias, fields, read_only = self._declared.get(name) or (_UNDECLARED, [], False)
        named = {}
        if fields and isinstance(arguments, str):
            try:
                arguments = msgspec.json.decode(arguments)
            except ValueError, RecursionError:  # The framework judges it; its effect is widest.
                arguments = None
        if fields and isinstance(arguments, dict):
            named = {field: arguments.get(field) for field in fields}
        return Call(call_id, name, alias, named, read_only)

    def turn(self, calls: list[Call], *, blocking: bool = False) -> Turn:
        """`blocking` is for calls that wait in threads, and not on the running loop."""
        # Waking another thread costs more than the rest of a turn, but grpc.aio wants one loop.
        home = _background_loop() if blocking or self._remote else asyncio.get_running_loop()
        return Turn(calls, self._releaser, home, self._remote, free=self._free(calls))

    def _free(self, calls: list[Call]) -> bool:
        """If no two calls conflict, none waits or is skipped, and the dispatcher is not needed."""
        if len(calls) == 1 or all(call.read_only for call in calls):
            return True
        return self._conflicts is not None and self._conflicts.none_among(
            [(call.alias, call.arguments) for call in calls], folder_text(self._folder)
        )

    async def _releaser(self) -> Releaser:
        loop = asyncio.get_running_loop()
        if loop not in self._releasers:
            for closed in [each for each in list(self._releasers) if each.is_closed()]:
                self._releasers.pop(closed, None)
            life = _life(Releaser(tools=self._tools, **self._options))
            self._releasers[loop] = await anext(life), life
        return self._releasers[loop][0]


async def _life(releaser: Releaser) -> AsyncGenerator[Releaser]:
    """asyncio closes a generator when its loop ends or it is dropped, so users close nothing."""
    async with releaser:
        yield releaser


def _stand_in(name: str, effect: Effect) -> Tool[..., None]:
    return Tool(lambda: None, name=name, schema={}, timeout_ms=_NEVER_MS, exclusive=False, **effect)


@functools.cache
def _background_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="toolwave gate", daemon=True).start()
    return loop


os.register_at_fork(after_in_child=_background_loop.cache_clear)
