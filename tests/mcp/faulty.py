"""An MCP server with faults to order: faulty.py FOLDER [PORT]. It keeps notes in the folder."""

import asyncio
import os
import sys
import time
from pathlib import Path

import uvicorn
from mcp import types
from mcp.server import NotificationOptions, Server
from mcp.server.stdio import stdio_server
from mcp.server.streamable_http import EventStore
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler
from mcp.shared.subscriptions import ToolsListChanged
from starlette.responses import Response

READS = ["slow", "noisy", "large", "picture", "pid", "odd.name", "odd_name", "read"]
names = [*READS, "die", "grow", "slow_write", "fail"]
bus = InMemorySubscriptionBus()


def note(line):
    with Path(sys.argv[1], "notes").open("a") as file:
        print(line, file=file)


async def list_tools(_, params):
    start = int(params.cursor or 0) if params else 0
    tools = [
        types.Tool(
            name=name,
            input_schema={"type": "object"},
            annotations=types.ToolAnnotations(read_only_hint=name in READS),
        )
        for name in names[start : start + 5]
    ]
    return types.ListToolsResult(
        tools=tools, next_cursor=str(start + 5) if names[start + 5 :] else None
    )


async def call_tool(context, params):
    result = types.CallToolResult(content=[types.TextContent(text=params.name)])
    match params.name:
        case "die":
            await asyncio.sleep(0.2)  # A resumable reply has begun by then.
            note("died")
            os._exit(1)
        case "slow" | "slow_write":
            try:
                await asyncio.sleep(60)
            except asyncio.CancelledError:
                note("cancelled")
                raise
        case "noisy":
            print("x" * 2**20, file=sys.stderr, flush=True)
        case "large":
            result.content[0].text = "y" * 2**20 + "end"
        case "picture":
            result.content.append(types.ImageContent(data="cG5n", mime_type="image/png"))
            result.structured_content = {"size": 3}
        case "pid":
            result.content[
                0
            ].text = f"{os.getpid()} {os.environ.get('GIVEN')} {os.environ.get('KEPT')}"
        case "grow":
            names.append("grown")
            await bus.publish(ToolsListChanged())
            await context.session.send_tool_list_changed()
        case "fail":
            result.is_error = True
    return result


server = Server(
    "faulty",
    on_list_tools=list_tools,
    on_call_tool=call_tool,
    on_subscriptions_listen=ListenHandler(bus),
)


async def main():
    options = server.create_initialization_options(NotificationOptions(tools_changed=True))
    async with stdio_server() as streams:
        await server.run(*streams, options)


class Events(EventStore):
    async def store_event(self, stream_id, message):
        return str(time.time_ns())

    async def replay_events_after(self, last_event_id, send_callback):
        return None


def resumable():
    """A server of 2025, whose replies have event ids."""
    app = server.streamable_http_app(event_store=Events())

    async def legacy(scope, receive, send):
        version = dict(scope.get("headers", ())).get(b"mcp-protocol-version", b"")
        await (Response(status_code=400) if version >= b"2026" else app)(scope, receive, send)

    return legacy


if sys.argv[2:]:
    app = resumable() if os.environ.get("RESUMABLE") else server.streamable_http_app()
    uvicorn.run(app, port=int(sys.argv[2]), log_level="critical")
else:
    asyncio.run(main())
