"""What happens between a batch's last call and its answer: cleaning up, storing and clipping."""

import asyncio
import contextlib
import logging

from toolwave.common.settings import MIN_OUTPUT_CHARS
from toolwave.dispatcher import answers
from toolwave.dispatcher.batch import Batch, Call
from toolwave.dispatcher.output.clip import Excerpt
from toolwave.dispatcher.output.keeper import Keeper
from toolwave.dispatcher.output.spool import Spool

log = logging.getLogger("toolwave")

_WORTH_WAITING_CHARS = 2000
_ALLOWANCE_PATIENCE_S = 0.2


def shelve(batch: Batch, call: Call, keeper: Keeper) -> None:
    """Bound what an ended call holds: an output that no share could fit goes to the store now."""
    output, limit = call.output, batch.options.per_call_chars
    if isinstance(output, Excerpt):
        return
    if len(output) > limit:
        batch.keeping.append(([call], keeper.keep(batch.origin.principal, [output], limit)))
        call.output = Excerpt("", "", len(output), None)
    elif isinstance(output, Spool):
        with contextlib.closing(output):
            call.output = output.head(limit)


def preview(batch: Batch, call: Call) -> str:
    """The two ends of an ended call's output, before its share is known."""
    share = batch.options.max_output_chars // len(batch.calls) if batch.origin.watch else 0
    output, half = call.output, max(min(share, batch.options.per_call_chars), MIN_OUTPUT_CHARS) // 2
    if isinstance(output, Excerpt):
        return ""
    if len(output) <= 2 * half:
        return output if isinstance(output, str) else output.head(2 * half)
    if isinstance(output, str):
        return f"{output[:half]}\n[…]\n{output[-half:]}"
    return f"{output.head(half)}\n[…]\n{output.tail(half)}"


def close_at_once(batch: Batch) -> bool:
    """Close a batch that has nothing to wait for, as most have not."""
    tidy = batch.scope is None or not batch.scope.state
    return tidy and not _awaited(batch) and not answers.share_out(batch)[1]


def _awaited(batch: Batch) -> asyncio.Task[None] | None:
    """Only a session's first batch waits for its allowance, and only if it has much to show."""
    task = batch.allowance.first_answer if batch.allowance else None
    much = task and sum(len(call.output) for call in batch.calls) > _WORTH_WAITING_CHARS
    return task if much else None


async def close(batch: Batch, keeper: Keeper) -> None:
    if task := _awaited(batch):
        await asyncio.wait([task], timeout=_ALLOWANCE_PATIENCE_S)
    limit, too_long = answers.share_out(batch)
    texts = [call for call in too_long if isinstance(call.output, str)]
    if texts:
        batch.keeping.append(
            (texts, keeper.keep(batch.origin.principal, [call.text for call in texts], limit))
        )
    if batch.scope is not None:
        try:
            await batch.scope.aclose()
        except Exception:
            log.exception("could not clean up after a batch")
    for calls, kept in batch.keeping:
        for call, excerpt in zip(calls, await kept, strict=True):
            call.output, call.text = excerpt, excerpt.clip(limit)
