"""Sessions and models, as GetReport shows them."""

import time

import msgspec

from toolwave.budget.ledger import Ledger
from toolwave.budget.models import Model
from toolwave.budget.records import Session, Turn
from toolwave.v1 import budget_pb2 as pb

_CURVE_TOKENS = [2**n for n in range(7, 22)]


async def of_session(ledger: Ledger, session: Session) -> pb.SessionReport:
    return pb.SessionReport(
        standing=await ledger.standing(session),
        age_s=time.time() - session.time_s,
        action=session.limits.action,
        turns=[of_turn(turn) for turn in session.turns],
    )


def of_turn(turn: Turn) -> pb.Turn:
    numbers = {
        name: getattr(turn.reading, name) for name in pb.Measurement.DESCRIPTOR.fields_by_name
    }
    return pb.Turn(
        age_s=time.time() - turn.time_s,
        measurement=pb.Measurement(**numbers),
        cache=turn.cache,
        cause=turn.cause,
    )


def of_model(model: Model) -> pb.ModelReport:
    report = pb.ModelReport(route=model.route, model=model.name)
    if (curve := model.curve) is None:
        report.caveat = "there are no samples yet; run `toolwave budget calibrate`"
        return report
    report.a, report.b, report.c, report.caveat = curve.a, curve.b, curve.c, curve.caveat
    for sample in model.samples:
        report.samples.add(**msgspec.structs.asdict(sample))
    for tokens in _CURVE_TOKENS:
        report.curve.add(tokens=tokens, cold_prefill=pb.Estimate(**curve.cold(tokens)._asdict()))
    return report
