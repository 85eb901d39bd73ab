"""A conversation's joints: where it may be cut, and whether it hangs together."""

from collections.abc import Sequence

from toolwave.budget.conversation import Item


def head_end(items: Sequence[Item]) -> int:
    """The end of the system prompt and the first request, which may be several messages."""
    first = next((n for n, item in enumerate(items) if item.role == "user"), len(items))
    rest = range(first, len(items))
    return next((n for n in rest if items[n].role not in ("user", "system")), len(items))


def boundaries(items: Sequence[Item]) -> list[int]:
    """Where a user's request or a round of tool calls begins, with no call left open."""
    found: list[int] = []
    unanswered: set[str] = set()
    run_start: int | None = None
    previous = ""
    for index, item in enumerate(items):
        if item.role == "assistant" and previous != "assistant":
            # A call that the model has gone on from will never be answered.
            run_start, unanswered = index, set()
        if item.calls and run_start is not None:
            found.append(run_start)
            run_start = None
        elif item.role == "user" and previous != "user" and not (item.results or unanswered):
            found += [index] if item.identity else []
        unanswered.update(item.calls)
        for result in item.results:
            unanswered.discard(result.id)
        previous = previous if item.role == "system" else item.role
    return found


def faults(items: Sequence[Item]) -> set[str]:
    """What would make a provider refuse the conversation."""
    found = set()
    spoken = [item for item in items if item.role != "system"]
    if not spoken or spoken[0].role != "user":
        found.add("it does not start with a user's message")
    unanswered: list[str] = []
    for index, item in enumerate(spoken):
        before = spoken[index - 1] if index else None
        goes_on = before is not None and before.role == item.role == "assistant"
        if not (item.results or goes_on):
            found.update(f"the call {call_id} has no result" for call_id in unanswered)
            unanswered = []
        for result in item.results:
            if result.id in unanswered:
                unanswered.remove(result.id)
            else:
                found.add(f"the result {result.id} follows no call")
        unanswered += item.calls
        if before and before.only_reasoning and not goes_on:
            found.add("a reasoning item has lost what followed it")
        if item.is_empty:
            found.add("a message is empty")
    return found | {f"the call {call_id} has no result" for call_id in unanswered}
