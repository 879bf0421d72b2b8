"""Reads a function's bytecode for the variables that its loops carry from one turn to the next.

It relies only on the names of instructions and on their jumps, which Python 3.11 to 3.14 share.
"""

import dis
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from types import CodeType
from typing import Any, NamedTuple

_READS = ("LOAD_FAST", "LOAD_NAME", "LOAD_GLOBAL", "LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM")
WRITES = ("STORE_FAST", "STORE_NAME", "STORE_GLOBAL", "STORE_DEREF")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_NO_RETURN = ("JUMP_FORWARD", "JUMP_BACKWARD", "RETURN_VALUE", "RETURN_CONST", "RAISE", "RERAISE")
_ENDINGS = ("STORE_", "POP_TOP", "POP_JUMP", "JUMP_", "RETURN_", "RAISE", "YIELD_", "FOR_ITER")
_JUMPS = frozenset(dis.hasjrel)

Pattern = str | list["Pattern"]
"""The target of a `for`, such as ["i", ["x", "y"]]."""


class Instruction(NamedTuple):
    offset: int
    name: str
    argument: Any


@dataclass
class Statement:
    """A run of operations up to an assignment, a jump or a call whose result is not used."""

    first: int
    last: int = 0
    reads: set[str] = field(default_factory=set)
    writes: set[str] = field(default_factory=set)
    words: set[str] = field(default_factory=set)  # the variables and attributes that it reads


@dataclass(frozen=True)
class CodeLoop:
    head: int
    body: frozenset[int]  # operations, with the head
    assigned: frozenset[str]
    carried: frozenset[str]  # of those, the ones that a turn may read before it assigns them
    lasting: frozenset[str]  # the ones whose value may be read later, although another turn follows
    results: frozenset[str]  # the ones whose value may be read later, if the loop ends here


