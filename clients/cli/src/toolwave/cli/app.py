"""The commands and their help."""

import asyncio
import contextlib
import dataclasses
import json
import signal
import sys
from pathlib import Path
from typing import Annotated, Any, Literal
lazy from importlib.metadata import version

import msgspec
import typer
lazy import uvloop

from toolwave.cli import budget, text
from toolwave.cli.batch_file import read_batch_file
from toolwave.cli.options import AsJson, Config, Server
from toolwave.cli.setting_flags import with_settings
from toolwave.client import BatchResult, CancelToken, Dispatcher, PlannedCall
from toolwave.client.requests import OnFailure
from toolwave.common.settings import Settings
from toolwave.common.settings_sources import TYPES, load_settings
lazy from toolwave.budget.proxy.server import serve_proxy
lazy from toolwave.cli.mcp.server import serve_mcp
lazy from toolwave.cli.timeline import live_timeline
lazy from toolwave.local.server import serve as serve_grpc

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

_BATCH_PANELS = ["State", "Defaults for run_tools", "Defaults for a turn", "Limits"]

File = Annotated[
    str, typer.Argument(metavar="FILE", help="The batch, as JSON; - reads standard input.")
]
Policy = Annotated[
    OnFailure | None,
    typer.Option(
        metavar="POLICY",
        help="After a failure: protect skips the writes that conflict with it (a turn's default), "
        "stop starts nothing more (the default for steps), cancel also interrupts, "
        "continue runs the rest.",
    ),
]


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"toolwave {version('toolwave')}")
        raise typer.Exit


