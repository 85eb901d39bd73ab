"""Results and plans as plain text."""

import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from toolwave.client import BatchResult, PlannedCall
from toolwave.wire.durations import duration

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")


def printable(text: str) -> str:
    """What a tool or a model wrote must not be able to drive the terminal."""
    text = _COLOURS.sub("", text.replace("\r\n", "\n"))
    return _CONTROLS.sub(lambda found: repr(found[0])[1:-1], text)


def result_lines(result: BatchResult) -> Iterator[str]:
    for index, call in enumerate(result.calls):
        took = f" in {duration(call.duration_ms)}" if call.started else ""
        label = f" ({call.id})" if call.id else ""
        yield f"[{index}] {call.tool}{label}: {call.status.replace('_', ' ')}{took}"
        yield from (f"    {line}" for line in call.text.rstrip("\n").split("\n"))
    counts = Counter(call.status.replace("_", " ") for call in result.calls)
    tally = ", ".join(f"{count} {status}" for status, count in counts.items()) or "No tool calls"
    summary = f"{tally} in {duration(result.total_ms)}"
    if (serial_ms := sum(call.duration_ms for call in result.calls)) > result.total_ms * 1.1:
        summary += f"; one at a time they would take {duration(serial_ms)}"
    yield summary


def plan_lines(calls: Sequence[PlannedCall]) -> Iterator[str]:
    waves: dict[int | None, list[str]] = {}
    for index, call in enumerate(calls):
        label = f" ({call.id})" if call.id else ""
        lines = waves.setdefault(call.wave, [])
        lines.append(f"  [{index}] {call.tool}{label} {call.title}".rstrip())
        lines += [f"      {call.reason}"] if call.reason else []
    for wave in sorted(waves, key=lambda wave: (wave is None, wave)):
        yield "Would not run" if wave is None else f"Wave {wave + 1}"
        yield from waves[wave]
    if not calls:
        yield "No tool calls"


def print_lines(lines: Iterable[str]) -> None:
    output = printable("\n".join(lines))
    sys.stdout.buffer.write(f"{output}\n".encode(sys.stdout.encoding, errors="replace"))
    sys.stdout.buffer.flush()
