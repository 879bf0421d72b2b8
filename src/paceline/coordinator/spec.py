"""Spec strings, `name:key=value,...`, and the settings objects that they stand for."""

import dataclasses
import difflib
import inspect
import math
import numbers
import re
import types
import typing
from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypeVar

from paceline.errors import UsageError

T = TypeVar("T")

_INEXACT = 2**53  # from here on, a float does not hold every whole number
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def parse(text: str, family: Mapping[str, type[T]], noun: str) -> T:
    """Build the member of `family` (dataclasses by name) that `text` describes."""
    name, _, rest = (part.strip() for part in text.partition(":"))
    kind: Any = find(name, family, noun)
    hints = typing.get_type_hints(kind)
    known = [field.name for field in dataclasses.fields(kind)]
    options: dict[str, Any] = {}
    for item in filter(str.strip, rest.split(",")):
        key, equals, value = (part.strip() for part in item.partition("="))
        key = key.replace("-", "_")
        if not equals:
            raise UsageError(f"{item.strip()!r} in {text!r} has no value. Write {key}=VALUE.")
        if key not in known:
            raise UsageError(f"{name} has no option {key!r}. {suggest(key, known)}")
        if key in options:
            raise UsageError(f"{text!r} sets {key} twice. Keep one.")
        options[key] = _convert(value, hints[key], f"{name}:{key}")
    return typing.cast(T, kind(**options))


def resolve(value: object, family: Mapping[str, type[T]], noun: str, example: str) -> T:
    """From a spec string or an object. Not from a subclass's, which its name would pass off."""
    if isinstance(value, str):
        return parse(value, family, noun)
    if type(value) in family.values():
        return typing.cast(T, value)
    raise UsageError(f"{value!r} is not a {noun}. Pass a string or an object, such as {example}.")


def find(name: str, family: Mapping[str, type[T]], noun: str) -> type[T]:
    if name not in family:
        raise UsageError(f"there is no {noun} {name!r}. {suggest(name, family)}")
    return family[name]


def describe(kind: Any) -> list[tuple[str, str]]:
    """Each option with its default, and what the `Args` of the docstrings say of it."""
    documents = "\n".join(inspect.cleandoc(base.__doc__ or "") for base in kind.__mro__[::-1])
    meanings = dict(re.findall(r"^    (\w+): (.*(?:\n        .*)*)", documents, re.MULTILINE))
    for name, hint in typing.get_type_hints(kind).items():
        for each in _alternatives(hint):
            if name in meanings and typing.get_origin(each) is Literal:
                meanings[name] += f" ({', '.join(typing.get_args(each))})"
    return [
        (
            f"{field.name}={'...' if field.default is None else str(field.default).lower()}",
            " ".join(meanings.get(field.name, "").split()),
        )
        for field in sorted(
            dataclasses.fields(kind), key=lambda f: f.name not in kind.__annotations__
        )
    ]


def render(name: str, settings: Any) -> str:
    """The shortest spec string for a settings object."""
    options = []
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name)
        if value != field.default:
            plain = isinstance(value, str | int | float)
            text = value if isinstance(value, str) else str(value).lower()
            options.append(f"{field.name}={text if plain else 'custom'}")
    return f"{name}:{','.join(options)}" if options else name


def check_fields(name: str, settings: Any) -> None:
    """Refuse a settings object whose fields are not of their declared types.

    A number of another class, such as numpy's, becomes Python's own: no message can hold it.
    """
    for key, hint in typing.get_type_hints(type(settings)).items():
        if typing.get_origin(hint) is typing.ClassVar:
            continue
        value = getattr(settings, key)
        if isinstance(value, numbers.Real) and type(value) not in (bool, int, float):
            value = int(value) if isinstance(value, numbers.Integral) else float(value)
            object.__setattr__(settings, key, value)
        if not _fits(value, hint):
            raise UsageError(f"{name}:{key} is {value!r}, but must be {_expected(hint)}.")


def require_at_least(name: str, settings: Any, **limits: float) -> None:
    """Refuse a field that is set, and below its limit."""
    for key, least in limits.items():
        value = getattr(settings, key)
        if value is not None and not least <= value < math.inf:
            raise UsageError(f"{name}:{key} is {value}, but must be at least {least}.")


def require_fraction(name: str, settings: Any, *keys: str) -> None:
    for key in keys:
        if not 0 <= (value := getattr(settings, key)) < 1:
            raise UsageError(f"{name}:{key} is {value}, but must be at least 0 and below 1.")


def suggest(word: str, choices: Iterable[str]) -> str:
    choices = list(choices)
    close = difflib.get_close_matches(word.lower(), choices, n=1)
    guess = f"Did you mean {close[0]!r}? " if close else ""
    return f"{guess}The choices are {', '.join(choices)}."


def _alternatives(hint: Any) -> tuple[Any, ...]:
    union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    return typing.get_args(hint) if union else (hint,)


def _convert(text: str, hint: Any, where: str) -> Any:
    for kind in _alternatives(hint):
        if typing.get_origin(kind) is Literal and text in typing.get_args(kind):
            return text
        if kind is str and text:
            return text
        if kind is bool and text.lower() in _BOOLEANS:
            return _BOOLEANS[text.lower()]
        if kind in (int, float):
            try:
                number = float(text)
            except ValueError:
                continue
            if number.is_integer() and abs(number) < _INEXACT:
                return int(number)
            if math.isfinite(number) and kind is float:
                return number
            if number.is_integer() and float not in _alternatives(hint):
                raise UsageError(f"{where} is {text!r}, but must be below 2**53 in size.")
    raise UsageError(f"{where} is {text!r}, but must be {_expected(hint)}.")


def _fits(value: Any, hint: Any) -> bool:
    for kind in _alternatives(hint):
        if typing.get_origin(kind) is Literal:
            fits = isinstance(value, str) and value in typing.get_args(kind)
        elif kind in (int, float):
            fits = isinstance(value, int | kind) and not isinstance(value, bool)
        else:
            fits = isinstance(value, typing.get_origin(kind) or kind)
        if fits:
            return True
    return False


def _expected(hint: Any) -> str:
    words = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
    return " or ".join(
        words.get(kind) or f"one of {', '.join(typing.get_args(kind))}"
        for kind in _alternatives(hint)
        if kind in words or typing.get_origin(kind) is Literal
    )
