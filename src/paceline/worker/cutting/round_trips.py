"""Finds values that leave torch through `item`, `tolist` or NumPy, and come back into the loss.

A tape has such a value as a constant, just like one from a schedule. But over several turns it
follows what has left, or some statistic of that. Once one fits, the tape gets an operation that
computes the constant, and a replay then shows whether rows meet in it.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import permutations, product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from paceline.worker.cutting.tape import (
    Exit,
    Level,
    NumberArgument,
    Operation,
    Storage,
    Tape,
    TensorView,
)

_TURNS = 5
_MOST_EXITS = 8
_MOST_CONSTANTS = 8  # that vary, for which a formula is looked for
_TOLERANCE = 1e-4  # as a part of how much the constant varies
_ARITHMETIC = frozenset(
    ["add", "sub", "rsub", "mul", "div", "pow", "lerp", "clamp", "clamp_min", "clamp_max"]
) | {"gt", "ge", "lt", "le", "full", "full_like", "fill", "masked_fill", "scalar_tensor"}

Function = Callable[..., Tensor]
Site = tuple[str, str, int]
"""A line, what happens there, and how often that has happened before in the turn."""

_STATISTICS: list[Function] = [
    torch.sum,
    torch.mean,
    torch.amax,
    torch.amin,
    torch.var,
    partial(torch.var, correction=0),
    lambda x, dim: torch.quantile(x, 0.5, dim),
    lambda x, dim: x.square().sum(dim),
    lambda x, dim: x.square().mean(dim),
    lambda x, dim: x.abs().mean(dim),
    lambda x, dim: x.abs().amax(dim),
    lambda x, dim: (x > 0).sum(dim).double(),
]
_NORMALISATIONS: list[Function] = [
    lambda x: x - x.mean(),
    lambda x: x - x.mean(0),
    lambda x: x / x.mean(),
    lambda x: x / x.sum(),
]
_SCALINGS: list[Function] = [
    lambda x: x / x.abs().max(),
    lambda x: x / x.std(),
    lambda x: x / x.std(correction=0),
    lambda x: (x - x.min()) / (x.max() - x.min()),
]
_OF_A_SIZE: list[Function] = [
    lambda x, size: x.argsort()[:size].double(),
    lambda x, size: x.argsort()[-size:].double(),
    lambda x, size: x.argsort(descending=True)[:size].double(),
    lambda x, size: _tally(x, size),
    lambda x, size: _tally(x, size) + 1,
]
_QUANTILES = [0.01, *[step / 20 for step in range(1, 20)], 0.99]
_POWERS = list(product((1, -1, 0.5, -0.5), (0, 1, -1)))  # of a statistic, and of the rows


class _Constant(NamedTuple):
    values: Tensor
    place: int  # among the tape's operations
    view: TensorView | None  # unless it is a Python number


class _Formula(NamedTuple):
    """`slope * (function(*sources) * rows**by_rows) ** power + offset`"""

    sources: tuple[Site, ...]
    function: Function
    power: float = 1
    by_rows: int = 0
    slope: float = 1.0
    offset: float = 0.0

    def computed(self, rows: int, like: Tensor, *sources: Tensor) -> Tensor:
        size = [like.numel()] if self.function in _OF_A_SIZE else []
        values = self.function(*[each.to("cpu", torch.float64) for each in sources], *size)
        values = self.slope * (values * rows**self.by_rows) ** self.power + self.offset
        values = (values if like.is_floating_point() else values.round()).reshape(like.shape)
        return values.where(values.isfinite(), like.to(values)).to(like)


class _Turn(NamedTuple):
    rows: int
    constants: dict[Site, Tensor]
    sources: dict[Site, Tensor]


class RoundTrips:
    def __init__(self) -> None:
        self.wants_a_turn = False  # to be recorded
        self._turns: deque[_Turn] = deque(maxlen=_TURNS)
        self._formulas: dict[Site, _Formula] = {}
        self._tape: int | None = None  # the identity of the latest, while its turn lasts

    def end_turn(self) -> None:
        self.wants_a_turn &= self._tape is not None
        self._tape = None

    def linked(self, tape: Tape, counts: set[float]) -> list[Operation] | None:
        """The tape's operations with those that compute its constants, if any are known.

        `counts` are the numbers that the piece's weight accounts for.
        """
        exits = dict(_exits(tape))
        if not (tape.exits or tape.entries):
            return None
        constants = dict(_constants(tape, counts))
        if self._tape != id(tape):
            self._tape = id(tape)
            values = {site: each.values for site, each in constants.items()}
            self._learn(_Turn(tape.rows, values, {s: each.values for s, each in exits.items()}))
        operations, added = list(tape.operations), []
        for site, formula in self._formulas.items():
            own = [exits.get(each) or _as_exit(constants.get(each)) for each in formula.sources]
            if (constant := constants.get(site)) and (sources := [*filter(None, own)]) == own:
                added.append(_link(operations, constant, formula, sources, tape.rows))
        for place, operation in sorted(added, key=lambda each: -each[0]):
            operations.insert(place, operation)
        return operations if added else None

    def _learn(self, turn: _Turn) -> None:
        turns = self._turns
        if turns and turn.sources.keys() - turns[-1].sources.keys() and not self.wants_a_turn:
            turns.clear()
        turns.append(turn)
        varying = [site for site in turn.constants if _varies(site, turns)][:_MOST_CONSTANTS]
        counted = any(not each.frac().any() for each in turn.sources.values())
        least = _TURNS if varying else (2 + counted) * bool(turn.constants)  # a count may repeat
        self.wants_a_turn = len(turns) < least
        for site in varying if len(turns) == _TURNS else ():
            if site not in self._formulas and (formula := _formula_for(site, turns)):
                self._formulas[site] = formula


def _exits(tape: Tape) -> Iterator[tuple[Site, Exit]]:
    seen: Counter[str] = Counter()
    for each in [each for each in tape.exits if each.values.numel()][:_MOST_EXITS]:
        yield (each.line, "exit", seen[each.line]), each
        seen[each.line] += 1


def _constants(tape: Tape, counts: set[float]) -> Iterator[tuple[Site, _Constant]]:
    """Those that may have come from Python's arithmetic on the batch."""
    seen: Counter[tuple[str, str]] = Counter()
    found = [(each.line, "tensor", _Constant(*each[:2], each.view)) for each in tape.entries]
    sizes = {size for view, _ in tape.inputs for size in view.shape}
    first = tape.exits[0].place if tape.exits else len(tape.operations)
    for place, operation in enumerate(tape.operations[first:], first):
        if not operation.backward and operation.name.rstrip("_") in _ARITHMETIC:
            for number in filter(_is_number, [*operation.args, *operation.kwargs.values()]):
                values = torch.tensor(number, dtype=torch.float64, device="cpu")
                found.append((operation.line, operation.name, _Constant(values, place, None)))
    for line, name, constant in found:
        number = float(constant.values) if constant.values.numel() == 1 else None
        if number not in counts and (number not in sizes or number < 2 or constant.view):
            yield (line, name, seen[line, name]), constant
        seen[line, name] += 1


