"""A script's own strategies and codecs: see docs/extending.md. Any release may change this."""

from typing import Any, TypeVar

from paceline.codecs import CODECS
from paceline.codecs.sparsifier import Selector
from paceline.coordinator.policy import Policy, Scene, Strategy
from paceline.errors import UsageError
from paceline.strategies import STRATEGIES
from paceline.strategies.base import next_whole_batch

__all__ = ["Policy", "Scene", "Selector", "Strategy", "next_whole_batch", "register"]

_Kind = TypeVar("_Kind", bound=type[Strategy] | type[Selector])
_TAKEN = {*STRATEGIES, *CODECS, "none"}


def register(kind: _Kind) -> _Kind:
    """Let `join` take this class's objects, and its `name` in a spec string."""
    if not (isinstance(kind, type) and issubclass(kind, Strategy | Selector)):
        raise UsageError(f"register takes a subclass of Strategy or of Selector, not {kind!r}.")
    name = vars(kind).get("name")
    if not isinstance(name, str) or name in _TAKEN:
        raise UsageError(f"{kind.__name__} needs a name of its own. Write name = '...' in it.")
    if "__dataclass_fields__" not in vars(kind):
        raise UsageError(f"put @dataclass(frozen=True) between @register and {kind.__name__}.")
    family: dict[str, Any] = STRATEGIES if issubclass(kind, Strategy) else CODECS
    family[name] = kind
    return kind
