"""What is read from a loop's bytecode, and how its variables and its index are set from outside."""

import sys
import weakref
from itertools import count, islice
from types import SimpleNamespace

import pytest

from paceline import UsageError
from paceline.worker.variables import finding
from paceline.worker.variables.indices import Indices


def inside(source, action, where):
    """Runs the source, whose `batches` calls `action` when it is asked for its first item."""
    results = []

    class Batches:
        def __iter__(self):
            return self

        def __next__(self):
            if results:
                raise StopIteration
            results.append(action(finding.find({}, in_batches=True)))
            return 1

    Batches.__next__ = type(Batches.__next__)(
        Batches.__next__.__code__,
        {"__name__": "paceline.test", "finding": finding},
        closure=Batches.__next__.__closure__,
    )
    if where == "function":
        source = (
            "def train():\n " + source.replace("\n", "\n ") + "\n return locals()\nout = train()"
        )
    variables = {"__name__": "script", "batches": Batches(), "Namespace": SimpleNamespace}
    exec(source, variables)
    return results[0], variables.get("out", variables)


everywhere = pytest.mark.parametrize("where", ["module", "function"])

COUNTING = """
step = tokens = 0; best, limit, rate = 9.0, 5, 1.0
for epoch in [0]:
    rate *= 0.5
    total, derived = 0.0, rate * 2
    for i, x in enumerate(batches):
        doubled = [x * 2 for _ in "a"]
        try:
            loss = doubled[0] * derived
        except KeyError:
            continue
        step += 1; tokens += x
        total += loss
        if loss < 0:
            best = loss
        if step > limit:
            break
last = i, best
"""


@everywhere
def test_the_variables_that_loops_carry(where):
    def describe(found):
        ours = [each for each in found if each.key.startswith(("script:", "train:"))]
        bound = [each for each in ours if each.get() is not finding.UNBOUND or each.name == "i"]
        return {each.name: (each.kind, each.feeds_next_batch) for each in bound}

    assert inside(COUNTING, describe, where)[0] == {
        "step": ("state", True),
        "tokens": ("state", True),
        "total": ("state", True),
        "best": ("state", False),
        "i": ("result", False),
        "rate": ("state", False),
    }


SCATTERED = """
plain, cell, state, table = 0, 0, Namespace(inner=Namespace(n=0), is_main=0), {"n": 0}
peek = lambda: cell
for x in batches:
    plain += 1
    cell += 1
    state.inner.n += 1
    table["n"] += 1
seen = plain, peek(), state.inner.n, table["n"], state.is_main
"""


@everywhere
def test_they_can_be_set_wherever_they_are(where):
    def assign(found):
        for each in found:
            if each.key.startswith(("script:", "train:")) and each.get() == 0:
                each.set(40)

    assert inside(SCATTERED, assign, where)[1]["seen"] == (41, 41, 41, 41, 0)


def test_so_can_those_that_a_helper_assigns():
    source = """
calls = 0
def outer():
    turns = 0
    def helper():
        global calls
        nonlocal turns
        calls, turns = calls + 1, turns + 1
    for x in batches:
        helper()
    return turns
turns = outer()
"""

    def assign(found):
        for each in found:
            if each.key in ("script:calls", "outer:turns"):
                each.set(40)

    variables = inside(source, assign, "module")[1]
    assert (variables["calls"], variables["turns"]) == (41, 41)


@everywhere
@pytest.mark.parametrize(
    ("use", "matters"),
    [
        ("print(f'{n} of {x}')", False),
        ("if n % 10 == 0:\n        mean = x / n\n        logger.info('%d', mean)", False),
        ("if n % 10 == 0 and x: writer.add_scalar('x', x, n)\n    optimizer.step()", False),
        ("if n % 4 == 0:\n        optimizer.step()", True),
        ("rate = n / 100\n    group['lr'] = rate", True),
        ("weight = math.log(n)\n    (loss * weight).backward()", True),
        ("if n < 3:\n        continue\n    optimizer.step()", True),
        ("optimizer.step()\n    if n == 100:\n        break", True),
        ("adjust(optimizer, n)", True),
        ("scale(loss, (w := 1 / n)).backward()", True),
        ("scale(n, loss if x else other).backward()", True),
        ("w = 1 / n if x else 1\n    (w * loss).backward()", True),
        ("print(n, 'a' if x else 'b')", False),
    ],
)
def test_logging_is_told_from_training(where, use, matters):
    source = (
        f"n = 0\nfor x in batches:\n    n += 1\n    if x: continue\n    {use}\ndone = [].clear()"
    )
    found = inside(source, lambda found: found, where)[0]
    assert [each.matters for each in found if each.name == "n"] == [matters]


RESUMING = """
def batches(indices, own, items):
    for item in items:
        indices.catch_up(own[0])
        indices.turns += 1
        yield item
        while indices.repeats:
            yield indices.again(item)
"""


def resumed(turns, items, outer=None):
    """The rest of a loop that has had so many batches."""
    exec(RESUMING, library := {"__name__": "paceline.test"})
    indices, own = Indices(), []
    indices.begin(own)
    indices.restore({"turns": turns, "outer": outer or {}})
    own.append(weakref.ref(batches := library["batches"](indices, own, items)))
    return batches


def bar(items):
    return pytest.importorskip("tqdm").tqdm(items, file=sys.stderr)


@everywhere
@pytest.mark.parametrize(
    ("loop", "expected"),
    [
        ("for i, (x, y) in enumerate(batches)", [5, 6, 7]),
        ("for i, (x, y) in enumerate(batches, 1)", [6, 7, 8]),
        ("for i, (x, y) in enumerate(bar(batches))", [5, 6, 7]),
        ("for i, (x, y) in bar(enumerate(batches))", [5, 6, 7]),
        ("for (x, y), i in zip(batches, count(100))", [105, 106, 107]),
        ("for i, (x, y) in zip(range(7), batches)", [5, 6]),
        ("for i, (x, y) in enumerate(islice(map(tuple, batches), 6))", [5]),
    ],
)
def test_an_index_goes_on(where, loop, expected):
    source = f"seen = []\n{loop}:\n    seen.append((i, x + y))"
    if where == "function":
        source = "def train():\n " + source.replace("\n", "\n ") + "\n return seen\nseen = train()"
    variables = {"bar": bar, "count": count, "islice": islice, "__name__": "script"}
    variables["batches"], tracer = resumed(5, ["ab", "cd", "ef"]), sys.gettrace()
    exec(source, variables)
    assert variables["seen"] == list(zip(expected, ["ab", "cd", "ef"], strict=False))
    assert sys.gettrace() is tracer


def passed_on(batches):
    for batch in batches:
        yield batch.upper()


def test_an_index_that_cannot_be_advanced_is_refused_if_training_depends_on_it():
    steps = []
    with pytest.raises(UsageError, match=r"`i` would start over.*step \+= 1"):
        for i, batch in enumerate(passed_on(resumed(5, "ab"))):
            if i % 4 == 3:
                steps.append(batch)


def test_but_not_if_only_logging_does(capsys):
    for i, batch in enumerate(passed_on(resumed(5, "ab"))):
        print(i, batch)
    assert capsys.readouterr().out == "0 A\n1 B\n"


@pytest.mark.parametrize("saved", [0, 5])
def test_a_range_around_next_must_be_where_it_was(saved):
    def train():
        batches = resumed(saved, "ab", {"train:step": saved})
        for step in range(2):
            last = step, next(batches)
        return last

    if saved:
        with pytest.raises(UsageError, match="`step` would start over"):
            train()
    else:
        assert train() == (1, "b")
