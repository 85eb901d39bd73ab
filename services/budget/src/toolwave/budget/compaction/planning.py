"""Works out the ways to compact a conversation, in time linear in its length."""

import bisect
import functools
import itertools
import json
from collections.abc import Iterator

import msgspec

from toolwave.budget.asking import Ask
from toolwave.budget.compaction import stubs
from toolwave.budget.compaction.rewriting import (
    SUMMARY_LABEL,
    answers_digest,
    fingerprint,
    same_results,
    stub_key,
)
from toolwave.budget.compaction.structure import boundaries, head_end
from toolwave.budget.conversation import IMAGE_TOKENS, Item, Result
from toolwave.budget.costs import Aim
from toolwave.budget.records import Rewrite, Way

_QUOTED = "\n\nWhat the user said in that part, oldest first:"
_QUOTE_CHARS = 600

_Stubbable = tuple[int, Result, int, float]
"""A result to stub, with its index, the characters to keep and the tokens saved."""


class Planner:
    """It looks at the conversation as the backend gets it, so after any earlier rewrite."""

    def __init__(self, ask: Ask, tokens_per_byte: float, aim: Aim) -> None:
        assert ask.conversation
        assert ask.original
        self._ask, self._per_byte, self._aim = ask, tokens_per_byte, aim
        self._original = ask.original.items
        self.items = items = ask.conversation.items
        self._earlier = ask.rewritten.rewrite if ask.rewritten else Rewrite()
        self._origins = ask.rewritten.origins if ask.rewritten else range(len(items))
        self._head = head_end(items)
        self._start = ask.rewritten.tail_start if ask.rewritten else self._head
        preamble = ask.conversation.preamble_size * tokens_per_byte
        self._before = list(itertools.accumulate(map(self._tokens, items), initial=preamble))
        """The tokens before each item, and last of all the total."""
        self._cuts = [index for index in boundaries(items) if index >= self._start]
        self._retained_from = self._before[-1] - aim.retain_tokens
        reach = bisect.bisect_right(self._before, self._retained_from) - 1
        self.cut = max((index for index in self._cuts if index <= reach), default=self._start)

    @property
    def fixed_tokens(self) -> int:
        return round(self._before[self._head])

    @property
    def tail_tokens(self) -> int:
        return round(self._before[-1] - self._before[self.cut])

    @property
    def basis(self) -> str:
        """The mark that a rewrite is filed under. It leaves out a last user's message, which may
        be a side question or be edited and sent again."""
        return self._ask.marks[self._settled - 1] if self._settled else ""

    def ways(self, draft: Rewrite | None = None) -> list[Way]:
        found = []
        if chosen := self._stubbable(self._start):
            after = self._before[-1] - sum(saved for *_, saved in chosen)
            found.append(Way("stubs", round(after), round(self._before[chosen[0][0]])))
        if self.cut > self._start:
            after = self._after_summary(self.cut, self._aim.summary_tokens + self._quoted[1])
            found.append(Way("summary", after, self.fixed_tokens))
        if draft and (cut := self._cut_of(draft)):
            after = self._after_summary(cut, len(draft.summary.encode()) * self._per_byte)
            found.append(Way("draft", after, self.fixed_tokens))
        return found

    def with_stubs(self) -> Rewrite:
        return self._finished(self._earlier, self._start)

    def draft(self, summary: str) -> Rewrite:
        """A summary of all that lies before the cut."""
        marks, cut = self._ask.marks, self._origin(self.cut)
        pinned = [marks[index] for index in self._pinned(cut)]
        return Rewrite(
            summary + self._quoted[0],
            marks[cut - 1],
            pinned,
            answers_digest(self._original[:cut]),
            results=self._fingerprints(cut, {}),
        )

    def with_draft(self, draft: Rewrite) -> Rewrite:
        return self._finished(draft, self._cut_of(draft) or self._start)

    def _finished(self, base: Rewrite, start: int) -> Rewrite:
        marks = self._ask.marks
        live = {
            stub_key(marks[self._origin(index)], result.id)
            for index in range(start, len(self.items) if self._earlier.stubs else 0)
            for result in self.items[index].results
        }
        texts = {key: text for key, text in self._earlier.stubs.items() if key in live}
        for index, result, keep_chars, _ in self._stubbable(start):
            texts[stub_key(marks[self._origin(index)], result.id)] = stubs.stub(result, keep_chars)
        thinking = self._earlier.thinking_through
        if self._aim.drop_thinking and self._cuts:
            thinking = marks[self._origin(self._cuts[-1]) - 1]
        results = base.results | self._fingerprints(0, texts)
        return msgspec.structs.replace(
            base, stubs=texts, results=results, thinking_through=thinking, basis=self.basis
        )

    def _fingerprints(self, cut: int, stubbed: dict[str, str]) -> dict[str, tuple[int, int]]:
        """An id that comes twice in one round names no one output."""
        found: dict[str, tuple[int, int]] = {}
        twice = set()
        for index, item in enumerate(self._original if stubbed else self._original[:cut]):
            for result in item.results:
                key = stub_key(self._ask.marks[index], result.id)
                if key in found:
                    twice.add(key)
                elif index < cut or key in stubbed:
                    found[key] = fingerprint(result)
        return {key: value for key, value in found.items() if key not in twice}

    def _stubbable(self, start: int) -> list[_Stubbable]:
        return [each for each in self._all_stubbable if each[0] >= start]

    @functools.cached_property
    def _all_stubbable(self) -> list[_Stubbable]:
        return list(self._find_stubbable())

    def _find_stubbable(self) -> Iterator[_Stubbable]:
        for index in range(self._start, self._cuts[-1] if self._cuts else self._start):
            if self._before[index] >= self._retained_from:
                return
            results, end = self.items[index].results, self._before[index]
            near_the_tail = self._before[index + 1] > self._retained_from
            for result in results:
                tokens = len(result.text.encode()) * self._per_byte + result.images * IMAGE_TOKENS
                end += tokens
                keep_chars = self._retained_chars(index, end) if near_the_tail else 0
                saved = tokens - (keep_chars + stubs.TYPICAL_BYTES) * self._per_byte
                # Of one that reaches into the retained part, only a huge one loses its start.
                if keep_chars and (result.images or saved < self._aim.limit_tokens / 4):
                    continue
                alone = len(results) == 1 or sum(r.id == result.id for r in results) == 1
                if alone and stubs.worth_stubbing(result) and saved > 0:
                    yield index, result, keep_chars, saved

    def _retained_chars(self, index: int, end: float) -> int:
        """Of a result that ends there, supposing that all the item's other bytes come before it."""
        others = len(self.items[index].said.encode()) + 16
        return max(0, round((end - self._retained_from) / self._per_byte + others))

    def _after_summary(self, cut: int, summary_tokens: float) -> int:
        kept = sum(
            self._tokens(item) for item in self.items[self._head : cut] if item.role == "system"
        )
        said = sum(len(self._original[n].said.encode()) for n in self._pinned(self._origin(cut)))
        kept += (said + len(SUMMARY_LABEL) + 80) * self._per_byte + summary_tokens
        tail = self._before[-1] - self._before[cut] - sum(each[-1] for each in self._stubbable(cut))
        return round(self._before[self._head] + kept + tail)

    def _pinned(self, cut: int) -> list[int]:
        """The latest request's messages that lie before the cut, by their original index.

        Text beside tool results may be the user's or the agent's own, so the last of that is kept
        too, but it does not displace a request."""
        items = self._original
        found: list[int] = []
        if cut < len(items) and items[cut].role == "user" and not items[cut].results:
            return found  # Without its answer, a finished request would look open.
        index, start = self._settled - 1, head_end(items)
        while index >= start and not (items[index].role == "user" and not items[index].results):
            found += [index] if items[index].role == "user" and not found else []
            index -= 1
        while index >= start and items[index].role in ("user", "system"):
            found += [index] if items[index].role == "user" else []
            index -= 1
        return sorted(index for index in found if index < cut)

    @functools.cached_property
    def _quoted(self) -> tuple[str, float]:
        """The user's other messages, as many as fit, since a summary may lose a constraint."""
        end = self._origin(self.cut)
        pinned, quotes = set(self._pinned(end)), []
        room = min(self._aim.limit_tokens / 20, 2000) / self._per_byte
        for index in range(end - 1, head_end(self._original) - 1, -1):
            said = self._original[index].said
            if self._original[index].role == "user" and said and index not in pinned:
                if len(said) > _QUOTE_CHARS:
                    said = f"{said[: _QUOTE_CHARS // 2]} … {said[-_QUOTE_CHARS // 2 :]}"
                if (room := room - len(said.encode())) < 0:
                    break
                quotes.append(f"\n- {json.dumps(said, ensure_ascii=False)}")
        text = _QUOTED + "".join(reversed(quotes)) if quotes else ""
        return text, len(text.encode()) * self._per_byte

    @property
    def _settled(self) -> int:
        end, items = len(self._original), self._original
        while end and items[end - 1].role in ("user", "system") and not items[end - 1].results:
            end -= 1
        return end

    def _cut_of(self, draft: Rewrite) -> int | None:
        marks = self._ask.marks
        fitting = (n for n in reversed(self._cuts) if marks[self._origin(n) - 1] == draft.through)
        cut = next((index for index in fitting if index > self._start), None)
        fits = cut and answers_digest(self._original[: self._origin(cut)]) == draft.answers
        return cut if fits and same_results(draft, self._original, marks) else None

    def _origin(self, index: int) -> int:
        origin = self._origins[index]
        assert origin is not None
        return origin

    def _tokens(self, item: Item) -> float:
        return item.size * self._per_byte + item.images * IMAGE_TOKENS
