"""Tells from the loop's code that a script calls `run.step`, so that its first batch is like the
rest. If the code does not show that, the first batch does. It also tells whether the script may
call `run.gather`, for which every worker has to run the body."""

import dis
import linecache
import re
import sys
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FrameType, FunctionType, NoneType

from torch import nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from paceline.state.frames import variables_of

_LOADS = ("LOAD_FAST", "LOAD_NAME", "LOAD_GLOBAL", "LOAD_DEREF")


def steps_in_loop(frame: FrameType, run: object) -> tuple[bool, bool]:
    """Whether it has `run.step`, and whether it may step an optimizer itself.

    `frame` is calling `run.batches`. A function that its loop calls counts as a part of that, if
    it has the same names for the run and the optimizer.
    """
    variables = variables_of(frame)
    loaded, stepped = _names(frame.f_code, frame.f_lasti)
    for called in map(variables.get, loaded):
        if type(called) is FunctionType:
            stepped |= _names(called.__code__, None)[1]
    # A name that is not bound yet may be an optimizer's, as in a loop over several.
    kinds = [type(variables.get(name)) for name in stepped]
    own_steps = any(issubclass(kind, Optimizer | GradScaler | NoneType) for kind in kinds)
    return any(variables.get(name) is run for name in stepped), own_steps


def mentions_gather(frame: FrameType, run: object, model: nn.Module) -> bool:
    """In the file of the loop, of a function or an object that it names, or of a layer."""
    variables = variables_of(frame)
    named = map(variables.get, _names(frame.f_code, frame.f_lasti)[0])
    sources = {e if type(e) is FunctionType else type(e) for e in [*named, *model.modules()]}
    modules = {str(each.__module__) for each in sources}
    files = {
        getattr(sys.modules.get(name), "__file__", None)
        for name in modules
        if name.partition(".")[0] not in ("torch", "paceline")
    }
    names = "|".join({"run", *(name for name, value in variables.items() if value is run)})
    return any(_mentions(file, names) for file in [frame.f_code.co_filename, *files] if file)


@lru_cache(maxsize=256)
def _mentions(file: str, names: str) -> bool:
    return bool(re.search(rf"(\b|_)({names})\.gather\b", "".join(linecache.getlines(file))))


@lru_cache(maxsize=64)
def _names(code: CodeType, call: int | None) -> tuple[frozenset[str], frozenset[str]]:
    """All that are loaded, and each `name` in `name.step`, in the first loop after a `call`."""
    instructions = list(dis.get_instructions(code))
    loops = [i for i in instructions if i.opname == "FOR_ITER" and call and i.offset > call]
    if loops:
        instructions = [i for i in instructions if loops[0].offset < i.offset < loops[0].argval]
    loads = [
        (load.argval if isinstance(load.argval, str) else load.argval[-1], then)
        for load, then in pairwise(instructions)
        if load.opname.startswith(_LOADS)
    ]
    attributes = [
        (name, then) for name, then in loads if then.opname in ("LOAD_ATTR", "LOAD_METHOD")
    ]
    stepped = frozenset(name for name, then in attributes if then.argval == "step")
    for inner in [each.argval for each in instructions if isinstance(each.argval, CodeType)]:
        stepped |= _names(inner, None)[1]
    return frozenset(name for name, _ in loads), stepped
