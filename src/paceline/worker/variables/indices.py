"""Has an `enumerate` around the batches go on from the right index after a resume or a join.

Nothing can set the count of an `enumerate`, `zip` or `islice`. So once the first batch has come out
of them, they are given that batch again, as often as the run has had batches in this loop, and the
loop's variables are assigned the last result. That has to happen between two instructions of the
script, which only a debugger's trace function can do. It is set for that one moment.

A script that calls `next(batches)` may do so in several places, or in a short loop of its own, as
for accumulation. It is brought to the run's call by spare batches, which do not count.
"""

import copy
import gc
import sys
from collections.abc import Callable, Iterator, Mapping
from itertools import islice, pairwise
from types import FrameType, GeneratorType
from typing import Any

from paceline.errors import UsageError
from paceline.worker.resume.places import site_of
from paceline.worker.variables import stack
from paceline.worker.variables.bytecode import CodeLoop, Flow, Pattern, flow_of, names_in
from paceline.worker.variables.finding import Variable, named
from paceline.worker.variables.logging_only import affects_training

_LIMITS = {"range", "trange", "islice"}
_COUNTS = {"enumerate", "count", *_LIMITS}
_MOST_SPARES = 256
_FIX = (
    "Write `for i, batch in enumerate(run.batches(loader))`, or count in a variable of your own "
    "with `step += 1`. Both are restored. run.steps is right too."
)


class Indices:
    def __init__(self) -> None:
        self._loop: object = None  # over batches, that the script is in
        self.turns = 0  # the batches that this loop has yielded
        self.repeats = 0  # how often it is yet to yield its batch again
        self._copies = False  # something on the way may change a batch in place
        self._saved: Mapping[str, Any] | None = None
        self._expected: Mapping[str, Any] = {}  # by a process that has yet to take over the run
        self._spares = 0

    @property
    def open(self) -> bool:
        return self._loop is not None

    def begin(self, loop: object) -> None:
        self._loop, self.turns, self.repeats, self._saved = loop, 0, 0, None

    def end(self, loop: object) -> bool:
        """Whether that loop was the latest."""
        if is_latest := loop is self._loop:
            self._loop = None
        return is_latest

    def state(self) -> dict[str, Any]:
        outer, calls = (_outer_indices(), _calls()) if self.open else ({}, {})
        return {"turns": self.turns * self.open, "outer": outer, "calls": calls}

    def expect(self, state: Mapping[str, Any]) -> None:
        self._expected = state

    def needs_spare(self) -> bool:
        """Whether the script is at another call of `next` than the run, and may get there soon."""
        indices = self._expected.get("outer", {})
        far = any(indices.get(k, i) - i > _MOST_SPARES for k, i in _outer_indices().items())
        self._spares += 1
        return not far and self._spares <= 2 * _MOST_SPARES and bool(_misplaced(self._expected))

    def restore(self, state: Mapping[str, Any]) -> None:
        self._saved = state if self.open else None

    def catch_up(self, source: Callable[[], object]) -> None:
        """Before the first batch that counts. `source` gives the iterator that the script has."""
        if self._saved is None:
            return
        saved, self._saved = self._saved, None
        skipped, self.turns = max(0, saved["turns"] - self.turns), saved["turns"]
        if what := _misplaced(saved):
            raise _restarted(what)
        frames = list(stack.script_frames())
        if not frames:
            return
        _require_no_count_outside(frames, skipped)
        if skipped:
            self._advance(frames[0], source, skipped)

    def _advance(self, frame: FrameType, source: Callable[[], object], skipped: int) -> None:
        flow, loop = _loop_at(frame)
        target = flow.target_of(loop) if loop else None
        if not target:  # it calls `next`, or assigns to more than plain names
            # The garbage collector does not see what a running generator holds.
            running = [
                g for g in gc.get_objects() if _is_wrapper(g) and getattr(g, "gi_running", False)
            ]
            for inner in (source(), *running):
                if any(isinstance(each, enumerate | islice | zip) for each in _wrappers(inner)):
                    raise _restarted("the count of the batches")
            return

        def advance() -> None:
            if not (wrappers := _wrappers(source())):
                return
            self._copies = not all(map(_only_passes_on, wrappers))
            self.repeats = skipped
            for _ in range(skipped):
                if (item := next(wrappers[-1], self)) is self:
                    raise _restarted("the count of the batches")
            self.repeats = 0
            _assign(frame, target[0], item)

        _call_after(frame, target[1], advance)

    def again(self, batch: Any) -> Any:
        self.repeats -= 1
        return copy.deepcopy(batch) if self._copies else batch


def _loop_at(frame: FrameType) -> tuple[Flow, CodeLoop | None]:
    """The `for` that is asking for its next item."""
    flow = flow_of(frame.f_code)
    loops = flow.loops_around(number := flow.at(frame.f_lasti))
    asks = loops and loops[0].head == number and flow.operations[number].name == "FOR_ITER"
    return flow, loops[0] if asks else None


