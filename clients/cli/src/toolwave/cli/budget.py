"""`toolwave budget`: report, calibrate and predict."""

import asyncio
import json
import os
from pathlib import Path
from typing import Annotated, Any

import typer

from toolwave.cli import budget_text
from toolwave.cli.options import AsJson, Config, Server
from toolwave.cli.setting_flags import with_settings
from toolwave.cli.text import print_lines
from toolwave.client import Budget
from toolwave.common.settings_sources import load_settings
from toolwave.v1 import budget_pb2 as pb
from toolwave.wire.errors import Reason, ToolwaveError
lazy from toolwave.budget.predictor import fit
lazy from toolwave.budget.samples_csv import read_samples
lazy from toolwave.cli.calibration import run_calibration
lazy from toolwave.cli.plot import draw

app = typer.Typer(no_args_is_help=True, help="See how long a backend takes to read a context.")


@app.command()
def report(
    session: Annotated[str, typer.Argument(help="By default, the latest.")] = "",
    as_json: AsJson = False,
    plot: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Draw samples, curve and limits: .png, .svg or .pdf."),
    ] = None,
    server: Server = None,
    config: Config = None,
) -> None:
    """Show a session's checks, its recent turns, why any was cold, and the cost of compacting."""

    async def work() -> pb.GetReportResponse:
        async with Budget(server, config=config) as budget:
            return await budget.report(session)

    found = asyncio.run(work())
    if plot:
        draw(found, plot)
    print_lines([budget_text.as_json(found)] if as_json else budget_text.report_lines(found))


@app.command()
@with_settings(["Backend"])
def calibrate(
    model: Annotated[str, typer.Option(help="Needed if the backend has several.")] = "",
    max_tokens: Annotated[
        int, typer.Option(min=512, max=2**22, help="The largest probe.")
    ] = 32_768,
    max_seconds: Annotated[float, typer.Option(min=1, help="Stop after about this long.")] = 120,
    as_json: AsJson = False,
    server: Server = None,
    config: Config = None,
    **settings: Any,
) -> None:
    """Time a backend on uncached prompts of doubling size, so that predictions start out right.

    It uses OpenAI's Chat API, with the key in TOOLWAVE_UPSTREAM_KEY if there is one. The probes push other prompts out of the backend's cache.
    """  # noqa: E501
    loaded = load_settings(settings | {"budget_address": server}, config)
    key = os.environ.get("TOOLWAVE_UPSTREAM_KEY", "").strip()
    found = asyncio.run(run_calibration(loaded, key, model, max_tokens, max_seconds))
    print_lines([budget_text.as_json(found)] if as_json else budget_text.model_lines(found))


@app.command()
def predict(
    samples: Annotated[
        Path,
        typer.Argument(metavar="SAMPLES.csv", help="Columns: cached_tokens,new_tokens,prefill_ms."),
    ],
    tokens: Annotated[int, typer.Option(min=1, max=10**9, help="The size of the context.")],
    as_json: AsJson = False,
) -> None:
    """Predict the time to read a context with no cache, from timings of your own."""
    if (curve := fit(read_samples(samples))) is None:
        raise ToolwaveError(Reason.INVALID_REQUEST, f"{samples} has no samples; add some rows")
    names = ("cold_prefill_ms", "low_ms", "high_ms")
    numbers = {name: round(ms, 1) for name, ms in zip(names, curve.cold(tokens), strict=True)}
    if as_json:
        print_lines([json.dumps(numbers | {"caveat": curve.caveat or None})])
    else:
        print_lines([f"{name}: {ms}" for name, ms in numbers.items()])
        if curve.caveat:
            typer.echo(f"Unsure: {curve.caveat}", err=True)
