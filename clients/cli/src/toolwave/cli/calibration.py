"""Runs a calibration, with a progress bar."""

import contextlib

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from toolwave.budget.calibrate import Prober
from toolwave.budget.routes import Routes
from toolwave.cli.text import printable
from toolwave.common.settings import Settings
from toolwave.common.upstream import Upstream, upstream_url
from toolwave.local.budget import budget_link
from toolwave.v1 import budget_pb2 as pb
from toolwave.wire.durations import duration


async def run_calibration(
    settings: Settings, key: str, model: str, max_tokens: int, max_s: float
) -> pb.ModelReport:
    url = Routes(settings).chosen()[1]
    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    async with contextlib.AsyncExitStack() as stack:
        upstream, budget = Upstream(upstream_url(url)), budget_link(settings)
        stack.push_async_callback(upstream.close)
        stack.push_async_callback(budget.close)
        await budget.get_report(pb.GetReportRequest())  # Fail now, not after minutes of probes.
        prober = Prober(upstream, key)
        asked = pb.ModelRequest(
            route=settings.route or url, model=model or await prober.only_model()
        )
        columns = (TextColumn("Calibrating"), BarColumn(), TimeElapsedColumn())
        bar = stack.enter_context(Progress(*columns, console=console, transient=True))
        task, done, spent_ms = bar.add_task("", total=1), 0, 0.0
        async for measured, planned in prober.probes(asked.model, max_tokens, max_s):
            await budget.record_request(
                pb.RecordRequestRequest(request=asked, measurement=measured)
            )
            took_ms = measured.prefill_ms or measured.total_ms
            console.print(f"{measured.input_tokens:>9,} tokens in {duration(took_ms)}")
            done, spent_ms = done + 1, spent_ms + measured.total_ms
            bar.update(task, completed=max(done / planned, spent_ms / 1000 / max_s))
            answered = measured.model or asked.model
        if prober.stopped_by:
            console.print(printable(f"No larger probes: {prober.stopped_by}"))
        models = (await budget.get_report(pb.GetReportRequest())).models
    return next(each for each in models if each.model == answered)
