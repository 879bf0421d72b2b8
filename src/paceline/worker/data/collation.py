"""What a script's own `collate_fn` does to a batch, and how to load a share of one in spite of it.

Most such functions treat each sample by itself, and a worker collates only its own. Some drop
samples, and a share then weighs the rows that are left. Some pad, for which see `padding`. Others
mix samples or need a certain number of them. Every worker then collates the whole batch, and cuts
its rows out of the result.
"""

import math
from collections import Counter
from collections.abc import Callable
from time import perf_counter
from typing import Any, NamedTuple

from paceline.errors import UsageError
from paceline.state import tree
from paceline.worker.data import padding as paddings
from paceline.worker.data.padding import Padding
from paceline.worker.data.rows import (
    Dimension,
    RowFinder,
    Rows,
    UnclearRows,
    copied,
    is_order,
    parse,
)

_LEAST_TRIALS, _MOST_TRIALS = 3, 24  # for mixing, which may be left to chance
_SECONDS = 0.1  # after which no more than the least are made

Collate = Callable[[list[Any]], Any]


class Collation(NamedTuple):
    counter: Dimension | None = None  # whose size is the number of samples that were kept
    whole: str = ""  # why only whole batches may be collated
    padding: Padding | None = None


def examine(samples: Any, collate: Callable[[list[Any], int], Any]) -> Collation | None:
    """From the samples of one batch, or None if too few of them are kept to tell.

    `collate` also takes a seed for all random generators.
    """

    def attempt(some: list[Any], seed: int = 0) -> Any:
        try:
            return collate(copied(some), seed)  # it may change them
        except Exception as error:
            return error

    if type(samples) is not list:  # `__getitems__` has made the batch
        return Collation()
    size, whole = len(samples), attempt(samples)
    if whole is None or isinstance(whole, Exception) or not _has_values(whole):
        return None
    cuts = sorted({cut for cut in (1, 2, 3, size // 2) if 0 < cut < size})
    parts = [part for cut in cuts for part in (samples[:cut], samples[cut:])]
    results = [attempt(part) for part in parts]
    others = [(2 * size, attempt(2 * samples)), *zip(map(len, parts), results, strict=True)]
    counter = _counter([(size, whole), *others])
    kept, counts = count(whole, samples, counter), []
    for part, result in zip(parts, results, strict=True):
        failed = isinstance(result, Exception)
        if failed and len(part) > 1 and not all_dropped(part, samples, attempt, counter):
            return Collation(counter, f"fails on {len(part)} of a batch's {size} samples")
        counts.append(None if failed else count(result, part, counter))
    for these, those in zip(counts[::2], counts[1::2], strict=True):
        if counter and these is not None and those is not None and these + those != kept:
            return Collation(counter, "keeps a number of rows that depends on the batch's size")
    if counter and _mixes(samples, attempt, kept):
        return Collation(counter, "mixes the samples of a batch")
    return Collation(counter, padding=paddings.examine(samples, attempt))


def count(batch: Any, samples: list[Any], counter: Dimension | None) -> int:
    """How many of these samples are in the batch that was made of them."""
    sizes = _sizes(batch) if counter else {}
    if counter in sizes:
        return sizes[counter]
    empty = batch is None or (bool(counter) and not _has_values(batch))
    return 0 if empty else sum(sample is not None for sample in samples)


def all_dropped(
    some: list[Any], whole: list[Any], collate: Collate, counter: Dimension | None
) -> bool:
    """For samples on which `collate` fails, as it may when it has none left."""
    if all(sample is None for sample in some):
        return True
    try:
        sizes = [_sizes(collate(copied(samples))) for samples in (whole, whole + some)]
    except Exception:
        return False
    return counter in sizes[0] and sizes[0][counter] == sizes[1].get(counter)


def rows_of(batch: Any, samples: int, collation: Collation, finder: RowFinder) -> Rows:
    """Of a whole batch that has to be cut. Raises `UsageError` if they cannot be told."""
    try:
        rows = finder.rows(batch)
        expected = _sizes(batch).get(collation.counter, 0) if collation.counter else samples
        if rows.count != expected:
            raise UnclearRows(f"its first dimension is {rows.count}, for {expected} samples")
        return rows
    except UnclearRows as unclear:
        raise UsageError(
            f"the loader's collate_fn {collation.whole}, so a worker cannot collate its share "
            f"alone. Nor can the whole batch be cut into rows: {unclear}. Return tensors that all "
            "have the rows along their first dimension, or use the strategy sync:split=false."
        ) from None


def _sizes(batch: Any) -> dict[Dimension, int]:
    root = parse(batch)
    if not (root.rebuild or root.is_array) and hasattr(batch, "__dict__"):  # a class of its own
        root = parse(vars(batch))
    sizes: dict[Dimension, int] = {}
    for node in root.walk():
        if node.is_array and not getattr(node.value, "is_nested", False):
            sizes |= {(node.name, dim): size for dim, size in enumerate(node.value.shape)}
        elif node.is_sequence:
            sizes[node.name, 0] = len(node.value)
    return sizes


def _has_values(batch: Any) -> bool:
    leaves = [node for node in parse(batch).walk() if not node.rebuild and node.value is not None]
    return any(
        0 not in node.value.shape if node.is_array else not node.is_sequence or bool(node.value)
        for node in leaves
    )


def _counter(results: list[tuple[int, Any]]) -> Dimension | None:
    """The dimension that follows the number of samples most closely, and never exceeds it.

    The results come with their numbers of samples. The second is for those of the first, twice.
    """
    found = [(samples, _sizes(batch)) for samples, batch in results]
    best, most = None, 0
    for dimension in found[0][1]:
        pairs = [(sizes[dimension], samples) for samples, sizes in found if dimension in sizes]
        sizes = [size for size, _ in pairs]
        follows = len(set(sizes)) > 1 and all(size <= samples for size, samples in pairs)
        doubles = found[1][1].get(dimension, math.inf) >= 2 * sizes[0]  # unlike a padded length
        if follows and doubles and sum(sizes) > most:
            best, most = dimension, sum(sizes)
    return best


def _mixes(samples: list[Any], attempt: Callable[[list[Any], int], Any], kept: int) -> bool:
    """Whether another sample in one place changes more rows than one, under the same seed."""
    finder, deadline = RowFinder(), perf_counter() + _SECONDS
    for trial in range(_MOST_TRIALS):
        if trial >= _LEAST_TRIALS and perf_counter() > deadline:
            break
        place = trial % len(samples)
        changed = [*samples[:place], samples[place - 1], *samples[place + 1 :]]
        try:
            these, those = (finder.rows(attempt(each, trial)) for each in (samples, changed))
        except UnclearRows:
            continue
        if these.count == those.count == kept and _changed(these, those) > 1:
            return True
    return False


def _changed(these: Rows, those: Rows) -> int:
    """How many rows differ. They may be in another order, if the function sorts them."""
    pair = these.columns(), those.columns()
    shapes = [{name: getattr(each, "shape", ()) for name, each in c.items()} for c in pair]
    if shapes[0] != shapes[1]:  # the longest sample has gone, so every row has less padding
        return 0
    names = [name for name in pair[0] if not any(is_order(each[name]) for each in pair)]
    first, second = (
        Counter(tree.digest([each[name][row] for name in names]) for row in range(these.count))
        for each in pair
    )
    return (first - second).total()
