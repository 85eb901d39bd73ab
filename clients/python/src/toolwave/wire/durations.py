"""Times, as people read them."""


def duration(ms: float) -> str:
    if ms < 999.5:
        return f"{ms:.0f} ms"
    if ms < 100_000:
        return f"{ms / 1000:.{2 if ms < 10_000 else 1}f} s"
    return f"{ms / 60_000:.1f} min" if ms < 6_000_000 else f"{ms / 3_600_000:.1f} h"
