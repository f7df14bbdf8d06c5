"""Formats counts and durations for messages."""


def format_count(count: int, noun: str) -> str:
    """Return "1 class" or "2 classes". `noun` is singular, and has a regular plural."""
    suffix = "es" if noun.endswith(("s", "x", "ch")) else "s"
    return f"{count} {noun}{'' if count == 1 else suffix}"


def format_duration(seconds: float) -> str:
    """Return "40 s", "12 min" or "3.5 h"."""
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.2g} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
