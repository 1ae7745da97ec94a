"""Lengths of time, as people read them."""


def time_unit(seconds: float) -> tuple[str, int]:
    """The unit's name, and its seconds."""
    return ("s", 1) if seconds < 100 else ("min", 60) if seconds < 6000 else ("h", 3600)


def duration(seconds: float) -> str:
    unit, size = time_unit(seconds)
    return f"{seconds / size:.3g} {unit}" if seconds / size < 100 else f"{seconds / size:.0f} {unit}"
