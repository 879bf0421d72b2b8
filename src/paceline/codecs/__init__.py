"""Codecs by name. A new one is a file here, a row below, and a row in the codec tests."""

from paceline.codecs.base import Codec
from paceline.core import spec
from paceline.errors import UsageError

_KINDS: tuple[type[Codec], ...] = ()
CODECS = {kind.name: kind for kind in _KINDS}


def as_codec(value: str | None) -> Codec | None:
    if value is None or value == "none":
        return None
    if not isinstance(value, str):
        raise UsageError(f"compress= is {value!r}. Pass a string such as 'top-k:ratio=0.01'.")
    return spec.parse(value, CODECS, "codec")