def _is_number(value: object) -> bool:
    return type(value) in (int, float)


def _varies(site: Site, turns: Sequence[_Turn]) -> bool:
    """Other than with the number of rows."""
    seen = [(turn.constants[site], turn.rows) for turn in turns if site in turn.constants]
    (first, rows), *others = seen
    return not any(
        all(
            each.shape == first.shape and torch.allclose(each, first * (n / rows) ** power, 1e-9, 0)
            for each, n in others
        )
        for power in (0, 1, -1)
    )


def _formula_for(site: Site, turns: Sequence[_Turn]) -> _Formula | None:
    turns = [turn for turn in turns if site in turn.constants]
    constants = [turn.constants[site] for turn in turns]
    wanted = torch.cat([each.flatten() for each in constants])
    powers, known = wanted.new_tensor(_POWERS), [turn.sources | turn.constants for turn in turns]
    for formula in _candidates(site, turns) if len(turns) >= _TURNS - 1 else ():
        with suppress(RuntimeError, IndexError):  # the shapes do not fit
            values = [
                formula.computed(
                    turn.rows, like * torch.nan, *[each[s] for s in formula.sources]
                ).flatten()
                for turn, like, each in zip(turns, constants, known, strict=True)
            ]
            by_turn = [(torch.full_like(v, t.rows), v) for t, v in zip(turns, values, strict=True)]
            rows, plain = map(torch.cat, zip(*by_turn, strict=True))
            if line := _best_line((plain * rows ** powers[:, 1:]) ** powers[:, :1], wanted):
                return _Formula(*formula[:2], *_POWERS[line[0]], *line[1:])
    return None


