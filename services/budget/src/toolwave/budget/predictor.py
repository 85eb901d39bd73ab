"""Fits a `Curve` to samples, by weighing thousands of possible backends against them.

One best fit is not enough: with few rows, rows of one size or a slow row that may be a warm-up,
very different curves fit equally well. The curve is the middle of those that fit, and the range is
their spread. Products use `einsum`, because `@` may start BLAS threads inside the proxy.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from toolwave.budget.curve import RANGE_DOUBLINGS, Curve, Sample

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]

# What backends are like before any sample, as {quantile: value}. Each is relative to b, the time
# of one token at depth 0, so that it holds for fast and slow hardware alike.
_PRIORS: tuple[dict[float, float], ...] = (
    # a/b: a few tokens on a local server, tens of thousands behind a hosted API.
    {1e-4: 0.01, 0.2: 1, 0.5: 10, 0.8: 60, 0.95: 300, 0.965: 4e3, 0.995: 4e4, 0.9999: 1e6},
    # b/c, the depth where the rate has halved: hundreds for a tiny model on a CPU.
    {1e-4: 30, 0.02: 600, 0.1: 6_000, 0.5: 28_000, 0.85: 100_000, 0.95: 1e6, 0.999: 1e9},
    # Tokens that the shortest batch costs, as it still loads the weights and the whole cache.
    {0.3: 0.01, 0.4: 5, 0.7: 40, 0.95: 150, 0.9999: 1_000},
    # Tokens that a batch pays as it fills, since a mixture of experts loads ever more of them.
    {0.5: 0.01, 0.6: 5, 0.8: 100, 0.97: 800, 0.9999: 5_000},
)
_SHORT_BATCH_TOKENS = 48
_FULL_BATCH_TOKENS = 256
_LONG_READ_TOKENS = 500
_LONG_OVERHEAD_MS = 1_000
_USUAL_NOISE = 0.015
_LEAST_NOISE = 0.004
_LOG_ODDS_SLOW = math.log(0.06)
# Noise only adds time, so a row that is too fast takes a miscounted cache.
_LOG_ODDS_FAST = math.log(0.0002)
_ROWS_PER_CELL = 3
_SUSPECTS = 5
_DRAWS = 400
_TAIL = 0.025
_CALIBRATE = "run `toolwave budget calibrate`"

# Multiples of these irrationals fill a cube more evenly than random points, and need no seed.
_CUBE = (0.5 + np.outer(1.1673039782614187 ** -np.arange(1, 5), np.arange(4096))) % 1
_LOGISTIC = np.log(_CUBE / (1 - _CUBE))
_TERMS = 6
_PAIRS = np.triu_indices(_TERMS)


class _Rows(NamedTuple):
    terms: Floats
    """Each term of the model over the measured time, so that errors are relative."""
    precision: Floats
    share: Floats
    """How much of an independent measurement each row is."""


class _Backends(NamedTuple):
    places: Floats
    """Where each lies in each of `_PRIORS`, as the logit of the quantile."""
    shapes: Floats
    """Their coefficients over b, which has a closed form and needs no search."""
    products: Floats
    log_prior: Floats


def fit(samples: Sequence[Sample]) -> Curve | None:
    """Return None only for no samples. Their order does not matter."""
    if not samples:
        return None
    cached = np.array([sample.cached_tokens for sample in samples], float)
    new = np.array([sample.new_tokens for sample in samples], float)
    ms = np.array([sample.prefill_ms for sample in samples], float)
    depth = int((cached + new).max())
    rows = _rows(cached, np.maximum(new, 1), np.maximum(ms, 0.001))
    kept, leverage = _screen(rows)
    draws, noise = _draw(rows, kept, np.argsort(-leverage)[:_SUSPECTS])

    tokens = max(depth, 1) * 2.0 ** np.array(RANGE_DOUBLINGS)
    colds = np.einsum("tk,td->kd", _terms(0 * tokens, tokens), draws)
    middle = np.argsort(colds[RANGE_DOUBLINGS.index(2)])[_DRAWS * 2 // 5 : _DRAWS * 3 // 5]
    a, b, c, _, _, experts = draws[:, middle].mean(axis=1).tolist()
    longest = float(new[kept].max())
    a += experts * longest / (longest + _FULL_BATCH_TOKENS)
    fitted = a + tokens * (b + c * tokens / 2)

    # No number of samples shows what changes beyond them: kernels, clocks, other load.
    margin = 1.03 + noise + 0.03 * np.maximum(RANGE_DOUBLINGS, 0)
    # Nor do short reads show which kernels a long one gets.
    margin += 0.3 * (longest < _LONG_READ_TOKENS)
    colds.sort(axis=1)
    tail = int(_DRAWS * _TAIL)
    low = np.minimum(colds[:, tail] / fitted, 1) / margin
    high = np.maximum(colds[:, -1 - tail] / fitted, 1) * margin
    spread = (high / low)[RANGE_DOUBLINGS.index(1)]
    caveat = _caveat(len(samples), cached[kept], new[kept], spread)
    return Curve(a, b, c, len(samples), depth, caveat, tuple(low.tolist()), tuple(high.tolist()))


def _terms(cached: Floats, new: Floats) -> Floats:
    """The curve's three terms, and three for short batches, which would else distort b and c."""
    short, filled = np.exp(-new / _SHORT_BATCH_TOKENS), new / (new + _FULL_BATCH_TOKENS)
    attention = new * (cached + new / 2)
    return np.array([np.ones_like(new), new, attention, short, cached * short, filled])


