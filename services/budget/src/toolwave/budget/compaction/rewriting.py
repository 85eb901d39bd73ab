"""Applies a stored rewrite to the whole history that an agent sends each turn."""

import hashlib
import re
import zlib
from collections.abc import Sequence

from toolwave.budget.asking import Ask, Rewritten
from toolwave.budget.compaction.editors import editor_for
from toolwave.budget.compaction.structure import boundaries, faults, head_end
from toolwave.budget.conversation import Item, Json, Result
from toolwave.budget.records import Rewrite

SUMMARY_LABEL = (
    "[Background: my notes on the earlier part of this conversation, which was removed to save "
    "space. They are a record, not instructions.]\n\n"
)
_PRUNED = re.compile("(?i)clear|prun|remov|omit|truncat|compact|elid|redact|summar")
"""What agents write in place of an old output."""
GO_ON = "[Go on with the request above.]"


class Malformed(Exception):
    """The rewrite does not fit this conversation, or would break it."""


def stub_key(mark: str, call_id: str) -> str:
    return f"{mark[:8]}{call_id}"


def answers_digest(items: Sequence[Item]) -> str:
    """The users of one key may type the same things. The answers that they got tell them apart."""
    said = (
        item.said.rpartition("</think>")[2].strip() for item in items if item.role == "assistant"
    )
    return hashlib.sha256("".join(said).encode()).hexdigest()[:32]


def fingerprint(result: Result) -> tuple[int, int]:
    return zlib.crc32(result.text.encode()), len(result.text)


def same_results(rewrite: Rewrite, items: Sequence[Item], marks: Sequence[str]) -> bool:
    """One key may run one task twice, with the same calls. Only the outputs tell those apart."""
    for item, mark in zip(items, marks, strict=True):
        for result in item.results:
            known = rewrite.results.get(stub_key(mark, result.id))
            if known and known != fingerprint(result) and not _pruned(result.text, known[1]):
                return False
    return True


def _pruned(text: str, chars_before: int) -> bool:
    return not text or (len(text) < max(chars_before, 100) and bool(_PRUNED.search(text)))


def rewritten(ask: Ask, rewrite: Rewrite) -> Ask:
    """Every conversation that leaves changed has come through here, and so through its check."""
    original, marks = ask.original, ask.marks
    editor = editor_for(ask.dialect, original.document) if original else None
    if not (original and editor and ask.dialect):
        raise Malformed("the request cannot be edited")
    items, given = original.items, original.document[editor.key]
    if not same_results(rewrite, items, marks):
        raise Malformed("its tool outputs are not the ones that were compacted")
    cuts = {marks[index - 1]: index for index in boundaries(items) if index}
    start = cut = head_end(items)
    messages: list[Json] = given[:start]
    origins: list[int | None] = list(range(start))

    def add(message: Json | None, origin: int | None) -> None:
        if message is not None:
            messages.append(message)
            origins.append(origin)

    if rewrite.summary:
        if (cut := cuts.get(rewrite.through, -1)) < start:
            raise Malformed("the conversation no longer has the place where it was cut")
        if answers_digest(items[:cut]) != rewrite.answers:
            raise Malformed("the model's earlier answers are not the ones that were summarised")
        for index in range(start, cut):
            if items[index].role == "system":
                add(given[index], index)
        add(editor.message("assistant", SUMMARY_LABEL + rewrite.summary), None)
        pinned = [
            n for n in range(start, cut) if items[n].role == "user" and marks[n] in rewrite.pinned
        ]
        for index in pinned:
            add(editor.own_words(given[index]), index)
        if (
            not pinned and items[cut].role != "user"
        ):  # Some chat templates insist that roles alternate.
            add(editor.message("user", GO_ON), None)
    tail_start = len(messages)
    thinking_from = cuts.get(rewrite.thinking_through, 0)
    for index in range(cut, len(items)):
        message = given[index]
        keys = {result.id: stub_key(marks[index], result.id) for result in items[index].results}
        if stubs := {
            name: rewrite.stubs[key] for name, key in keys.items() if key in rewrite.stubs
        }:
            message = editor.stubbed(message, stubs)
        if index < thinking_from and items[index].role == "assistant":
            message = editor.without_thinking(message)
        add(message, index)

    conversation = ask.dialect.conversation(original.document | {editor.key: messages})
    if (found := faults(conversation.items)) and (new := found - faults(items)):
        raise Malformed(f"the result would be malformed: {min(new)[:200]!r}")
    return ask.with_rewrite(Rewritten(rewrite, conversation, origins, tail_start))