def _candidates(site: Site, turns: Sequence[_Turn]) -> Iterator[_Formula]:
    sources = {s: v for s, v in turns[-1].sources.items() if all(s in t.sources for t in turns)}
    single = [source for source, values in sources.items() if values.numel() == 1]
    for source, values in sources.items():
        yield _Formula((source,), torch.clone)
        if source in single:
            continue
        for statistic in _STATISTICS:
            yield _Formula((source,), partial(_over_all, statistic))
            yield _Formula((source,), partial(statistic, dim=0))
        yield from (_Formula((source,), each) for each in [*_NORMALISATIONS, *_SCALINGS])
        if values.ndim == 1:
            yield from (_Formula((source,), partial(torch.quantile, q=q)) for q in _QUANTILES)
        if turns[-1].constants[site].ndim == 1:
            yield from (_Formula((source,), each) for each in _OF_A_SIZE)
    for pair in permutations(single, 2):
        yield _Formula(pair, torch.div)
    # Whatever it was made from, one that always has the same mean or sum has been normalised.
    if (own := turns[-1].constants[site]).shape[:1] == (turns[-1].rows,) and own.frac().any():
        yield from (_Formula((site,), each) for each in _NORMALISATIONS)


def _over_all(statistic: Function, values: Tensor) -> Tensor:
    return statistic(values.flatten(), dim=0)


def _tally(labels: Tensor, classes: int) -> Tensor:
    kept = labels[(labels >= 0) & (labels < classes)]
    return kept.long().bincount(minlength=classes).double()


def _best_line(x: Tensor, y: Tensor) -> tuple[int, float, float] | None:
    """The row of `x` that `y` follows, with the slope and the offset. Where `x` is not finite, the
    script has had to make an exception."""
    known = x.isfinite() & y.isfinite()
    x, y, points = x.where(known, 0), y.where(known, 0), known.sum(1, keepdim=True)
    middle, level = x.sum(1, keepdim=True) / points, y.sum(1, keepdim=True) / points
    across, up = (x - middle) * known, (y - level) * known
    slopes = (across * up).sum(1, keepdim=True) / across.square().sum(1, keepdim=True)
    errors = ((up - slopes * across).norm(dim=1) / up.norm(dim=1)).nan_to_num(1, 1)
    row = int(errors.argmin())
    enough = points[row] >= _TURNS - 1 and len(y[row][known[row]].float().unique()) > 2
    if errors[row] < _TOLERANCE and enough:
        return row, float(slopes[row]), float(level[row] - slopes[row] * middle[row])
    return None


def _as_exit(constant: _Constant | None) -> Exit | None:
    return Exit(*constant[:2], constant.view, "") if constant and constant.view else None


def _link(
    operations: list[Operation],
    constant: _Constant,
    formula: _Formula,
    sources: list[Exit],
    rows: int,
) -> tuple[int, Operation]:
    """Makes the operations read the constant from a new one. Returns that, and where it belongs."""
    view, like = constant.view, constant.values
    if view:
        like = like.to(view.storage.external.device if view.storage.external else "cpu", view.dtype)
    else:
        view = TensorView(Storage(Level.BATCH, True), torch.float64, torch.Size(), (), 0)
        for place, operation in enumerate(operations[constant.place :], constant.place):
            if place == constant.place or operation.backward:
                operations[place] = _reading(operation, float(like), view)
    views = [each.view for each in sources]
    function: Any = partial(formula.computed, rows, like)
    line = sources[-1].line or operations[min(constant.place, len(operations) - 1)].line
    made = Operation(function, "Python or NumPy", [*views], {}, views, [view], [], -1, line, False)
    return max(each.place for each in sources), made


def _reading(operation: Operation, number: float, view: TensorView) -> Operation:
    def linked(value: Any) -> Any:
        return NumberArgument(view) if _is_number(value) and value == number else value

    if operation.name.rstrip("_") not in _ARITHMETIC:
        return operation
    args = [*map(linked, operation.args)]
    kwargs = {key: linked(value) for key, value in operation.kwargs.items()}
    if not any(isinstance(each, NumberArgument) for each in [*args, *kwargs.values()]):
        return operation
    return replace(operation, args=args, kwargs=kwargs, reads=[*operation.reads, view])
