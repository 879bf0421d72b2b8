"""Times, bandwidths and sizes as people write them. What could be read in two ways is refused."""

import math
import re

from paceline.errors import UsageError

_QUANTITY = re.compile(
    r"(?P<number>[+-]?(?:\d+(?:[,_\s]\d+)*\.?\d*|\.\d+)(?:[eE][+-]?\d+)?)\s*(?P<unit>\D*)"
)
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}(?:[,_\s]\d{3})+(?:\.\d*)?")
# 2,500 is two and a half in much of the world. Nobody writes 1,000 for one.
_DECIMAL_COMMA = re.compile(r"[+-]?\d+,(?!000$)\d+|[+-]?0,000")

# Whole numbers, so that 100ms is exactly the float 0.1.
_NANOSECONDS = {
    name: size
    for names, size in [
        ("ns nsec nanosecond nanoseconds", 1),
        ("us usec \N{MICRO SIGN}s \N{GREEK SMALL LETTER MU}s microsecond microseconds", 10**3),
        ("ms msec msecs millisecond milliseconds", 10**6),
        ("s sec secs second seconds", 10**9),
        ("min mins minute minutes", 60 * 10**9),
        ("h hr hrs hour hours", 3600 * 10**9),
    ]
    for name in names.split()
}
_TIME = 'Write a time such as "25ms", "0.1s" or "2 min".'

_RATE = re.compile(
    r"(?P<prefix>kilo|mega|giga|tera|[kmgt](?P<binary>i)?|)\s*(?P<base>bits?|bytes?|b|)"
    r"\s*(?P<per>ps|(?:/|per)\s*(?:s|sec|second)|)",
    re.IGNORECASE | re.ASCII,
)
_POWERS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}
_BANDWIDTH = 'Write a bandwidth such as "100 Mbit/s", "12.5 MB/s" or "unlimited".'

_BYTES = re.compile(
    r"(?:(?P<prefix>kilo|mega|giga|tera|[kmgt])|(?P<binary>[kmgt]i|kibi|mebi|gibi|tebi))?"
    r" ?(?P<base>bytes?|b|)",
    re.IGNORECASE | re.ASCII,
)
_SIZE = 'Write a size such as "16 GiB", "500 MB" or "unlimited".'


def seconds(value: object, where: str) -> float:
    """A time of zero or more, from a file's value or a flag's text. A bare number is seconds."""
    try:
        number, unit = _split(value, "a time")
        if not unit:
            return number
        if unit.lower() == "m":
            raise ValueError("which could be minutes (min) or milliseconds (ms)")
        if unit.lower() not in _NANOSECONDS:
            raise ValueError(f"but {unit!r} is not one of the units ns, us, ms, s, min and h")
        return _finite(number * _NANOSECONDS[unit.lower()] / 10**9)
    except ValueError as problem:
        raise UsageError(f"{where} is {show(value)}, {problem}. {_TIME}") from None


def bytes_per_second(value: object, where: str) -> float | None:
    """A bandwidth above zero, or None for "unlimited"."""
    if isinstance(value, str) and value.strip().lower() == "unlimited":
        return None
    try:
        number, unit = _split(value, "a bandwidth")
        rate = _finite(number * _bits(unit) / 8)
        if rate == 0:
            raise ValueError("so nothing would ever arrive")
        return rate
    except ValueError as problem:
        raise UsageError(f"{where} is {show(value)}, {problem}. {_BANDWIDTH}") from None


def size(value: object, where: str) -> int | None:
    """Bytes of memory, or None for "unlimited". A lone G is a GiB, as for Slurm and Docker."""
    if isinstance(value, str) and value.strip().lower() == "unlimited":
        return None
    try:
        number, unit = _split(value, "a size")
        if not unit:
            raise ValueError("which has no unit")
        if not (found := _BYTES.fullmatch(unit)):
            raise ValueError(f"but {unit!r} is not a unit of memory")
        power = _POWERS[(found["prefix"] or found["binary"] or "")[:1].lower()]
        count = int(
            _finite(number * (1000 if found["prefix"] and found["base"] else 1024) ** power)
        )
        if count == 0:
            raise ValueError("so nothing would fit")
        return count
    except ValueError as problem:
        raise UsageError(f"{where} is {show(value)}, {problem}. {_SIZE}") from None


def show_size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1024
    return f"{count:,.2f} TiB"


def show(value: object) -> str:
    """A TOML value, for an error message."""
    if isinstance(value, dict):
        return "a table"
    if isinstance(value, bool):
        return str(value).lower()
    return repr(value) if isinstance(value, str) else str(value)


# The functions below raise ValueError with a clause that follows "KEY is VALUE, ".


def _split(value: object, noun: str) -> tuple[float, str]:
    if isinstance(value, str) and len(value) > 1000:  # the pattern would take long to fail
        raise ValueError(f"which is not {noun}")
    if isinstance(value, int | float) and not isinstance(value, bool):
        digits, unit = str(value), ""
    elif isinstance(value, str) and (found := _QUANTITY.fullmatch(" ".join(value.split()))):
        digits, unit = _ungrouped(found["number"]), found["unit"]
    else:
        raise ValueError(f"which is not {noun}")
    number = _finite(float(digits))
    if number < 0:
        raise ValueError("but cannot be negative")
    return abs(number), unit


def _ungrouped(digits: str) -> str:
    plain = re.sub(r"[,_\s]", "", digits)
    grouped = _THOUSANDS.fullmatch(digits)
    if _DECIMAL_COMMA.fullmatch(digits):
        decimal = digits.replace(",", ".")
        if grouped:
            raise ValueError(f"where {digits} could be {plain} or {decimal}")
        raise ValueError(f"but decimals take a point, as in {decimal}")
    if plain != digits and not grouped:
        raise ValueError(f"but {digits} is not a number")
    return plain


def _finite(number: float) -> float:
    if not math.isfinite(number):
        raise ValueError("but must be finite")
    return number


def _bits(unit: str) -> int:
    """How many bits a second one of `unit` is."""
    if unit.lower() in ("gbe", "gige"):
        return 10**9
    found = _RATE.fullmatch(unit)
    if not found:
        raise ValueError(f"but {unit!r} is not a unit of bandwidth")
    prefix, base, per = found["prefix"], found["base"], found["per"]
    scale = (1024 if found["binary"] else 1000) ** _POWERS[prefix[:1].lower()]
    if base.lower().startswith("bit"):
        return scale
    if base and not per:
        raise ValueError("which is a size, not a rate")
    # A lone b or B tells bits from bytes only if the rest shows that the writer minded the case.
    if base.lower().startswith("byte") or (base == "B" and per.islower()):
        return 8 * scale
    if base == "b" and (per == "ps" or prefix.isupper()):
        return scale
    raise ValueError("which could be bits or bytes")
