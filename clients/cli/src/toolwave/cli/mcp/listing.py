"""The three tools that a host is offered, described for a model that sees no others of ours."""

import json

from mcp import types

from toolwave.common import jsontext
from toolwave.common.settings import Settings
from toolwave.dispatcher.own_tools import NO_AGENT, RESERVED, run_parallel_spec
from toolwave.v1 import dispatcher_pb2 as pb

_WAITING = " It also waits for a batch that is still running, given that batch's handle."


def offered(listing: pb.ListToolsResponse, settings: Settings) -> list[types.Tool]:
    own = {tool.name: tool for tool in listing.tools if tool.name in RESERVED}
    steps = [tool for tool in listing.tools if tool.name not in RESERVED]
    read_only = all(tool.reads and not (tool.writes or tool.exclusive) for tool in steps)
    reaches_out = bool(settings.mcp_config or {"shell", "web"}.intersection(settings.allow))
    catalogue = [
        f"- {tool.name}: {tool.description} Arguments: {tool.schema_json}" for tool in steps
    ]
    lines = [
        own["run_tools"].description,
        "A step can use these tools, and no others:" if steps else "No tool is turned on.",
        *catalogue,
        *(f"Note: {problem}." for problem in listing.problems),
    ]
    parallel = run_parallel_spec(settings)
    return [
        _tool("run_tools", "\n".join(lines), own["run_tools"].schema_json, read_only, reaches_out),
        _tool(
            "run_parallel",
            parallel.description if "run_parallel" in own else f"Do not use this: it {NO_AGENT}.",
            jsontext.dumps(parallel.schema),
            read_only,
            reaches_out or "run_parallel" in own,
        ),
        _tool(
            "read_output",
            own["read_output"].description + _WAITING,
            own["read_output"].schema_json,
            True,
            False,
        ),
    ]


def _tool(name: str, about: str, schema: str, read_only: bool, reaches_out: bool) -> types.Tool:
    hints = types.ToolAnnotations(
        read_only_hint=read_only,
        destructive_hint=not read_only,
        idempotent_hint=read_only,
        open_world_hint=reaches_out,
    )
    return types.Tool(
        name=name, description=about, input_schema=json.loads(schema), annotations=hints
    )