@app.callback()
def toolwave(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Run an LLM agent's tool calls as concurrently as is safe, and answer every one.

    \b
    Try:  echo '{"steps": [{"tool": "glob", "arguments": {"pattern": "*.md"}}]}' |
            toolwave run -
    """


@app.command()
@with_settings(["Tools"], hidden=["Sub-agents", *_BATCH_PANELS])
def run(
    file: File,
    as_json: AsJson = False,
    on_failure: Policy = None,
    request_id: Annotated[
        str | None,
        typer.Option(
            metavar="ID", help="Run at most once under this id; a repeat gets the answer."
        ),
    ] = None,
    server: Server = None,
    config: Config = None,
    **settings: Any,
) -> None:
    """Run a batch of tool calls, with a live timeline.

    FILE holds a model's reply (OpenAI Chat, OpenAI Responses or Anthropic), or steps:

    \b
      {"steps": [
        {"tool": "bash", "arguments": {"command": "make"}, "label": "build"},
        {"tool": "read", "arguments": {"file_path": "out.txt"}, "after": "build"}
      ]}

    The tools are read, grep, glob, write, edit, bash and web_fetch. All are allowed, and they work in the current folder, unless you say otherwise. The dispatcher's flags of `toolwave serve` work here too.

    Exits with 0 if every call succeeded, 1 if not, and 2 if the input was refused. Ctrl-C cancels the batch and still reports each call.
    """  # noqa: E501
    batch, dispatcher = read_batch_file(file), _dispatcher(server, config, settings)

    async def work() -> BatchResult:
        cancel = CancelToken()
        async with dispatcher, contextlib.AsyncExitStack() as display:
            for number in (signal.SIGINT, signal.SIGTERM):
                asyncio.get_running_loop().add_signal_handler(number, cancel.cancel)
            note = None
            if sys.stderr.isatty():
                note = display.enter_context(live_timeline())
            return await dispatcher.run_batch(
                **batch,
                on_failure=on_failure,
                cancel=cancel,
                on_progress=note,
                request_id=request_id,
            )

    result = asyncio.run(work())
    text.print_lines(
        [json.dumps(result.answer, indent=2)] if as_json else text.result_lines(result)
    )
    raise typer.Exit(0 if result.ok else 1)


@app.command()
@with_settings(["Tools"], hidden=["Sub-agents", *_BATCH_PANELS])
def plan(
    file: File,
    as_json: AsJson = False,
    on_failure: Policy = None,
    server: Server = None,
    config: Config = None,
    **settings: Any,
) -> None:
    """Show which calls would run together, and why the others wait. Runs nothing.

    FILE is as for `toolwave run`. Exits with 1 if a call would not run.
    """
    batch, dispatcher = read_batch_file(file), _dispatcher(server, config, settings)

    async def work() -> list[PlannedCall]:
        async with dispatcher:
            return await dispatcher.plan(**batch, on_failure=on_failure)

    calls = asyncio.run(work())
    plain = [dataclasses.asdict(call) for call in calls]
    text.print_lines([json.dumps(plain, indent=2)] if as_json else text.plan_lines(calls))
    raise typer.Exit(any(call.wave is None for call in calls))


@app.command()
@with_settings(["Tools", "Sub-agents", "Serving", "Budget", *_BATCH_PANELS])
def serve(
    service: Annotated[
        Literal["dispatcher", "budget"] | None, typer.Argument(help="Serve only this service.")
    ] = None,
    until_stdin_closes: Annotated[
        bool, typer.Option("--until-stdin-closes", help="Stop when the starting program does.")
    ] = False,
    config: Config = None,
    **settings: Any,
) -> None:
    """Serve the dispatcher and the budget service over gRPC, for clients in any language.

    Clients bring their own tools. --workspace adds read, grep and glob, and --allow adds more.

    Callers need a token: TOOLWAVE_TOKEN, or else the file `token` in the state folder, which toolwave's own clients on this machine find by themselves.

    Each flag is also a variable (--max-steps is TOOLWAVE_MAX_STEPS) and a key of toolwave.toml.
    """  # noqa: E501
    uvloop.run(serve_grpc(load_settings(settings, config), service, until_stdin_closes))


@app.command()
@with_settings(["Tools", "Sub-agents"], hidden=_BATCH_PANELS)
def mcp(config: Config = None, **settings: Any) -> None:
    """Give any MCP host run_tools, run_parallel and read_output, on standard input and output.

    \b
    In the host's settings:
      {"mcpServers": {"toolwave": {"command": "toolwave", "args": ["mcp"]}}}

    Steps can read, grep and glob in the folder that the host starts it in, unless that is your home or above, and use the read-only tools of --mcp-config. A batch goes round the host's own permission prompts, so anything more needs --allow.
    """  # noqa: E501
    here = None if Path.home().is_relative_to(Path.cwd()) else "."
    loaded = load_settings(settings, config, {"workspace": here})
    if "write" not in loaded.allow:
        loaded = msgspec.structs.replace(loaded, mcp_read_only=True)
    uvloop.run(serve_mcp(_in_process(loaded, config), loaded))


@app.command()
@with_settings(["Backend", "Budget", "Proxy", "Serving"], hidden=["State"])
def proxy(config: Config = None, **settings: Any) -> None:
    """Stand between an agent and its backend: measure each request, and warn before it gets slow.

    \b
      toolwave proxy --upstream http://127.0.0.1:8080

    Then give your agent http://127.0.0.1:7472 in place of the backend's address, and see `toolwave budget report`. With no check set, it warns when reading the context with no cache would take two minutes.
    """  # noqa: E501
    uvloop.run(serve_proxy(load_settings(settings, config, {"listen": "127.0.0.1:7472"})))


app.add_typer(budget.app, name="budget")


def _dispatcher(server: str | None, config: Path | None, flags: dict[str, Any]) -> Dispatcher:
    if server is not None:
        given = {name: value for name, value in flags.items() if value is not None}
        return Dispatcher(server, config=config, **given)
    settings = load_settings(flags, config, {"workspace": ".", "allow": "write,shell,web"})
    return _in_process(settings, config)


def _in_process(settings: Settings, config: Path | None) -> Dispatcher:
    return Dispatcher(config=config, **{name: getattr(settings, name) for name in TYPES})
