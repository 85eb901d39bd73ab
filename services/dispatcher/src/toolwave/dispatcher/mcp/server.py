"""The connection to one MCP server: made once, kept, and made again when it is lost."""

import asyncio
import contextlib
import logging
import math
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any

import anyio
import httpx2
from mcp import Client, StdioServerParameters, stdio_client, types
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError

from toolwave.common.jsontext import brief
from toolwave.dispatcher.mcp.config import ServerConfig
from toolwave.dispatcher.tool import Arguments, ToolFailure
from toolwave.wire.limits import MAX_REQUEST_BYTES
from toolwave.wire.tasks import spawn

log = logging.getLogger("toolwave")

MOUNTED = "TOOLWAVE_IS_MOUNTED"
"""Set for the servers that we start, so that a toolwave among them starts none."""

_MAX_TOOLS = 10_000
_MAX_LOG_BYTES = 2**23
_RETRY_S = (1.0, 60.0)
_STABLE_S = 30.0


class McpServer:
    def __init__(
        self,
        name: str,
        config: ServerConfig,
        log_file: Path,
        patience_s: float,
        on_change: Callable[[], None],
    ) -> None:
        self.title = f"the MCP server {brief(name)}"
        self.tools: list[types.Tool] = []
        """The last list that it gave. A lost server keeps its tools, so that a call revives it."""
        self.problem = ""
        self._config, self._log_file, self._patience_s = config, log_file, patience_s
        self._on_change = on_change
        self._client: Client | None = None
        self._attempt: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        """Done once the attempt to connect, under way or to come, has succeeded or failed."""
        self._wake = asyncio.Event()
        self._stale = self._lost = self._closing = False
        self._wanted = 0
        """How many calls wait for a connection."""
        self._scope = anyio.CancelScope()
        """Cancelling the task itself would cut short the SDK's stopping of the process."""
        self._task = spawn(self._keep(), "mcp server")

    async def settled(self) -> None:
        """Wait, for a time, for the attempt to connect."""
        await asyncio.wait([self._attempt], timeout=self._patience_s)
        if not (self._client or self.problem):
            self._set_problem(f"{self.title} has not answered in {self._patience_s:g} s")

    async def call(self, tool: str, arguments: Arguments) -> types.CallToolResult:
        """Raises ConnectionClosedError if the outcome is unknown."""
        for may_reconnect in (True, False):
            client = self._client or await self._connected()
            try:
                return await client.call_tool(tool, arguments)
            except (ConnectionClosedError, SessionNotFoundError) as error:
                if self._client is client:
                    self._lose()
                if not _never_arrived(error):
                    raise
                if not may_reconnect:
                    break
        raise ToolFailure(f"{self.title} does not take calls; try again later", started=False)

    async def close(self) -> None:
        self._closing = True
        if self._client is None:
            self._scope.cancel()
        self._lose()
        self._wake.set()
        await asyncio.gather(self._task, return_exceptions=True)

    async def _connected(self) -> Client:
        self._wanted += 1
        self._wake.set()
        try:
            await self.settled()
        finally:
            self._wanted -= 1
        if self._client is None:
            raise ToolFailure(f"{self.problem or self.title + ' was lost'}.", started=False)
        return self._client

    def _lose(self) -> None:
        if self._client is not None:
            self._client, self._lost = None, True
            self._attempt = asyncio.get_running_loop().create_future()
            self._wake.set()

    async def _keep(self) -> None:
        """The SDK's contexts must be entered and left in one task, and this is it."""
        loop, delay_s = asyncio.get_running_loop(), 0.0
        while not self._closing:
            began_s, self._lost = loop.time(), False
            try:
                # A first start may have to download the server, long after we have stopped waiting.
                with anyio.fail_after(6 * self._patience_s) as self._scope:
                    await self._serve()
            except Exception as error:
                self._lose()
                if not (self._lost or self._closing):
                    self._set_problem(f"{self.title} did not start: {self._explain(error)}")
                    self._attempt.set_result(None)
                    self._attempt = loop.create_future()
            stable = self._lost and loop.time() - began_s > _STABLE_S
            delay_s = 0 if stable else min(max(2 * delay_s, _RETRY_S[0]), _RETRY_S[1])
            if not (self._closing or (self._lost and self._wanted)):
                self._wake.clear()
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._wake.wait(), delay_s)

    async def _serve(self) -> None:
        client = Client(
            self._transport(), message_handler=self._heard, validate_tool_results=False, cache=None
        )
        async with client, asyncio.TaskGroup() as group:
            listener = group.create_task(self._listen(client))
            await self._list(client)
            self._scope.deadline = math.inf
            self._client = client
            self._set_problem("")
            self._attempt.set_result(None)
            while self._client is client:
                self._wake.clear()
                if self._stale:
                    await self._list(client)
                    continue
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._wake.wait(), _RETRY_S[1])
                with contextlib.suppress(OSError):
                    if self._log_file.stat().st_size > _MAX_LOG_BYTES:
                        self._log_file.write_bytes(b"")
            listener.cancel()

    async def _list(self, client: Client) -> None:
        self._stale = False
        tools: list[types.Tool] = []
        cursors: list[str | None] = [None]
        while client.server_capabilities.tools and len(tools) + len(cursors) < _MAX_TOOLS:
            page = await client.list_tools(cursor=cursors[-1])
            tools += page.tools
            if not page.next_cursor or page.next_cursor in cursors:
                break
            cursors.append(page.next_cursor)
        if tools != self.tools:
            self.tools = tools
            self._on_change()

    async def _heard(self, message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self._stale = True
            self._wake.set()

    async def _listen(self, client: Client) -> None:
        """From the protocol of 2026-07-28 on, changes are sent only to those who ask."""
        offered = client.server_capabilities.tools
        with contextlib.suppress(Exception):
            if offered and offered.list_changed:
                async with client.listen(tools_list_changed=True) as changes:
                    async for _ in changes:
                        await self._heard(types.ToolListChangedNotification())

    @contextlib.asynccontextmanager
    async def _transport(self) -> AsyncIterator[Any]:
        config = self._config
        async with contextlib.AsyncExitStack() as stack:
            if config.command:
                self._log_file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                self._log_file.write_bytes(b"")
                parameters = StdioServerParameters(
                    command=config.command,
                    args=list(config.args),
                    env=config.env | {MOUNTED: "1"},
                    cwd=config.cwd,
                )
                # Our own stderr may be a pipe that nobody empties.
                opened: Any = stdio_client(
                    parameters, stack.enter_context(self._log_file.open("a"))
                )
            elif config.type == "sse":
                opened = sse_client(config.url, config.headers, sse_read_timeout=24 * 3600)
            else:
                http = httpx2.AsyncClient(
                    headers=config.headers,
                    timeout=httpx2.Timeout(30, read=None),
                    limits=httpx2.Limits(max_connections=None, keepalive_expiry=2),
                )
                opened = streamable_http_client(
                    config.url,
                    http_client=await stack.enter_async_context(http),
                    max_sse_event_size=MAX_REQUEST_BYTES,
                    keep_open_on_network_error=True,
                )
            incoming, outgoing = await stack.enter_async_context(opened)
            yield _Watched(incoming, self._lose), outgoing

    def _set_problem(self, problem: str) -> None:
        if problem != self.problem:
            if problem and not self.problem:
                log.warning("%s", problem)
            self.problem = problem
            self._on_change()

    def _explain(self, error: BaseException) -> str:
        """A URL or a header may hold a key, so neither is quoted."""
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if not self._config.command:
            said = error.message if isinstance(error, MCPError) else type(error).__name__
            return f"{said[:200]}; check its `url` and `headers`, and that it is running"
        if isinstance(error, TimeoutError):
            return f"it never answered; what it printed is in {self._log_file}"
        if isinstance(error, OSError):
            return f"{error.strerror}: {brief(str(error.filename))}; check its `command` and `cwd`"
        return f"{str(error)[:200]}; what it printed is in {self._log_file}"


def _never_arrived(error: Exception) -> bool:
    """A refused GET is the SDK trying to resume the reply to a call that did arrive."""
    cause = error.__cause__
    if isinstance(cause, httpx2.ConnectError | httpx2.ConnectTimeout):
        return cause.request.method == "POST"
    return isinstance(error, SessionNotFoundError)


class _Watched:
    """The SDK's stream of incoming messages. The SDK itself tells nobody when that ends."""

    def __init__(self, stream: Any, on_end: Callable[[], None]) -> None:
        self._stream, self._on_end = stream, on_end

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def __aiter__(self) -> Any:
        return aiter(self._stream)

    async def __aenter__(self) -> None:
        await self._stream.__aenter__()

    async def __aexit__(self, *error: object) -> None:
        self._on_end()
        await self._stream.__aexit__(*error)
