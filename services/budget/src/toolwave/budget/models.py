"""What is known of each model on each route: its samples, and the curve through them."""

import asyncio
import secrets
import statistics
import time
from collections.abc import Iterable

import msgspec

from toolwave.budget.curve import Curve, Sample
from toolwave.budget.records import SAMPLE_TTL_S, Observation, pack, unpack
from toolwave.common.store import Record, Store
lazy from toolwave.budget.predictor import fit

_KEPT = {"cold": 64, "warm": 192}
"""Kept apart, or a long run of cached turns would push out the samples that say the most."""
_FRESH_S = 10.0
"""Other processes add samples too."""
_REFIT_S = 1.0
_FEW = 16
_MAX_CACHED = 1000


class Model(msgspec.Struct, eq=False):
    route: str
    name: str
    samples: list[Sample]
    curve: Curve | None
    tokens_per_byte: float
    ms_per_output_token: float
    loaded_s: float
    outdated: bool = False


class Models:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._cached: dict[tuple[str, str], Model] = {}

    async def get(self, route: str, asked_for: str) -> Model:
        if known := self._cached.get((route, asked_for)):
            age_s = time.monotonic() - known.loaded_s
            eager = known.outdated and (len(known.samples) < _FEW or age_s > _REFIT_S)
            if known.curve and age_s < _FRESH_S and not eager:
                return known
        alias = await self._store.get("aliases", [_key(route, asked_for)])
        name = next((unpack(value, str) for value in alias.values()), asked_for)
        if len(self._cached) >= _MAX_CACHED:
            self._cached.clear()
        model = self._cached[route, asked_for] = await self._load(route, name)
        return model

    async def latest(self, count: int) -> list[Model]:
        names = [
            unpack(value, tuple[str, str]) for value in await self._store.newest("models", count)
        ]
        return [await self._load(*name) for name in names]

    def observe(self, route: str, asked_for: str, answered: str, seen: Observation) -> list[Record]:
        """Samples belong to the model that answered: a local server ignores the name asked for."""
        name = answered or asked_for
        if known := self._cached.get((route, asked_for)):
            known.outdated = True
        kind = "cold" if seen.new_tokens >= seen.cached_tokens else "warm"
        key = _key(route, name)
        return [
            Record(f"{kind} {key}", secrets.token_hex(8), pack(seen), SAMPLE_TTL_S, _KEPT[kind]),
            Record("models", key, pack((route, name)), SAMPLE_TTL_S),
            Record("aliases", _key(route, asked_for), pack(name), SAMPLE_TTL_S),
        ]

    async def _load(self, route: str, name: str) -> Model:
        seen = [
            unpack(value, Observation)
            for kind, count in _KEPT.items()
            for value in await self._store.newest(f"{kind} {_key(route, name)}", count)
        ]
        samples = [Sample(each.cached_tokens, each.new_tokens, each.prefill_ms) for each in seen]
        return Model(
            route,
            name,
            samples,
            await asyncio.to_thread(_fit, samples) if samples else None,
            _median((each.tokens_per_byte for each in seen), 0.27),
            _median((each.ms_per_output_token for each in seen), 25.0),
            time.monotonic(),
        )


def _fit(samples: list[Sample]) -> Curve | None:
    """Called in a thread, so that numpy's slow import happens there too."""
    return fit(samples)


def _median(values: Iterable[float | None], otherwise: float) -> float:
    return statistics.median(list(filter(None, values)) or [otherwise])


def _key(route: str, model: str) -> str:
    return f"{len(route)} {route} {model}"
