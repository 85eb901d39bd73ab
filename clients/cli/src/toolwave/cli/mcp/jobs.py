"""A batch that may outlast the MCP call that started it."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Awaitable, Callable
from typing import Any

from mcp import types

from toolwave.client import BatchResult, CancelToken, Dispatcher, Progress
from toolwave.common import jsontext
from toolwave.wire.tasks import spawn

Report = Callable[[float, float | None, str], Awaitable[None]]

_BEAT_S = 5.0
_CALM_S = 0.1


class Job:
    def __init__(self, dispatcher: Dispatcher, batch: dict[str, Any]) -> None:
        self.handle = f"batch-{secrets.token_hex(6)}"
        self.cancel = CancelToken()
        self._steps: dict[int, Progress] = {}
        self._began_s = time.monotonic()
        self._news = asyncio.Event()
        # One host is one session, so that an exclusive tool runs alone across its batches.
        work = dispatcher.run_batch(
            **batch, session="mcp", cancel=self.cancel, on_progress=self._note
        )
        self.task = spawn(work, "batch")
        self.task.add_done_callback(lambda _: self._news.set())

    async def wait(self, patience_s: float, report: Report) -> types.CallToolResult:
        """Raises ToolwaveError if the batch was refused."""
        deadline_s, told, beats = time.monotonic() + patience_s, -1, 0
        while not self.task.done():
            if (left_s := deadline_s - time.monotonic()) <= 0:
                return self._so_far()
            await asyncio.wait([self.task], timeout=min(_CALM_S, left_s))
            if self.task.done():
                break
            ended = sum(step.ended for step in self._steps.values())
            beats, told = beats + 1 if ended == told else 0, ended
            self._news.clear()
            running = [step.title for step in self._steps.values() if step.status == "running"]
            # Progress must grow with each message, also while no step ends.
            await report(ended + beats / (beats + 100), len(self._steps), "; ".join(running))
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(min(_BEAT_S, deadline_s - time.monotonic())):
                    await self._news.wait()
        return _finished(self.task.result())

    def _note(self, progress: Progress) -> None:
        self._steps[progress.index] = progress
        self._news.set()

    def _so_far(self) -> types.CallToolResult:
        steps = [
            {"index": step.index, "tool": step.tool, "status": step.status, "summary": step.text}
            for step in self._steps.values()
        ]
        return _result(
            {
                "running": True,
                "handle": self.handle,
                "next": "The batch goes on. Do not send it again; give read_output this handle.",
                "totalMs": round((time.monotonic() - self._began_s) * 1000),
                "steps": steps,
            }
        )


def _finished(result: BatchResult) -> types.CallToolResult:
    for step in result.answer["steps"]:  # The summary has these, within the allowance.
        step.pop("images", None)
        step.pop("structured", None)
    answer = _result(result.answer)
    answer.is_error = not result.ok
    for image in (image for call in result.calls for image in call.images):
        answer.content.append(types.ImageContent(data=image.base64, mime_type=image.media_type))
        answer.structured_content = None  # Some hosts show nothing else beside it.
    return answer


def _result(value: dict[str, Any]) -> types.CallToolResult:
    text = types.TextContent(text=jsontext.dumps(value))
    return types.CallToolResult(content=[text], structured_content=value)
