"""Serves MCP on standard input and output."""

import asyncio
import os
import signal
from importlib.metadata import version
from typing import Any

from mcp import MCPError, types
from mcp.server import NotificationOptions, Server, ServerRequestContext
from mcp.server.session import ServerSession
from mcp.server.stdio import stdio_server
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler
from mcp.shared.subscriptions import ToolsListChanged

from toolwave.cli.mcp.jobs import Job
from toolwave.cli.mcp.listing import offered
from toolwave.client import Dispatcher, ToolwaveError
from toolwave.common.jsontext import brief
from toolwave.common.settings import Settings
from toolwave.wire.tasks import spawn

_INPUTS = {"run_tools": "steps", "run_parallel": "tasks"}
_MAX_KEPT_JOBS = 64


class Door:
    """One host's way to the dispatcher."""

    def __init__(self, dispatcher: Dispatcher, settings: Settings) -> None:
        self._dispatcher, self._settings = dispatcher, settings
        self._jobs: dict[str, Job] = {}
        self._session: ServerSession | None = None
        self._bus, self._changed = InMemorySubscriptionBus(), asyncio.Event()
        dispatcher.on_tools_changed = self._changed.set

    async def serve(self) -> None:
        server = Server(
            "toolwave",
            version=version("toolwave"),
            instructions=self._dispatcher.policy or None,
            on_list_tools=self._list_tools,
            on_call_tool=self._call_tool,
            on_subscriptions_listen=ListenHandler(self._bus),
        )
        options = server.create_initialization_options(NotificationOptions(tools_changed=True))
        async with stdio_server() as (incoming, outgoing), asyncio.TaskGroup() as group:
            herald = group.create_task(self._announce_changes())
            await server.run(incoming, outgoing, options)
            herald.cancel()

    async def _announce_changes(self) -> None:
        while await self._changed.wait():
            self._changed.clear()
            await self._bus.publish(ToolsListChanged())
            if self._session:
                await self._session.send_tool_list_changed()

    async def _list_tools(
        self, context: ServerRequestContext[Any], _: object
    ) -> types.ListToolsResult:
        self._session = context.session
        return types.ListToolsResult(tools=offered(self._dispatcher.listing, self._settings))

    async def _call_tool(
        self, context: ServerRequestContext[Any], call: types.CallToolRequestParams
    ) -> types.CallToolResult:
        arguments = call.arguments or {}
        try:
            if call.name in _INPUTS:
                job = Job(self._dispatcher, {_INPUTS[call.name]: arguments})
            elif call.name != "read_output":
                problem = f"there is no tool {brief(call.name)}; call it as a step of run_tools"
                raise MCPError(types.INVALID_PARAMS, problem)
            elif (known := self._jobs.get(str(arguments.get("handle")))) is None:
                return await self._read_output(arguments)
            else:
                job = known
            return await self._wait(job, context)
        except ToolwaveError as error:
            return _text(f"Error: {error.message}", failed=True)

    async def _wait(self, job: Job, context: ServerRequestContext[Any]) -> types.CallToolResult:
        try:
            patience_s = self._settings.mcp_wait_ms / 1000
            result = await job.wait(patience_s, context.session.report_progress)
        except asyncio.CancelledError:
            job.cancel.cancel()
            raise
        if not job.task.done():
            self._jobs[job.handle] = job
            ended = [handle for handle, kept in self._jobs.items() if kept.task.done()]
            for handle in ended[:-_MAX_KEPT_JOBS]:
                del self._jobs[handle]
        return result

    async def _read_output(self, arguments: dict[str, Any]) -> types.CallToolResult:
        step = {"tool": "read_output", "arguments": arguments}
        [call] = (await self._dispatcher.run_batch(steps=[step])).calls
        return _text(call.text, failed=call.status != "ok")


def _text(text: str, *, failed: bool) -> types.CallToolResult:
    return types.CallToolResult(content=[types.TextContent(text=text)], is_error=failed)


async def serve_mcp(dispatcher: Dispatcher, settings: Settings) -> None:
    """Until the host closes standard input, or signals. Open batches are then cancelled."""
    signalled = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, signalled.set)
    async with dispatcher:
        serving = spawn(Door(dispatcher, settings).serve(), "mcp")
        serving.add_done_callback(lambda _: signalled.set())
        await signalled.wait()
    if not serving.done():
        os._exit(0)  # The SDK reads standard input in a thread, which nothing can interrupt.
    serving.result()