class Flow:
    """The operations of one code object, by number, and the jumps between them."""

    def __init__(self, code: CodeType) -> None:
        self.code = code
        self.operations: list[Instruction] = []
        jumps: dict[int, int] = {}
        for each in dis.get_instructions(code):
            if each.opcode in _JUMPS:
                jumps[len(self.operations)] = each.argval
            self.operations += _split(each)
        self._offsets = [each.offset for each in self.operations]
        self.next: list[list[int]] = []  # unless there is an exception
        for number, (_, name, _) in enumerate(self.operations):
            goes_on = not name.startswith(_NO_RETURN) and number + 1 < len(self.operations)
            targets = [bisect_left(self._offsets, jumps[number])] if number in jumps else []
            self.next.append([number + 1] * goes_on + targets)
        self._after = [list(targets) for targets in self.next]
        for entry in dis.Bytecode(code).exception_entries:  # type: ignore[attr-defined]
            start, end, handler = (bisect_left(self._offsets, at) for at in entry[:3])
            for number in range(start, end):
                self._after[number].append(handler)
        self._before: list[list[int]] = [[] for _ in self.operations]
        for number, targets in enumerate(self._after):
            for target in targets:
                self._before[target].append(number)
        self._loops: dict[int, list[CodeLoop]] = {}

    def at(self, offset: int) -> int:
        """The operation at which a frame stands, from its `f_lasti`."""
        return bisect_right(self._offsets, offset) - 1

    def loops_around(self, number: int) -> list[CodeLoop]:
        """Innermost first."""
        if number not in self._loops:
            loops: list[CodeLoop] = []
            region = set(range(len(self.operations)))
            while number in region and (body := self._cycle_through(number, region)):
                entries = [n for n in body if not body.issuperset(self._before[n])]
                loops.insert(0, self._loop(min(entries or body), body))
                region = body - {loops[0].head}
            self._loops[number] = loops
        return self._loops[number]

    def target_of(self, loop: CodeLoop) -> tuple[Pattern, int] | None:
        """For a `for` whose target has only plain names. Also gives the offset of its last part."""
        if self.operations[loop.head].name != "FOR_ITER":
            return None
        rest, offsets = iter(self.operations[loop.head + 1 :]), []

        def parse() -> Pattern:
            offset, name, argument = next(rest)
            offsets.append(offset)
            if name == "UNPACK_SEQUENCE":
                return [parse() for _ in range(argument)]
            if name.startswith(WRITES):
                return str(argument)
            raise ValueError(name)

        try:
            pattern = parse()
        except ValueError:
            return None
        return None if next(rest).offset == offsets[-1] else (pattern, offsets[-1])

    @cached_property
    def statements(self) -> list[Statement]:
        found, ended = [Statement(0)], False
        for number, (_, name, argument) in enumerate(self.operations):
            unpacks = self.operations[number - 1].name.startswith(WRITES) and name.startswith(
                (*WRITES, "UNPACK_")
            )
            if ended and not unpacks:
                found.append(Statement(number))
            statement = found[-1]
            # After `:=` the value is still in use.
            goes_on = name.startswith(WRITES) and self.operations[number - 1].name == "COPY"
            statement.last, ended = number, name.startswith(_ENDINGS) and not goes_on
            if name.startswith(_READS):
                statement.reads.add(argument)
            if name.startswith(WRITES):
                statement.writes.add(argument)
            if name.startswith((*_READS, *_ATTRIBUTES)):
                statement.words.add(argument)
        return found

    def read_after(self, number: int, names: Iterable[str]) -> list[str]:
        """Those whose present value may yet be read."""
        everything = range(len(self.operations))
        return sorted(name for name in names if self._is_read(name, [number], everything))

    def statement_at(self, number: int) -> Statement:
        return next(each for each in self.statements if each.last >= number)

    @cached_property
    def read_by_inner_functions(self) -> frozenset[str]:
        inner = [each for each in self.code.co_consts if isinstance(each, CodeType)]
        return frozenset().union(*(_outer_names(each, "LOAD") for each in inner))

    def _cycle_through(self, number: int, region: set[int]) -> set[int]:
        later = reach(self._after[number], self._after.__getitem__, region)
        return later & reach(self._before[number], self._before.__getitem__, region)

    def _loop(self, head: int, body: set[int]) -> CodeLoop:
        writes = [self.operations[n] for n in body if self.operations[n].name.startswith(WRITES)]
        assigned = frozenset(each.argument for each in writes)
        everything = range(len(self.operations))
        turn = [n for n in self.next[head] if n in body]
        turn = turn if self.operations[head].name == "FOR_ITER" else [head]

        def live(starts: list[int], region: Collection[int]) -> frozenset[str]:
            return frozenset(name for name in assigned if self._is_read(name, starts, region))

        results = live([head], everything) | (assigned & self.read_by_inner_functions)
        return CodeLoop(
            head, frozenset(body), assigned, live(turn, body), live(turn, everything), results
        )

    def _is_read(self, name: str, starts: list[int], region: Collection[int]) -> bool:
        """On some way from there, before it is assigned."""

        def does(number: int, kinds: tuple[str, ...]) -> bool:
            operation = self.operations[number]
            return operation.name.startswith(kinds) and operation.argument == name

        ahead = reach(starts, lambda n: () if does(n, WRITES) else self._after[n], region)
        return any(does(number, _READS) for number in ahead)


@lru_cache(maxsize=256)
def flow_of(code: CodeType) -> Flow:
    return Flow(code)


@lru_cache(maxsize=4096)
def assigned_outside(code: CodeType) -> frozenset[str]:
    """The names that a function, or one inside it, assigns as `global` or `nonlocal`."""
    return _outer_names(code, "STORE")


def names_in(pattern: Pattern) -> list[str]:
    return [pattern] if isinstance(pattern, str) else [n for p in pattern for n in names_in(p)]


def reach(
    starts: Iterable[int], onward: Callable[[int], Iterable[int]], region: Collection[int]
) -> set[int]:
    seen, open_ = set(), list(starts)
    while open_:
        if (number := open_.pop()) not in seen and number in region:
            seen.add(number)
            open_ += onward(number)
    return seen


def _outer_names(code: CodeType, action: str) -> frozenset[str]:
    kinds = f"{action}_GLOBAL", f"{action}_DEREF"
    names = {each.argval for each in dis.get_instructions(code) if each.opname in kinds}
    inner = [each for each in code.co_consts if isinstance(each, CodeType)]
    names = names.union(*(_outer_names(each, action) for each in inner))
    return frozenset(names.difference(code.co_cellvars))


def _split(instruction: dis.Instruction) -> Iterator[Instruction]:
    """From Python 3.13 on, one instruction may load or store two variables."""
    offset, name, argument = instruction.offset, instruction.opname, instruction.argval
    if name.count("_FAST") == 2:
        yield Instruction(offset, name.partition("_")[0] + "_FAST", argument[0])
        yield Instruction(offset, "LOAD_FAST" if "_LOAD" in name else "STORE_FAST", argument[1])
    elif name != "EXTENDED_ARG":
        yield Instruction(offset, name, argument)
