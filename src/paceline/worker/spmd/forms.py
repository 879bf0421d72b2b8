"""Tells from the loop's code that a script calls `run.step`, so that its first batch is like the
rest. If the code does not show that, the first batch does."""

import dis
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FrameType

from torch.amp import GradScaler
from torch.optim import Optimizer


def calls_only_run_step(frame: FrameType, run: object) -> bool:
    variables = frame.f_globals | frame.f_locals
    steppers = [variables.get(name) for name in _stepped_names(frame.f_code)]
    own_steps = any(isinstance(each, Optimizer | GradScaler) for each in steppers)
    return any(each is run for each in steppers) and not own_steps


@lru_cache(maxsize=64)
def _stepped_names(code: CodeType) -> set[str]:
    """Each `name` in `name.step`."""
    return {
        load.argval if isinstance(load.argval, str) else load.argval[-1]
        for load, attribute in pairwise(dis.get_instructions(code))
        if attribute.opname in ("LOAD_ATTR", "LOAD_METHOD")
        and attribute.argval == "step"
        and load.opname.startswith(("LOAD_FAST", "LOAD_NAME", "LOAD_GLOBAL", "LOAD_DEREF"))
    }
