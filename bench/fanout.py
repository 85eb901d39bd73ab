"""Sub-agents against their slowest, and a mounted MCP server against the bare SDK.

Eight built-in agents talk over HTTP to a scripted backend that takes all eight at once. Each reads
a file in each of two turns and then answers, and its requests take from 0.3 to 1 s. `run_parallel`
is timed whole, against the slowest agent's model time alone. The target is 10% over.

The MCP server echoes its argument over stdio. The SDK's client calls it with result validation and
caching off, as the dispatcher does. toolwave is in process, and is timed from a model's reply with
one call to the messages to append. The target is 0.3 ms more.
"""

import asyncio
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from mcp import Client, StdioServerParameters

from bench.timing import header, medians_ms, ms, row
from tests.dispatcher.turns import chat
from tests.scripted_model import Call, ScriptedModel, results
from toolwave.client import Dispatcher

REQUEST_MS = [300, 400, 500, 600, 700, 800, 900, 1000]
REQUESTS = 3
ECHO = """
from mcp.server.mcpserver import MCPServer

server = MCPServer("echo")

@server.tool(structured_output=False)
async def echo(text: str) -> str:
    return text

server.run()
"""


async def agents(folder: Path, rounds: int = 3) -> None:
    def decide(seen: Any) -> Any:
        found = list(results(seen).values())
        return found[-1] if len(found) == REQUESTS - 1 else Call("read", {"file_path": "notes"})

    async def think(seen: Any) -> None:
        await asyncio.sleep(int(seen.json["messages"][1]["content"]) / 1000)

    (folder / "notes").write_text("the answer")
    tasks = [{"description": "read", "prompt": str(each)} for each in REQUEST_MS]
    async with ScriptedModel(decide) as model:
        model.hold = think
        backend = {"agent_url": model.url, "agent_model": "m", "agent_max_requests": len(tasks)}
        async with Dispatcher(workspace=folder, **backend) as dispatcher:

            async def run() -> None:
                steps = (await dispatcher.run_parallel(tasks))["steps"]
                assert ["the answer" in step["summary"] for step in steps] == [True] * len(tasks)

            took = (await medians_ms({"all": run}, rounds))["all"]
    slowest = max(REQUEST_MS) * REQUESTS
    header("sub-agents", "one after another", "the slowest", "toolwave", "over")
    in_a_row = sum(REQUEST_MS) * REQUESTS
    row([len(tasks), ms(in_a_row), ms(slowest), ms(took), f"{took / slowest - 1:.1%}"])


async def mounted(folder: Path, rounds: int = 20) -> None:
    server = {"command": sys.executable, "args": ["-c", ECHO]}
    config = folder / "mcp.json"
    config.write_text(json.dumps({"mcpServers": {"echo": server}}))
    async with (
        Client(StdioServerParameters(**server), validate_tool_results=False, cache=None) as sdk,
        Dispatcher(mcp_config=config) as dispatcher,
    ):
        (name,) = (each.name for each in dispatcher.listing.tools if each.name.endswith("echo"))
        reply = chat((name, {"text": "hello"}))

        async def bare() -> None:
            assert (await sdk.call_tool("echo", {"text": "hello"})).content[0].text == "hello"

        async def ours() -> None:
            assert (await dispatcher.run_turn(reply))[1]["content"] == "hello"

        took = await medians_ms({"bare": bare, "ours": ours}, rounds, 50)
    header("a call to an MCP server", "the bare SDK", "toolwave", "more")
    row(["stdio", ms(took["bare"]), ms(took["ours"]), ms(took["ours"] - took["bare"])])


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(agents(Path(folder)))
        asyncio.run(mounted(Path(folder)))
