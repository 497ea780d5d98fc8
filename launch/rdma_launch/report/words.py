"""Figures and lists of names, as the page writes them."""

from collections.abc import Iterable
from datetime import datetime, timezone

from rdma_launch.slurm.formats import fold_names
from rdma_launch.util.files import natural_order

MISSING = "\N{EN DASH}"


def number(value: float | None, digits: int = 3) -> str:
    """Write a figure to that many digits, or in full if it is a large one."""
    if value is None:
        return MISSING
    return f"{value:,.0f}" if 10**digits - 1 <= abs(value) < 1e12 else f"{value + 0:.{digits}g}"


def count(amount: int, noun: str) -> str:
    """Write an amount with its noun, in the singular or the plural."""
    return f"{amount:,} {noun}" if amount == 1 else f"{amount:,} {noun}s"


def duration(seconds: float | None) -> str:
    """Write a time in the one or two units that suit it."""
    if seconds is None:
        return MISSING
    if 0 < seconds < 0.9995:
        return f"{number(seconds * 1e6)} µs" if seconds < 0.0009995 else f"{number(seconds * 1e3)} ms"
    if seconds < 120:
        return f"{number(seconds)} s"
    large, small, small_s, ratio = (
        ("min", "s", 1, 60) if seconds < 3599 else ("h", "min", 60, 60) if seconds < 2 * 86400 else ("d", "h", 3600, 24)
    )
    whole, rest = divmod(round(seconds / small_s), ratio)
    return f"{number(whole)} {large}" + (f" {rest} {small}" if rest else "")


def size(amount: float | None) -> str:
    """Write a number of bytes with a decimal prefix."""
    return MISSING if amount is None else _with_prefix(amount, "B")


def rate(value: float, unit: str) -> str:
    """Write a rate in one of `Usage`'s units."""
    if unit == "Gb/s":
        return _with_prefix(value * 1e9, "b/s")
    return f"{number(round(value, 2))}%" if unit == "%" else f"{number(value)} {unit}"


def moment(stamp: str | None) -> str:
    """Write an ISO time stamp in UTC."""
    return f"{datetime.fromisoformat(stamp).astimezone(timezone.utc):%Y-%m-%d %H:%M:%S} UTC" if stamp else MISSING


def sentence(text: str) -> str:
    """End the text with a full stop. It keeps its first letter, which may be a node's name."""
    return text if text.endswith((".", "!", "?")) else f"{text}."


def host_list(names: Iterable[str]) -> str:
    """Write names in Slurm's folded form."""
    return fold_names(sorted(set(names), key=natural_order))


def _with_prefix(value: float, unit: str) -> str:
    for prefix in ("", "k", "M", "G", "T"):
        if abs(value) < 999.5:
            return f"{number(value)} {prefix}{unit}"
        value /= 1000
    return f"{number(value)} P{unit}"
