"""A turn that arrives in pieces."""

from collections.abc import Callable

from toolwave.common import jsontext
from toolwave.common.formats import read_turn
from toolwave.common.formats.events import EventReader
from toolwave.common.formats.streams import Assembler
from toolwave.common.formats.turn import ToolCall, unknown_format
from toolwave.common.settings import Settings
from toolwave.dispatcher.admission import TURN_CUT_OFF
from toolwave.dispatcher.batch import Batch, Call
from toolwave.dispatcher.intake import check_turn_size
from toolwave.v1 import dispatcher_pb2 as pb
from toolwave.wire.limits import check_size


class TurnFeed:
    """Appends admitted calls to its batch. Its methods raise ToolwaveError to refuse the turn."""

    def __init__(
        self, batch: Batch, settings: Settings, admit: Callable[[list[Call]], None]
    ) -> None:
        self._batch, self._settings, self._admit = batch, settings, admit
        self._reader, self._assembler = EventReader(), Assembler()
        self._size_bytes = 0

    def take(self, chunks: pb.Chunks) -> None:
        self._size_bytes += chunks.ByteSize()
        check_size("the streamed turn", self._size_bytes, "ask the model for less at a time")
        events = [jsontext.loads(text, "an event of the stream") for text in chunks.events_json]
        for event in events + self._reader.feed(chunks.sse + (b"" if chunks.more else b"\n\n")):
            if not isinstance(event, dict):
                raise unknown_format(f"its stream has the event {jsontext.brief(event)}")
            self._assembler.feed(event)
        if chunks.more:
            self._append(self._assembler.take_calls())

    def end(self, *, cancelled: bool) -> list[Call]:
        """Return the earlier calls that the whole turn shows to be invalid."""
        batch = self._batch
        response = self._assembler.response(broken=self._reader.damaged or cancelled)
        turn = batch.turn = read_turn(jsontext.dumps(response))
        if len(turn.calls) < len(batch.calls):
            raise unknown_format("the end of its stream contradicts its start")
        rejected = []
        for call, final in zip(batch.calls, turn.calls, strict=False):
            problem = final.problem
            if not problem and (call.tool, call.arguments) != (final.tool, final.arguments):
                problem = "the stream changed this call after it was complete; send it again"
            if turn.cut_off and not (problem or call.problem or call.effect.read_only or cancelled):
                problem = TURN_CUT_OFF
            call.id = final.id
            if problem:
                call.tool, call.problem = final.tool, problem
                rejected.append(call)
        self._append(turn.calls[len(batch.calls) :])
        return rejected

    def _append(self, found: list[ToolCall]) -> None:
        start = len(self._batch.calls)
        check_turn_size(start + len(found), self._settings)
        calls = [Call.of(index, call) for index, call in enumerate(found, start)]
        self._admit(calls)
        self._batch.calls += calls
