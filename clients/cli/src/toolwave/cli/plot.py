"""Draws a model's samples, its fitted curve and a session's limits."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from toolwave.budget.curve import Curve
from toolwave.cli.budget_text import model_of
from toolwave.v1 import budget_pb2 as pb
from toolwave.wire.errors import Reason, ToolwaveError

_BLUE, _RED = "#1f5fa8", "#c0392b"


def draw(report: pb.GetReportResponse, path: Path) -> None:
    model = model_of(report)
    if model is None or not model.samples:
        problem = "there are no samples to plot; run `toolwave budget calibrate --upstream URL`"
        raise ToolwaveError(Reason.INVALID_REQUEST, problem)
    standing = report.sessions[0].standing if report.sessions else pb.Standing()
    limits = {check.name: check.limit for check in standing.checks}
    curve = Curve(model.a, model.b, model.c, len(model.samples), 0)
    depths = [sample.cached_tokens + sample.new_tokens for sample in model.samples]
    reach = max(*depths, standing.context_tokens)
    crossing = curve.tokens_within(0, limits.get("predicted", 0))
    widest = max(2 * reach, 1.1 * min(max(crossing, limits.get("ceiling", 0)), 16 * reach))

    figure = Figure(figsize=(8, 4.8), layout="constrained")
    axes = figure.subplots()
    tokens = np.linspace(1, widest, 200)
    seconds = np.array([curve.prefill_ms(0, round(n)) / 1000 for n in tokens])
    axes.plot(tokens, seconds, color=_BLUE, label="predicted")
    tabled = np.log([point.tokens for point in model.curve])
    estimates = [point.cold_prefill for point in model.curve]
    low = np.interp(np.log(tokens), tabled, [each.low_ms / each.ms for each in estimates])
    high = np.interp(np.log(tokens), tabled, [each.high_ms / each.ms for each in estimates])
    axes.fill_between(tokens, seconds * low, seconds * high, color=_BLUE, alpha=0.15, label="range")
    # A cached turn has no cold time. It is drawn as far off the curve as it was off the fit.
    for cold, label, fill in [
        (True, "cold samples", _BLUE),
        (False, "cached turns, scaled", "none"),
    ]:
        points = [
            (depth, curve.prefill_ms(0, depth) / 1000 * each.prefill_ms / fitted_ms)
            for each, depth in zip(model.samples, depths, strict=True)
            if (each.cached_tokens < 0.1 * depth) == cold
            and (fitted_ms := curve.prefill_ms(each.cached_tokens, each.new_tokens))
        ]
        if points:
            across, up = zip(*points, strict=True)
            axes.scatter(across, up, s=24, facecolors=fill, edgecolors=_BLUE, label=label)
    if standing.context_tokens:
        axes.axvline(standing.context_tokens, color="grey", label="this session")
    for name, line, style, scale, label in [
        ("ceiling", axes.axvline, "-.", 1, "hard_ceiling_tokens"),
        ("predicted", axes.axhline, "--", 1000, "max_cold_prefill_ms"),
        ("observed", axes.axhline, ":", 1000, "max_ttft_ms"),
    ]:
        if name in limits:
            line(limits[name] / scale, color=_RED, linestyle=style, label=label)
    axes.set(xlabel="context (tokens)", ylabel="cold prefill (s)", xlim=(0, widest))
    axes.set_ylim(0, seconds[-1] * 1.3)
    axes.set_title(f"{model.model} on {model.route}", parse_math=False)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.legend(loc="upper left")
    try:
        figure.savefig(path, dpi=130)
    except (OSError, ValueError) as error:
        why = error.strerror if isinstance(error, OSError) else "its ending is not known"
        problem = f"cannot write {path}: {why}; name a .png, .svg or .pdf in a folder that exists"
        raise ToolwaveError(Reason.INVALID_REQUEST, problem) from None
