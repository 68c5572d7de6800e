"""Formatting numbers, durations, memory sizes and clock times for people to read."""

import math
import time
from collections.abc import Sequence

MISSING = "-"
MIB = 1 << 20


def number(value: float | None) -> str:
    """Three significant digits, or more if the whole part has more."""
    if value is None:
        return MISSING
    if abs(value) < 0.0005:
        return "0"
    decimals = min(max(2 - math.floor(math.log10(abs(float(f"{value:.3g}")))), 0), 3)
    return f"{value:,.{decimals}f}"


def whole(value: float | None, suffix: str = "") -> str:
    """Rounded to a whole number, as nvidia-smi prints it: "143771 MiB", "40%"."""
    return MISSING if value is None else f"{value:.0f}{suffix}"


def percent(share: float | None) -> str:
    if share is None:
        return MISSING
    return f"{share:.0%}" if abs(share) >= 0.0995 else f"{share:.1%}"


def millis(ms: float) -> str:
    return f"{number(ms)} ms" if ms < 999.5 else duration(ms / 1e3)


def duration(seconds: float, *, rough: bool = False) -> str:
    """Such as "2.50 h" or, if `rough`, "2 h"."""
    for unit, size in (("d", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{whole(seconds // size) if rough else number(seconds / size)} {unit}"
    return f"{whole(max(seconds, 0)) if rough else number(seconds)} s"


def exact_seconds(seconds: float) -> str:
    return f"{seconds:g} s"


def memory(mib: float | None) -> str:
    if mib is None:
        return MISSING
    if abs(mib) < 0.1:
        return f"{number(mib * 1024)} KiB"
    return f"{number(mib)} MiB" if abs(mib) < 1024 else f"{number(mib / 1024)} GiB"


def disk_space(size_bytes: float) -> str:
    return f"{size_bytes / 1e9:.1f} GB"


def energy(joules: float | None) -> str:
    if joules is None:
        return MISSING
    if joules >= 3600:
        return f"{number(joules / 3.6e6)} kWh" if joules >= 3.6e6 else f"{number(joules / 3600)} Wh"
    return f"{number(joules)} J" if joules >= 0.1 else f"{number(joules * 1e3)} mJ"


def clock(unix_time: float, *, date: bool = True) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S" if date else "%H:%M:%S", time.localtime(unix_time))


def dated(unix_time: float, message: str, count: int) -> str:
    """An incident, which may have come more than once."""
    return f"{clock(unix_time)}: {message}" + (f" ({count:,} times)" if count > 1 else "")


def listed(names: Sequence[object], limit: int = 6) -> str:
    """Such as "0, 1 and 2"."""
    shown = [str(name) for name in names[:limit]]
    if len(names) > limit:
        shown.append(f"{len(names) - limit} more")
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))
