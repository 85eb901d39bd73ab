"""Asks the scheduler whether any calls conflict, at a fraction of the cost of running a batch."""

import functools
from collections.abc import Iterable, Sequence

from toolwave.dispatcher.effects import EffectTemplate
from toolwave.dispatcher.tool import Arguments, Effect
from toolwave.scheduler import MAX_CALLS, Config, Scheduler, Traits
from toolwave.v1 import dispatcher_pb2 as pb

_UNLIMITED = Config("inferred", "protect", MAX_CALLS)


class Conflicts:
    def __init__(self, tools: Iterable[pb.Tool]) -> None:
        effects = {tool.name: Effect(tuple(tool.reads), tuple(tool.writes)) for tool in tools}
        self._template = functools.cache(lambda name: EffectTemplate(effects[name]))

    def none_among(self, calls: Sequence[tuple[str, Arguments]], folder: str) -> bool:
        """Each call is a tool's name and its arguments."""
        try:
            traits = [Traits(*self._template(name).fill(given, folder)) for name, given in calls]
        except ValueError:  # The dispatcher will say what is wrong.
            return False
        scheduler = Scheduler()
        scheduler.add(0, scheduler.open(0, _UNLIMITED), traits)
        return len(scheduler.advance(0, [])[0]) == len(traits)
