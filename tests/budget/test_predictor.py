import math
import random
import subprocess
import sys

import msgspec
import pytest

from bench.predictor import CURVES, WORKLOADS, cut_offs, simulate
from toolwave.budget.curve import MAX_TOKENS, Curve, Sample
from toolwave.budget.predictor import fit

GPU = Curve(a=8, b=0.4, c=2e-5, samples=0, depth_tokens=0)
PROBES = [(0, 512 << doublings) for doublings in range(5)]


def timed(sizes: list[tuple[int, int]], truth: Curve = GPU) -> list[Sample]:
    return [Sample(cached, new, truth.prefill_ms(cached, new)) for cached, new in sizes]


def delayed(sample: Sample, delay_ms: float) -> Sample:
    return msgspec.structs.replace(sample, prefill_ms=sample.prefill_ms + delay_ms)


def fitted(samples: list[Sample]) -> Curve:
    curve = fit(samples)
    assert curve
    return curve


def assert_predicts(curve: Curve, truth: Curve = GPU, within: float = 0.1) -> None:
    for tokens in (2 * curve.depth_tokens, 4 * curve.depth_tokens):
        estimate, truth_ms = curve.cold(tokens), truth.prefill_ms(0, tokens)
        assert estimate.ms == pytest.approx(truth_ms, rel=within)
        assert estimate.low_ms <= truth_ms <= estimate.high_ms


def test_no_samples_give_no_curve() -> None:
    assert fit([]) is None


def test_good_samples_give_a_narrow_range_that_widens_with_depth() -> None:
    curve = fitted(timed([*PROBES, (4096, 2048), (6144, 2048)]))
    assert_predicts(curve, within=0.03)
    assert (curve.samples, curve.depth_tokens, curve.caveat) == (7, 8192, "")
    widths = [each.high_ms / each.low_ms for each in map(curve.cold, (8192, 16_384, 32_768))]
    assert widths == sorted(widths)
    assert widths[1] < 1.3


def test_rows_of_one_size() -> None:
    assert_predicts(fitted(timed([(n * 512, 512) for n in range(16)])))


@pytest.mark.parametrize("delay_ms", [200, 2_000, 60_000])
@pytest.mark.parametrize("sizes", [PROBES, PROBES[::2]], ids=["five", "three"])
def test_a_warm_up_row_is_ignored(sizes: list[tuple[int, int]], delay_ms: float) -> None:
    first, *rest = timed(sizes)
    assert_predicts(fitted([delayed(first, delay_ms), *rest]))


def test_a_delay_that_every_row_has_is_kept() -> None:
    hosted = Curve(a=500, b=0.05, c=3e-7, samples=0, depth_tokens=0)
    curve = fitted(timed([*PROBES, (0, 16_384), (0, 32_768), (30_000, 100)] * 2, hosted))
    assert curve.a == pytest.approx(500, rel=0.05)
    assert_predicts(curve, hosted)


def test_queueing_on_half_of_the_rows() -> None:
    rng = random.Random(1)
    samples = timed([(rng.randrange(20_000), rng.randrange(100, 3000)) for _ in range(60)])
    samples[::2] = [delayed(each, rng.uniform(300, 20_000)) for each in samples[::2]]
    assert_predicts(fitted(samples))


def test_a_cache_hit_reported_as_cold_is_ignored() -> None:
    assert_predicts(fitted([*timed(PROBES * 2), Sample(0, 8000, 30)]))


def test_f21_cached_turns_do_not_pass_for_cold_prefill() -> None:
    samples: list[Sample] = []
    turns = [(context * 19 // 20, context // 20) for context in range(2000, 7000, 500)]
    for sizes in (PROBES[:3], PROBES[:3], *([turn] for turn in turns)):
        samples += [Sample(cached, new, new + 2.0) for cached, new in sizes]
        assert fitted(samples).cold(8000).ms == pytest.approx(8000, rel=0.1)


@pytest.mark.parametrize(
    ("sizes", "lack"),
    [
        ([(0, 4096)], "only 1 sample so far"),
        ([(0, 1024), (0, 4096)], "only 2 samples so far"),
        ([(0, 4096)] * 20, "about one depth"),
        ([(n * 400, n * 37 % 400 + 1) for n in range(40)], "only short reads"),
    ],
)
def test_thin_data_says_so_and_its_range_holds(sizes: list[tuple[int, int]], lack: str) -> None:
    curve = fitted(timed(sizes))
    assert lack in curve.caveat
    assert "toolwave budget calibrate" in curve.caveat
    assert_predicts(curve, within=0.5)


@pytest.mark.parametrize("name", WORKLOADS)
def test_simulated_backends(name: str) -> None:
    runs = list(simulate(WORKLOADS[name], range(20)))
    assert sum(twice.held and fourfold.held for _, twice, fourfold in runs) >= 18
    unwarned_misses = [abs(twice.error) > 0.1 and not curve.caveat for curve, twice, _ in runs]
    assert sum(unwarned_misses) <= (6 if "noise" in name else 2)


@pytest.mark.skipif(not CURVES.is_dir(), reason="the published curves are not in the repository")
def test_published_curves() -> None:
    for path in CURVES.glob("*.csv"):
        for curve, *both in cut_offs(path):
            for outcome in both:
                assert outcome.held, (path.name, curve.depth_tokens)
                if not path.name.startswith("cpu"):
                    assert abs(outcome.error) < (0.15 if curve.samples == 3 else 0.1), path.name


def test_the_fit_repeats_in_any_order() -> None:
    _, samples = WORKLOADS["the same, 30% queued"].run(0)
    assert fit(samples) == fit(samples)
    assert fitted(samples[::-1]).cold(50_000) == pytest.approx(fitted(samples).cold(50_000))


@pytest.mark.filterwarnings("error")
def test_senseless_samples_still_give_a_usable_curve() -> None:
    rng = random.Random(2)
    for _ in range(150):
        counts, times = [0, 1, 7, 512, 10**5, MAX_TOKENS], [0, 1e-6, 1, 800, 1e9]
        samples = [
            Sample(rng.choice(counts), rng.choice(counts), rng.choice(times))
            for _ in range(rng.choice([1, 2, 3, 8, 50]))
        ]
        curve = fitted(samples)
        assert min(curve.a, curve.b, curve.c) >= 0
        assert msgspec.json.decode(msgspec.json.encode(curve), type=Curve) == curve
        for tokens in (0, 1000, MAX_TOKENS):
            ms, low_ms, high_ms = curve.cold(tokens)
            assert 0 <= low_ms <= ms <= high_ms < math.inf


@pytest.mark.parametrize("curve", [GPU, Curve(0, 1, 0, 0, 0), Curve(5, 0, 1e-4, 0, 0)])
def test_tokens_within_turns_the_curve_around(curve: Curve) -> None:
    for cached in (0, 1000, 200_000):
        for new in (1, 3, 4096, 10**6):
            limit_ms = curve.prefill_ms(cached, new)
            assert curve.tokens_within(cached, limit_ms) == new
            assert curve.tokens_within(cached, math.nextafter(limit_ms, 0)) == new - 1


def test_tokens_within_is_bounded() -> None:
    assert GPU.tokens_within(0, GPU.a / 2) == GPU.tokens_within(0, math.nan) == 0
    assert GPU.tokens_within(0, math.inf) == MAX_TOKENS
    assert Curve(5, 0, 0, 0, 0).tokens_within(0, 10) == MAX_TOKENS


def test_a_curve_needs_no_numpy() -> None:
    code = "import sys, toolwave.budget.curve; sys.exit('numpy' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
