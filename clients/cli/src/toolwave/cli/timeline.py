"""The live timeline: one row a call, with a bar for the time that it runs."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from rich.console import Console, ConsoleOptions, RenderResult
from rich.live import Live
from rich.table import Table
from rich.text import Text

from toolwave.cli.text import printable
from toolwave.client import Progress
from toolwave.wire.durations import duration

_STYLES = {"queued": "dim", "running": "cyan", "ok": "green", "skipped": "yellow"}


@dataclass
class _Row:
    latest: Progress
    start_ms: int | None = None


class Timeline:
    def __init__(self) -> None:
        self._rows: list[_Row] = []
        self._began_s = 0.0

    def note(self, progress: Progress) -> None:
        if progress.index == len(self._rows):
            self._began_s = time.monotonic()
            self._rows.append(_Row(progress))
        row = self._rows[progress.index]
        row.latest = progress
        if progress.status == "running":
            row.start_ms = progress.at_ms

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        rows = list(self._rows)
        if not rows:
            return
        now_ms = max(1, *(row.latest.at_ms for row in rows))
        axis_ms = now_ms
        hidden = 0
        if any(not row.latest.ended for row in rows):
            now_ms = max(now_ms, round((time.monotonic() - self._began_s) * 1000))
            axis_ms = max(1000, 2 ** now_ms.bit_length())  # Steady between doublings.
            hidden = max(0, len(rows) - (console.height - 2))
        if hidden:
            first = next((n for n, row in enumerate(rows) if not row.latest.ended), 0)
            rows = rows[min(first, hidden) :][: len(rows) - hidden]

        name_width = min(44, options.max_width * 2 // 5)
        bar_width = max(8, min(60, options.max_width - name_width - 26))
        table = Table.grid(padding=(0, 1))
        table.add_column(justify="right", style="dim")
        table.add_column(max_width=name_width, no_wrap=True, overflow="ellipsis")
        table.add_column(width=bar_width, no_wrap=True)
        table.add_column(no_wrap=True)
        table.add_column(justify="right", no_wrap=True)
        for row in rows:
            call = row.latest
            style = _STYLES.get(call.status, "red")
            end_ms = call.at_ms if call.ended else now_ms
            start_ms = end_ms if row.start_ms is None else row.start_ms
            left, right = (round(bar_width * ms / axis_ms) for ms in (start_ms, end_ms))
            left = min(left, bar_width - 1)
            mark = "█" * max(1, right - left) if row.start_ms is not None else "x"
            table.add_row(
                str(call.index),
                Text.assemble((printable(call.tool), "bold"), " ", printable(call.title)),
                Text.assemble(
                    ("·" * left, "dim"), ("" if call.status == "queued" else mark, style)
                ),
                Text(call.status.replace("_", " "), style),
                "" if row.start_ms is None else duration(end_ms - start_ms),
            )
        yield table
        yield Text(f"and {hidden} more" if hidden else "", "dim")


@contextlib.contextmanager
def live_timeline() -> Iterator[Callable[[Progress], None]]:
    timeline = Timeline()
    with Live(timeline, console=Console(stderr=True), refresh_per_second=12, redirect_stdout=False):
        yield timeline.note
