"""Gets a summary from the conversation's own model."""

import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from toolwave.budget.asking import Ask
from toolwave.budget.compaction.editors import Editor
from toolwave.budget.conversation import Item, Json
from toolwave.budget.dialects.base import encode
from toolwave.budget.meter import Meter, replayed
from toolwave.v1 import budget_pb2 as pb

Send = Callable[[bytes], Awaitable[pb.RawReply]]
"""Posts a body where the conversation's own request goes. With no reply, the status is 0."""

_WHAT = (
    "Note what was done and decided, every constraint that the user gave, the exact paths, names "
    "and values that matter, errors that are still open, and what is left to do. Write at most "
    "{words} words of plain text. Call no tool, and do not go on with the task."
)
INSTRUCTION = (
    "The older messages of this conversation are about to be removed. Write the notes that you "
    f"would need to carry on without them. {_WHAT}"
)
_FOR_A_PART = (
    "<notes>\n{notes}\n</notes>\n\n<transcript>\n{part}\n</transcript>\n\nThe notes cover a "
    f"conversation up to where the transcript begins. Rewrite them to cover it too. {_WHAT}"
)
_TOO_LONG = re.compile(rb"(?i)context|too long|too large|too many tokens|maximum|exceed")
_HEADROOM = 4
"""A summary's limit as a multiple of its aim, since a model may reason first or run over."""
_MAX_PARTS = 16
_MAX_HALVINGS = 4


class Failed(Exception):
    """There is no summary. The message says why, and quotes nothing."""


class _Overflow(Failed):
    pass


class _OnlyCalls(Failed):
    pass


@dataclass
class Summariser:
    ask: Ask
    editor: Editor
    send: Send
    tokens_per_byte: float
    summary_tokens: int

    async def summary(self, reply: list[Json], old: Sequence[Item], limit_tokens: int) -> str:
        """`reply` is the model's answer to the request, if it has given one: that is cached too."""
        assert self.ask.conversation
        document = self.ask.conversation.document
        more = [*reply, self.editor.message("user", INSTRUCTION.format(words=self._words))]
        last = self.ask.conversation.items[-1]
        if not reply and last.role == "user" and not last.results:
            # Some chat templates insist that roles alternate.
            more.insert(0, self.editor.message("assistant", "One moment."))
        most, size = self.summary_tokens * _HEADROOM, self.ask.shape.size
        try:
            try:
                return await self._text(self.editor.extended(document, more, most), size)
            except _OnlyCalls:  # Forbidding them can cost the cache, so it is the second try.
                request = self.editor.extended(document, more, most, forbid_tools=True)
                return await self._text(request, size)
        except _Overflow:
            if reply:
                raise  # Ahead of need, nothing may push the conversation out of the cache.
        part_bytes = round(min(limit_tokens / self.tokens_per_byte, size) * 0.6)
        for _ in range(_MAX_HALVINGS):
            try:
                return await self._in_parts(document, old, part_bytes)
            except _Overflow:
                part_bytes //= 2
        raise Failed("the backend refused even small parts of the conversation as too long")

    @property
    def _words(self) -> int:
        return self.summary_tokens * 6 // 10

    async def _in_parts(self, document: Json, old: Sequence[Item], part_bytes: int) -> str:
        notes = ""
        for part in _parts(old, part_bytes):
            prompt = _FOR_A_PART.format(notes=notes, part=part, words=self._words)
            request = self.editor.fresh(document, prompt, self.summary_tokens * _HEADROOM)
            notes = await self._text(request, len(prompt.encode()))
        return notes

    async def _text(self, request: Json, size: int) -> str:
        assert self.ask.dialect
        reply = await self.send(encode(request))
        if reply.status != 200:
            body = b"".join(chunk.data for chunk in reply.chunks)
            if reply.status == 413 or (reply.status in (400, 422, 500) and _TOO_LONG.search(body)):
                raise _Overflow("the summary's request does not fit the backend's context")
            raise Failed(
                f"the backend answered {reply.status}"
                if reply.status
                else "no whole reply came in time"
            )
        meter = replayed(self.ask.dialect, reply, keep=True)
        counted = meter.reading.input_tokens
        if counted and counted < 0.6 * size * self.tokens_per_byte - 500:
            raise _Overflow("the backend truncated the summary's request")
        return self._said(meter)

    def _said(self, meter: Meter) -> str:
        assert self.ask.dialect
        if meter.reading.error or (turn := meter.turn()) is None:
            raise Failed("the backend's reply was an error, or not in the API's format")
        if turn.cut_off:
            raise Failed("the summary was cut off; summary_tokens allows a longer one")
        if turn.calls:
            raise _OnlyCalls("the model called a tool in place of writing a summary")
        items = self.ask.dialect.conversation({self.editor.key: turn.answer([])}).items
        said = "".join(item.said for item in items).rpartition("</think>")[2].strip()
        if not said or said.startswith("<think>"):
            raise Failed("the summary was empty")
        return said


def _parts(items: Sequence[Item], part_bytes: int) -> list[str]:
    """A transcript in a bounded number of parts. Long texts lose their middles to fit."""
    texts = []
    for item in items:
        texts += [f"{item.role}: {item.said}"] if item.said else []
        texts += [f"call: {called}" for called in item.called]
        texts += [f"result: {result.text}" for result in item.results]
    lines = [text.encode() for text in texts]
    most = part_bytes // 2
    while most > 100 and sum(min(len(line), most) for line in lines) > _MAX_PARTS // 2 * part_bytes:
        most //= 2
    clipped = (
        n if len(n) <= most else n[: most // 2] + b" [...] " + n[-most // 2 :] for n in lines
    )
    whole = b"\n".join(clipped)
    if len(whole) > _MAX_PARTS * part_bytes:
        raise Failed(f"the conversation is too long to summarise in {_MAX_PARTS} parts")
    starts = range(0, len(whole), max(part_bytes, 1))
    return [whole[start : start + part_bytes].decode(errors="ignore") for start in starts]