def _frames_around_next() -> list[FrameType]:
    """The script's, if it is asking for a batch by `next(batches)` and not by a `for`."""
    frames = [each for each in stack.script_frames() if not stack.is_generator(each.f_code)]
    return frames if frames and not _loop_at(frames[0])[1] else []


def of_this_turn() -> Iterator[Variable]:
    """Those that the script has set on its way to `next(batches)`, and is yet to read, such as a
    weight that it derives from its counter. Only a number is carried."""
    inner: list[Variable] = []
    for frame in _frames_around_next():
        flow = flow_of(frame.f_code)
        loops = flow.loops_around(number := flow.at(frame.f_lasti))
        names = loops[-1].assigned if loops else frame.f_code.co_varnames
        inner += [named(frame, name, "result") for name in flow.read_after(number, names)]
        if loops:
            yield from inner
            return


def _calls() -> dict[str, int]:
    """The statement at which each frame stands, up to the loop, by a name that changes when its
    function is edited. The instruction would not do, since Python specialises a frequent call."""
    found = {}
    for frame in _frames_around_next():
        flow, (name, checksum, offset) = flow_of(frame.f_code), site_of(frame)
        found[f"{name}:{checksum}"] = flow.statement_at(flow.at(offset)).first
        if flow.loops_around(flow.at(offset)):
            break
    return found


def _misplaced(run: Mapping[str, Any]) -> str | None:
    """What differs between the script's call of `next` and that in the run's state."""
    for key, index in _outer_indices().items():
        if run.get("outer", {}).get(key, index) != index:
            return f"`{key.partition(':')[2]}`"
    moved = any(run.get("calls", {}).get(key, at) != at for key, at in _calls().items())
    return "the loop's body, which calls next() in several places," if moved else None


def _outer_indices() -> dict[str, int]:
    """Those of the loops around a `next(batches)`, such as `for step in range(n)`."""
    found = {}
    for frame in _frames_around_next():
        flow = flow_of(frame.f_code)
        for loop in flow.loops_around(flow.at(frame.f_lasti)):
            for name in names_in(target[0]) if (target := flow.target_of(loop)) else ():
                if type(value := (variable := named(frame, name)).get()) is int:
                    found[variable.key] = value
    return found


def _require_no_count_outside(frames: list[FrameType], skipped: int) -> None:
    """A count around a generator of the script's own cannot be advanced."""
    spans_epochs = False
    for inner, frame in pairwise(frames):
        if not stack.is_generator(inner.f_code):
            return
        flow = flow_of(inner.f_code)
        depth = len(flow.loops_around(flow.at(inner.f_lasti)))
        spans_epochs |= depth > bool(_loop_at(inner)[1])
        flow, loop = _loop_at(frame)
        words = flow.statement_at(loop.head).words if loop else set()
        if loop and words & _COUNTS and (skipped or spans_epochs):
            target = flow.target_of(loop)
            name = names_in(target[0])[0] if target else None
            if words & _LIMITS or not name or "enumerate" not in words:
                raise _restarted("the count of the batches")
            if affects_training(flow, name, loop):
                raise _restarted(f"`{name}`")


def _wrappers(source: object) -> list[Iterator[Any]]:
    """The iterators that draw from it, innermost first."""
    chain: list[Any] = [source]
    while True:
        holders = gc.get_referrers(chain[-1])
        tuples = [each for each in holders if type(each) is tuple]  # as `zip` and `map` keep them
        holders += gc.get_referrers(*tuples) if tuples else ()
        outer = [each for each in holders if _is_wrapper(each) and each not in chain]
        if not outer:
            return chain[1:]
        chain.append(outer[0])


def _is_wrapper(value: object) -> bool:
    if type(value) is GeneratorType:
        return stack.passes_on(value.gi_code)
    return type(value) in (enumerate, zip, islice, map, filter)


def _only_passes_on(wrapper: object) -> bool:
    if isinstance(wrapper, GeneratorType):
        return "/tqdm/" in wrapper.gi_code.co_filename
    return isinstance(wrapper, enumerate | zip | islice)


def _assign(frame: FrameType, pattern: Pattern, value: Any) -> None:
    if isinstance(pattern, str):
        stack.write(frame, pattern, value)
    else:
        for part, item in zip(pattern, value, strict=True):
            _assign(frame, part, item)


def _call_after(frame: FrameType, offset: int, action: Callable[[], None]) -> None:
    """Once, when the frame has run the instruction at that offset."""
    tracer, own_tracer, opcodes = sys.gettrace(), frame.f_trace, frame.f_trace_opcodes

    def trace(frame: FrameType, event: str, argument: object) -> Any:
        if event in ("opcode", "line") and frame.f_lasti <= offset:
            return trace
        frame.f_trace, frame.f_trace_opcodes = own_tracer, opcodes
        sys.settrace(tracer)
        if event in ("opcode", "line"):
            action()
        return own_tracer

    frame.f_trace, frame.f_trace_opcodes = trace, True
    sys.settrace(lambda *_: None)


def _restarted(what: str) -> UsageError:
    return UsageError(
        f"the run has been resumed or joined in the middle of a loop, and {what} would start "
        f"over, since paceline cannot advance the iterator that it comes from. {_FIX}"
    )