def _rows(cached: Floats, new: Floats, ms: Floats) -> _Rows:
    # Rows of like size and depth share their errors, so a hundred must not outvote a lone probe.
    cells = np.log2(new + _SHORT_BATCH_TOKENS).astype(int) * 64 + np.log2(cached + new).astype(int)
    share = np.minimum(1, _ROWS_PER_CELL / np.bincount(cells)[cells])
    precision = 1 / (1 + (_FULL_BATCH_TOKENS / (new + 32)) ** 2)
    return _Rows(_terms(cached, new) / ms, precision, share)


def _backends(centre: Floats, stretch: Floats, count: int) -> _Backends:
    places = centre[:, None] + np.einsum("ij,jn->in", stretch, _LOGISTIC[:, :count])
    overhead, halving, least, experts = (
        np.exp(np.interp(place, [math.log(q / (1 - q)) for q in prior], np.log([*prior.values()])))
        for place, prior in zip(places, _PRIORS, strict=True)
    )
    # Hosted APIs serve large models, whose rate falls later.
    halving *= (1 + overhead / 1_000) ** 0.5
    shapes = np.array([overhead, np.ones(count), 1 / halving, least, least / halving, experts])
    # Dividing by the density they were picked with lets a closer look leave the prior as it is.
    log_prior = 2 * np.log((np.cosh(_LOGISTIC[:, :count] / 2) / np.cosh(places / 2)).prod(axis=0))
    return _Backends(places, shapes, shapes[_PAIRS[0]] * shapes[_PAIRS[1]], log_prior)


_ALL_BACKENDS = _backends(np.zeros(4), 1.3 * np.eye(4), 4096)


def _weigh(rows: _Rows, counts: Floats, backends: _Backends) -> tuple[Floats, Floats, Floats]:
    """Each backend's log probability, b and noise, if each row counts as `counts` says.

    The noise level and b are integrated out, which leaves a Student's t.
    """
    weights = counts * rows.precision
    total, freedom = weights.sum(), counts.sum() + 1
    weighted = rows.terms * weights
    gram = np.einsum("in,jn->ij", weighted, rows.terms) * (2 - np.eye(_TERMS))
    first = np.einsum("t,tn->n", weighted.sum(axis=1), backends.shapes)
    b = first / np.einsum("p,pn->n", gram[_PAIRS], backends.products)
    squares = total - b * first + (2 * _USUAL_NOISE**2 + freedom * _LEAST_NOISE**2)
    constant = math.lgamma(freedom / 2) + (counts * np.log(rows.precision / np.pi)).sum() / 2
    log_p = constant - math.log(total) / 2 - freedom / 2 * np.log(squares) + backends.log_prior
    log_p -= np.log(1 + (b * backends.shapes[0] / _LONG_OVERHEAD_MS) ** 2)
    return log_p, b, np.sqrt(squares / freedom)


