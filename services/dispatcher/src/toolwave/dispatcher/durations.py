"""How long each kind of call has taken of late."""

from toolwave.dispatcher.batch import Batch, Call

_WORTH_LEARNING_S = 0.05
_MAX_KINDS = 10_000


class Durations:
    def __init__(self) -> None:
        self._ms: dict[tuple[str, str, str], int] = {}

    def learn(self, batch: Batch) -> None:
        if batch.end_s - batch.start_s < _WORTH_LEARNING_S:
            return
        if len(self._ms) > _MAX_KINDS:
            self._ms.clear()
        for call in batch.calls:
            if call.ok and not batch.past:
                took_ms = call.duration_ms
                for kind in _kinds(batch, call):
                    self._ms[kind] = (2 * self._ms.get(kind, took_ms) + took_ms) // 3

    def expected_ms(self, batch: Batch) -> list[int] | None:
        """None if the order of its starts hardly matters, or nothing is known."""
        if not self._ms or len(batch.calls) <= batch.options.max_parallel:
            return None
        known = self._ms.get
        return [
            known(exact, known(general, 0)) + 1
            for exact, general in (_kinds(batch, call) for call in batch.calls)
        ]


def _kinds(batch: Batch, call: Call) -> tuple[tuple[str, str, str], tuple[str, str, str]]:
    """A shell's calls differ by their command, far more than any two tools do."""
    principal, command = batch.origin.principal, call.arguments.get("command")
    words = " ".join(command[:200].split()[:2]) if isinstance(command, str) else " "
    return (principal, call.tool, words), (principal, call.tool, "")
