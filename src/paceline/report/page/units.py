"""Numbers as people read them."""

import math
import re
from collections.abc import Callable

Format = Callable[[float], str]

UNKNOWN = "\N{EN DASH}"


def number(value: float, digits: int = 4) -> str:
    """Keeps trailing zeros, so that a column lines up."""
    if not math.isfinite(value):
        return UNKNOWN
    if value == 0:
        return "0"
    if not 1e-4 <= abs(value) < 1e12:
        return f"{value:.{digits - 1}e}"
    return f"{value:,.{max(0, digits - 1 - math.floor(math.log10(abs(value))))}f}"


def brief(value: float) -> str:
    return number(value, 3)


def whole(value: float) -> str:
    return f"{value:,.0f}" if math.isfinite(value) else UNKNOWN


def seconds(value: float) -> str:
    return f"{brief(value)} s" if math.isfinite(value) else UNKNOWN


def size(value: float) -> str:
    if not math.isfinite(value):
        return UNKNOWN
    scaled, prefix = _scaled(float(f"{value:.3g}"))
    return f"{scaled:.3g} {prefix}B"


def margin(value: float, mean: float, show: Format) -> str:
    """With the decimals that `show` gives to the mean, or more if it would then read as zero."""
    plain = re.fullmatch(r"-?[\d,]+\.?(\d*)( s)?", show(mean))
    if not plain or not 1e-9 < value < 1e12:
        return show(value)
    decimals = max(len(plain[1]), -math.floor(math.log10(value)))
    return f"{value:,.{decimals}f}{plain[2] or ''}"


def percent(share: float) -> str:
    return f"{share:.0%}" if math.isfinite(share) else UNKNOWN


def compact(value: float) -> str:
    """For an axis: 250k, 1.5M."""
    if not 1e4 <= abs(value) < 1e15:
        return f"{value:.6g}"
    scaled, prefix = _scaled(value)
    return f"{scaled:.6g}{prefix}"


def _scaled(value: float) -> tuple[float, str]:
    power = min(4, int(math.log10(max(abs(value), 1)) // 3))
    return value / 1000**power, ("", "k", "M", "G", "T")[power]
