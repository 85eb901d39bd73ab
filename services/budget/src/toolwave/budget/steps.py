"""Sizes up a request before it is sent, and judges it by its reply."""

import time

from toolwave.budget import causes
from toolwave.budget.asking import Ask
from toolwave.budget.conversation import IMAGE_TOKENS
from toolwave.budget.reading import Reading
from toolwave.budget.records import Observation, Session, Step, Turn

_TOKENS_PER_BYTE = (0.1, 1.2)
"""A ratio outside these comes from something that the request does not show."""
_TEMPLATE_TOKENS = 500
"""A prompt shorter than this may be mostly its template."""
_CACHE_SLACK_TOKENS = 128
"""Caches work in blocks."""
_TRUNCATION_SLACK_TOKENS = 500


def size_up(ask: Ask, session: Session, before: Step | None, tokens_per_byte: float) -> Step:
    """`tokens_per_byte` is the model's usual, for a context that was never counted."""
    shape, conversation = ask.shape, ask.conversation
    if before and before.grounded:
        tokens_per_byte = before.tokens_per_byte
    step = Step(ask.tip, shape, ask.model, ask.context_tokens, tokens_per_byte)
    if conversation:
        step.tokens = round(shape.size * tokens_per_byte) + shape.images * IMAGE_TOKENS
        step.rewrite = ask.rewritten.rewrite.name if ask.rewritten else ""
        if before and before.grounded:
            added = (shape.size - before.shape.size) * tokens_per_byte
            added += (shape.images - before.shape.images) * IMAGE_TOKENS
            step.tokens = max(round(before.tokens + added), 0)
            step.grounded, step.counted = True, before.counted and shape == before.shape
    # A context that has shrunk is another one, and an old slow reply says nothing of it.
    if before and step.tokens >= before.tokens * 0.9 and step.rewrite == before.rewrite:
        step.wait_ms, step.doubted = before.wait_ms, before.doubted
    if previous := before or (session.steps[-1] if session.steps else None):
        step.reusable_tokens = previous.tokens
        step.idle_s = time.time() - session.time_s
        step.difference = causes.difference(previous, step, conversation)
    return step


def judge(step: Step, reading: Reading) -> tuple[Turn, Observation | None]:
    """Correct `step` by the backend's count. Return the turn, and its sample if it is one."""
    step.pending, step.output_tokens = False, reading.output_tokens or 0
    step.wait_ms = step.wait_ms if reading.error and reading.wait_ms is None else reading.wait_ms
    if step.difference == causes.COMPACTED:  # Or one compaction would cause the next.
        step.wait_ms = None
    turn = Turn(time.time(), reading, "unknown", "")
    counted, cached = reading.input_tokens, reading.cached_tokens
    if not counted:
        turn.cause = f"it failed: {reading.error}" if reading.error else causes.NO_USAGE
        return turn, None
    earlier, step.doubted = step.doubted, None
    if _truncated(step, counted) and not _grew_in_step(step, counted, earlier):
        step.doubted = counted, step.tokens
        turn.cache = "truncated"
        turn.cause = (
            f"the backend counted {counted:,} tokens of about {step.tokens:,}, so it probably "
            "truncated the prompt; raise its context size"
        )
        return turn, None
    step.tokens, step.counted, step.grounded = counted, True, True
    telling = step.shape.size and not step.shape.images and counted > _TEMPLATE_TOKENS
    per_byte = counted / step.shape.size if telling else None
    if per_byte and per_byte <= _TOKENS_PER_BYTE[1]:
        step.tokens_per_byte = max(per_byte, _TOKENS_PER_BYTE[0])
    if cached is None:
        turn.cause = causes.NO_CACHED_COUNT
        return turn, None
    reusable = min(counted, counted // 2 if step.reusable_tokens is None else step.reusable_tokens)
    cold = cached < 0.9 * reusable - _CACHE_SLACK_TOKENS or cached == 0
    turn.cache, turn.cause = ("cold", causes.of_cold(step)) if cold else ("warm", "")
    if not reading.read_ms or cached == counted:
        turn.cause = turn.cause or ("" if reading.read_ms else causes.NO_TIME)
        return turn, None
    sample = Observation(cached, counted - cached, reading.read_ms)
    sample.tokens_per_byte = per_byte if per_byte == step.tokens_per_byte else None
    if (reading.output_tokens or 0) > 4 and not reading.error:
        writing_ms = max(reading.total_ms - (reading.wait_ms or 0), 0)
        sample.ms_per_output_token = writing_ms / step.output_tokens
    return turn, sample


def _grew_in_step(step: Step, counted: int, earlier: tuple[int, int] | None) -> bool:
    """A truncated prompt cannot keep growing, so then the estimate was at fault."""
    if earlier is None:
        return False
    return counted - earlier[0] > max(_CACHE_SLACK_TOKENS, 0.3 * (step.tokens - earlier[1]))


def _truncated(step: Step, counted: int) -> bool:
    """The less sure the estimate, the further the count must fall below it."""
    if not step.shape.size:
        return False
    least = (step.tokens - step.shape.images * IMAGE_TOKENS) * (0.7 if step.grounded else 0.4)
    return counted < least and step.tokens - counted > _TRUNCATION_SLACK_TOKENS
