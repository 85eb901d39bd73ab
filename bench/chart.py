"""Draws each ratio that a page's tables give with its spread."""

import re
from pathlib import Path

from matplotlib.figure import Figure

_RATIO = re.compile(r"\(([\d.]+)x ±(\d+)%\)")


def draw(page: str, path: Path) -> None:
    labels: list[str] = []
    series: dict[str, list[tuple[float, float, int]]] = {}
    for table in re.findall(r"(?m)(?:^\|.*\n)+", page):
        names, _, *rows = (
            [c.strip() for c in line.split("|")[1:-1]] for line in table.splitlines()
        )
        for cells in (cells for cells in rows if _RATIO.search("".join(cells))):
            labels.append(f"{names[0]}: {cells[0]}".removeprefix("other inputs: "))
            for name, cell in zip(names, cells, strict=False):
                if found := _RATIO.search(cell):
                    value = float(found[1])
                    spread = min(value * int(found[2]) / 100, value * 0.9)
                    series.setdefault(name, []).append((value, spread, len(labels) - 1))
    figure = Figure(figsize=(9.5, 1.6 + 0.27 * len(labels)), layout="constrained")
    axes = figure.subplots()
    for (name, points), marker in zip(series.items(), "osD^vPX*", strict=False):
        values, spreads, places = zip(*points, strict=True)
        axes.errorbar(values, places, xerr=spreads, fmt=marker, label=name, alpha=0.85)
    axes.axvline(1, color="black", linewidth=1)
    axes.axvline(2, color="grey", linewidth=1, linestyle="--")
    axes.set(xscale="log", xlabel="times as fast as the peer or floor (dashed: the goal of 2x)")
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_yticks(range(len(labels)), labels)
    axes.invert_yaxis()
    axes.grid(axis="y", alpha=0.3)
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path, dpi=100)
