"""Works out what earlier attempts did with each call, and gives a call that past."""

from toolwave.dispatcher import endings
from toolwave.dispatcher.batch import Batch, Call, Past, Place
from toolwave.dispatcher.once.record import RequestRecord
from toolwave.dispatcher.tool import Image, Outcome
from toolwave.v1 import dispatcher_pb2 as pb


def past_of(
    batch: Batch, resume: pb.Resume | None, record: RequestRecord | None, *, record_lost: bool
) -> dict[Place, Past]:
    """`record_lost` means that the server's tools may have run with no record of it here."""
    past: dict[Place, Past] = {}
    if record:
        past |= dict.fromkeys(record.started, "lost")
        past |= {place: pb.CallResult.FromString(data) for place, data in record.results}
    for known in resume.calls if resume else ():
        place = known.index, known.step if known.HasField("step") else -1
        ended: Past = known.result if known.HasField("result") else "lost"
        past[place] = "going on" if known.running else ended
    whole_account, later_write = record is not None and not record.server, False
    for place, _, call in reversed([*batch.leaves()]):
        if call.problem:
            if record_lost:
                past.setdefault(place, "lost")
            later_write |= place in past
            continue
        if not call.effect.read_only:
            if record_lost and not call.hosted:
                past.setdefault(place, "lost")
            later_write |= place in past
        elif later_write and not (whole_account or (call.hosted and resume)):
            # Nothing notes a read. Run now, it could see what a later call has written.
            past.setdefault(place, "lost")
    for index, step in list(past):
        if step >= 0:
            past[index, -1] = "going on"
    return past


def recall(batch: Batch, call: Call, now_s: float, *, ended: bool) -> bool:
    """End a call as it ended before, and say whether that was so.

    `ended` means that the scheduler has ruled it out this time, which timing alone can cause.
    """
    place = batch.place(call)
    past = batch.past.get(place) if batch.past and place else None
    if past is None or (ended and call.started) or (past == "going on" and not ended):
        return False
    call.started, call.start_s, call.end_s = True, now_s, now_s
    if isinstance(past, pb.ToolResult):
        endings.finished(batch, call, endings.from_result(past))
        if past.stopped:
            endings.judged(batch, call, "interrupted", "disconnect", None)
    elif isinstance(past, pb.CallResult):
        images = [Image(image.media_type, image.data) for image in past.images]
        outcome = Outcome(past.text, True, images=images, structured_json=past.structured_json)
        endings.finished(batch, call, outcome)
        call.status, call.error = past.status, (past.error_name, past.error_code)
        call.exit_code = past.exit_code if past.HasField("exit_code") else None
        if past.chars != len(past.text):
            call.whole = None
    else:
        endings.lost(call, "the process that ran it")
    return True