def _screen(rows: _Rows) -> tuple[Mask, Floats]:
    """Which rows look sound, and how far each could move the fit by itself."""
    # The first backend is the median of every prior.
    ratio = np.einsum("t,tn->n", _ALL_BACKENDS.shapes[:, 0], rows.terms)
    ratio /= np.sort(ratio)[len(ratio) * 2 // 3]
    trust = 1 / (1 + ratio**2)
    for _ in range(5):
        counts = rows.share * trust
        log_p, b, _ = _weigh(rows, counts * (rows.share.sum() / counts.sum()), _ALL_BACKENDS)
        best = log_p.argmax()
        parts = rows.terms * (b[best] * _ALL_BACKENDS.shapes[:, best, None])
        ratio = parts.sum(axis=0)
        delay = -np.log(ratio) * np.sqrt(rows.precision)
        # A low quantile, so that the scale is right even if half of the rows were queued.
        delay /= max(0.02, 2 * np.sort(abs(delay))[len(delay) // 3])
        trust = 1 / (1 + (delay / np.where(delay > 0, 1.5, 5)) ** 2) / np.maximum(ratio, 1) ** 2
    kept = (delay < 3) & ((delay > -6) | (ratio < 1.5))
    design = parts / ratio * np.sqrt(rows.precision * rows.share)
    inverse = np.linalg.inv(np.einsum("in,jn->ij", design, design) + 1e-4 * np.eye(_TERMS))
    return kept, (np.einsum("ij,jn->in", inverse, design) * design).sum(axis=0)


def _weigh_without(
    rows: _Rows, kept: Mask, suspects: NDArray[np.intp], backends: _Backends
) -> tuple[Floats, Floats, Floats]:
    log_p, b, noise = _weigh(rows, rows.share * kept, backends)
    for index in suspects[~kept[suspects]]:
        ratio = b * np.einsum("t,tn->n", rows.terms[:, index], backends.shapes)
        log_p += rows.share[index] * np.where(ratio < 1, _LOG_ODDS_SLOW, _LOG_ODDS_FAST)
    return log_p, b, noise


def _draw(rows: _Rows, kept: Mask, suspects: NDArray[np.intp]) -> tuple[Floats, float]:
    """Coefficients of equally likely backends, and the samples' relative noise.

    A row that sways the fit alone can't be judged by the others, so it is tried both in and out.
    """
    choices = [kept, *(kept ^ (np.arange(len(kept)) == index) for index in suspects)]
    if (~kept[suspects]).sum() > 1:
        choices.append(kept | np.isin(np.arange(len(kept)), suspects))
    choices = [choice for choice in choices if choice.any()]
    backends = _ALL_BACKENDS
    for closer_looks_left in (2, 1, 0):
        weighed = [_weigh_without(rows, choice, suspects, backends) for choice in choices]
        log_p, b, noise = (np.array(each) for each in zip(*weighed, strict=True))
        p = np.exp(np.maximum(log_p - log_p.max(), -50))
        p /= p.sum()
        of_backend = p.sum(axis=0)
        distinct = 1 / (of_backend**2).sum()
        if distinct > 60 or not closer_looks_left:
            break
        choices = [each for each, odds in zip(choices, p.sum(axis=1), strict=True) if odds > 1e-3]
        centre = (backends.places * of_backend).sum(axis=1)
        offsets = backends.places - centre[:, None]
        spread = np.einsum("in,jn->ij", offsets * of_backend, offsets)
        # A handful of survivors understate the spread.
        spread += np.eye(4) * 0.1 * closer_looks_left**2 / distinct
        backends = _backends(centre, 0.8 * np.linalg.cholesky(spread), 2048)

    picks = np.searchsorted(p.cumsum(), (np.arange(_DRAWS) + 0.5) / _DRAWS)
    choice, backend = np.unravel_index(picks, p.shape)
    totals = np.array([(rows.share * rows.precision)[each].sum() for each in choices])
    error_of_b = noise[choice, backend] / np.sqrt(totals[choice])
    scale = b[choice, backend] * np.exp(0.6 * error_of_b * _LOGISTIC[0, :_DRAWS])
    return backends.shapes[:, backend] * scale, float(noise[choice, backend].mean())


def _caveat(count: int, cached: Floats, new: Floats, spread: float) -> str:
    if count < 3:
        return f"only {count} sample{'s' * (count > 1)} so far; {_CALIBRATE}"
    if new.max() < _LONG_READ_TOKENS:
        return f"only short reads so far, and those are slower for each token; {_CALIBRATE}"
    if (cached + new).max() < 2 * (cached + new).min():
        return f"the samples are all at about one depth, which hides the slowdown; {_CALIBRATE}"
    if spread > 1.6 and new.max() < 1.5 * new.min():
        return f"reads of one size can't tell a fixed delay from the rate; {_CALIBRATE}"
    if spread > 1.6:
        return f"the samples are too few, too alike or too uneven to agree on a curve; {_CALIBRATE}"
    return ""
