"""The async client."""

import logging
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Literal, Self, Unpack

import msgspec

from toolwave.client.attempts import Attempts
from toolwave.client.hosting import Host
from toolwave.client.link import Link, refuse_remote_settings, require_local
from toolwave.client.requests import BatchOptions, RunOptions, batch_request
from toolwave.client.results import BatchResult, PlannedCall
from toolwave.client.streams import Streams
from toolwave.client.tools import Hosted, Tool
from toolwave.v1 import dispatcher_pb2 as pb
from toolwave.wire.errors import Reason, ToolwaveError
from toolwave.wire.tls import Tls
lazy from toolwave.client.remote import RemoteLink
lazy from toolwave.local.link import LocalLink

log = logging.getLogger("toolwave")

SchemaFormat = Literal["openai", "openai-responses", "anthropic"]

_said_opaque: set[str] = set()


class Dispatcher:
    """Runs a model's tool calls as concurrently as is safe. Use it with `async with`.

    With no `address` the dispatcher runs in this process, and `settings` such as `workspace=` and
    `allow=` configure it. With `"host:port"` it is a server's. Either way `tools` run here.

    `folder` is where those tools look for relative paths, if not in the current folder.
    A batch whose connection breaks carries on if a server answers within `reconnect_s`.
    """

    def __init__(
        self,
        address: str | None = None,
        *,
        tools: Iterable[Callable[..., Any]] = (),
        token: str | None = None,
        tls: Tls | bool | None = None,
        reconnect_s: float = 30,
        folder: str | os.PathLike[str] | None = None,
        config: str | os.PathLike[str] | None = None,
        **settings: object,
    ) -> None:
        refuse_remote_settings(address, config, settings)
        self._address, self._token, self._tls = address, token, tls
        self._reconnect_s = reconnect_s
        self._settings, self._config = settings, Path(config) if config else None
        self._folder = os.path.realpath(folder) if folder else None
        self._tools: dict[str, Hosted] = {}
        for function in tools:
            each = function if isinstance(function, Tool) else Tool(function)
            if each.name in self._tools:
                problem = f"two tools are named {each.name!r}; rename one with @tool(name=...)"
                raise ToolwaveError(Reason.INVALID_TOOL, problem)
            self._tools[each.name] = each.hosted
        self._streams: Streams | None = None
        self.listing = pb.ListToolsResponse()
        """The tools, as `dispatcher.proto` describes them. An MCP server may change them."""
        self.on_tools_changed: Callable[[], object] | None = None

    async def __aenter__(self) -> Self:
        streams = Streams(self._address, self._link, Host(self._tools), self._listed)
        try:
            await streams.live()
        except BaseException:
            await streams.close()
            raise
        self._streams = streams
        opaque = [
            tool.name
            for tool in self.listing.tools
            if tool.name in self._tools
            and not (tool.reads or tool.writes or tool.exclusive or tool.name in _said_opaque)
        ]
        if opaque:
            _said_opaque.update(opaque)
            log.warning(
                "toolwave: these tools declare no effect, so their calls run one at a time: %s. "
                "Add reads=, writes= or read_only=True to @tool.",
                ", ".join(opaque),
            )
        return self

    async def __aexit__(self, *_: object) -> None:
        streams, self._streams = self._streams, None
        if streams is not None:
            await streams.close()

    def tool_schemas(self, format: SchemaFormat = "openai") -> list[Any]:
        """The `tools` for a model request: the caller's, the dispatcher's and `run_tools`."""
        self._opened()
        if format not in self.listing.schemas_json:
            known = ", ".join(sorted(self.listing.schemas_json))
            raise ToolwaveError(Reason.UNKNOWN_FORMAT, f"{format!r} is no format; use {known}")
        return msgspec.json.decode(self.listing.schemas_json[format], type=list)

    @property
    def policy(self) -> str:
        """A few lines for the system prompt, on when to batch calls."""
        self._opened()
        return self.listing.policy

    async def run_turn(self, reply: object, **options: Unpack[RunOptions]) -> list[Any]:
        """Run the calls in a model's reply, an SDK object or a dict. Return the messages to append.

        Those are the assistant's own message, then one result for each call, in the reply's format.
        `reply` may be the SDK's stream: read-only calls then start while the model still writes.
        """
        response = await self._run(reply, None, None, options, answer_only=True)
        return msgspec.json.decode(response.answer_json, type=list)

    async def run_tools(self, steps: object, **options: Unpack[RunOptions]) -> dict[str, Any]:
        """Run a list of steps, or all of `run_tools`' arguments, and return that tool's result."""
        response = await self._run(None, steps, None, options, answer_only=True)
        return msgspec.json.decode(response.answer_json, type=dict)

    async def run_parallel(self, tasks: object, **options: Unpack[RunOptions]) -> dict[str, Any]:
        """Give tasks to sub-agents, and return each one's answer as a step of `run_tools`."""
        response = await self._run(None, None, tasks, options, answer_only=True)
        return msgspec.json.decode(response.answer_json, type=dict)

    async def run_batch(
        self,
        *,
        turn: object = None,
        steps: object = None,
        tasks: object = None,
        **options: Unpack[RunOptions],
    ) -> BatchResult:
        """As the three above, with each call's status and times beside the answer."""
        return BatchResult.of(await self._run(turn, steps, tasks, options, answer_only=False))

    async def plan(
        self,
        *,
        turn: object = None,
        steps: object = None,
        tasks: object = None,
        **options: Unpack[BatchOptions],
    ) -> list[PlannedCall]:
        """Say in which wave each call would run, and why it waits. Run nothing."""
        request = pb.PlanBatchRequest(
            batch=batch_request(turn, steps, tasks, options, pb.Batch()),
            tools=[tool.declaration for tool in self._tools.values()],
            folder=folder_text(self._folder),
        )
        response = await (await self._opened().live()).link.plan_batch(request)
        return [PlannedCall.of(call) for call in response.calls]

    async def read_output(self, handle: str, offset: int = 0, limit: int = 10_000) -> str:
        """Read `limit` characters of an output that was clipped. Past its end, nothing."""
        if min(offset, limit) < 0:
            problem = "offset and limit cannot be negative; count from the output's start"
            raise ToolwaveError(Reason.INVALID_REQUEST, problem)
        request = pb.ReadOutputRequest(handle=handle, offset=offset, limit=limit)
        return (await (await self._opened().live()).link.read_output(request)).text

    async def _run(
        self, turn: object, steps: object, tasks: object, options: RunOptions, *, answer_only: bool
    ) -> pb.RunBatchResponse:
        start = pb.StartBatch(folder=folder_text(self._folder))
        request = batch_request(turn, steps, tasks, options, start.batch)
        request.answer_only = answer_only
        attempts = Attempts(self._opened(), start, options, self._reconnect_s)
        return await attempts.answer(turn if request.stream.more else None)

    def _opened(self) -> Streams:
        if self._streams is None:
            raise RuntimeError("this Dispatcher is not open; use it inside its `with` block")
        return self._streams

    def _listed(self, listing: pb.ListToolsResponse) -> None:
        changed, self.listing = listing.tools != self.listing.tools, listing
        if changed and self.on_tools_changed and self._streams:
            self.on_tools_changed()

    def _link(self) -> Link:
        if self._address is None:
            require_local()
            return LocalLink(self._settings, self._config)
        return RemoteLink(self._address, self._token, self._tls)


def folder_text(folder: str | None) -> str:
    return os.fsencode(folder or os.getcwd()).decode(errors="replace")
