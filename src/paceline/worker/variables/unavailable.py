"""Takes the place of a value that paceline cannot supply, and refuses any use of it.

Bytecode shows only that a variable *may* be read before it is assigned. With this, a script that
does assign it first goes on, and one that reads it gets an error at that very line.
"""

from typing import Any, NoReturn

from paceline.errors import UsageError

_OPERATORS = [
    "add",
    "sub",
    "mul",
    "matmul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "and",
    "or",
    "xor",
]
_USES = [
    "bool",
    "call",
    "contains",
    "float",
    "ge",
    "getitem",
    "gt",
    "index",
    "int",
    "invert",
    "iter",
    "le",
    "len",
    "lt",
    "neg",
    "setitem",
]


class Unavailable:
    def __init__(self, why: str) -> None:
        self.__dict__["why"] = why

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):  # a library asks whether it has some protocol
            raise AttributeError(name)
        self._refuse()

    @classmethod
    def __torch_function__(cls, _: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        items = [*args, *(kwargs or {}).values()]
        while not isinstance(item := items.pop(), cls):
            items += item if isinstance(item, list | tuple) else ()
        item._refuse()

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise UsageError(self.why)


for _use in [*_USES, *_OPERATORS, *(f"r{name}" for name in _OPERATORS), "array", "setattr"]:
    setattr(Unavailable, f"__{_use}__", Unavailable._refuse)
