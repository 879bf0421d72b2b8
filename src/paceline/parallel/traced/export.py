"""One trace of a model, on tensors without memory, with its layers marked."""

import copy
import dataclasses
import io
import logging
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr
from functools import lru_cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.distributed.pipelining import pipe_split
from torch.export import Dim, ExportedProgram
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, GuardOnDataDependentSymNode
from torch.nn.utils.parametrize import is_parametrized

from paceline.errors import UsageError
from paceline.parallel.traced.effects import Effects, Untraceable, state_of
from paceline.parallel.undoing import undone
from paceline.state import randomness
from paceline.state.absent import unveiled
from paceline.torch_internals import pytree

FIX = "Or make the model an nn.Sequential of its blocks, which is split without a trace."
ROOT = "model."  # of the paths in a trace

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_TRACED = (Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)
_PLAIN = (type(None), int, float, complex, str, bytes, torch.dtype, torch.device)

Rebuild = Callable[[Iterator[Any]], Any]


@dataclasses.dataclass(frozen=True)
class Exported:
    program: ExportedProgram  # from a flat tuple of tensors to another
    calls: list[str]  # the layers. A marker stands before and after each
    rebuild: Callable[[list[Any]], Any]  # the model's output, from the program's
    fits: Callable[[list[int]], bool]  # whether it is right for inputs with these sizes, in a row


def export(
    model: nn.Module,
    tensors: list[Tensor],
    free: list[list[int]],
    arguments: Callable[[Iterator[Tensor]], Any],
) -> Exported:
    """`free` has each tensor's dims that may vary, and `arguments` makes (args, kwargs) of them."""
    calls: list[str] = []
    rebuilds: list[Rebuild] = []
    real = state_of(model)

    class Flat(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, given: tuple[Tensor, ...]) -> tuple[Any, ...]:
            args, kwargs = arguments(iter(given))
            leaves: list[Any] = []
            with Effects(model, real) as effects:
                rebuilds.append(_taken_apart(self.model(*args, **kwargs), leaves))
            effects.check(leaves)
            return tuple(leaves)

    shapes = (tuple(dict.fromkeys(dims, Dim.AUTO) for dims in free),)
    try:
        with (
            unveiled(model),
            randomness.preserved(),
            undone(model),
            _marked(model, calls),
            _quiet(),
            torch.enable_grad(),
        ):
            program = torch.export.export(
                Flat(), (tuple(tensors),), dynamic_shapes=shapes, strict=False
            )
    except Exception as error:
        raise UsageError(
            f"the model cannot be traced for a pipeline: {_why(error)} {FIX}"
        ) from error
    return Exported(program, calls, lambda values: rebuilds[0](iter(values)), _guards(program))


def _why(error: Exception) -> str:
    if isinstance(error, Untraceable):
        return str(error)
    libraries = str(Path(torch.__file__).parent), str(Path(__file__).parent), "<"
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(libraries)]
    place = f" at {own[-1].filename}:{own[-1].lineno} (`{own[-1].line}`)" if own else ""
    if isinstance(error, GuardOnDataDependentSymNode):
        if any(frame.filename.endswith("batchnorm.py") for frame in frames):
            return f"the BatchNorm{place} has momentum=None. Give it a number."
        return f"what it does{place} depends on the values in a tensor. Use torch.where or a mask."
    first = str(error).strip().partition("\n")[0].rstrip(".")
    return f"it raises {type(error).__name__}{place}: {first}. Rewrite that line."


def _guards(program: ExportedProgram) -> Callable[[list[int]], bool]:
    """`range_constraints` would not do: it lacks conditions such as that a length is even."""
    names = set(program.graph_signature.user_inputs)
    inputs = [node for node in program.graph.find_nodes(op="placeholder") if node.name in names]
    sizes = [size for node in inputs for size in node.meta["val"].shape]
    symbols = [size for size in sizes if isinstance(size, torch.SymInt)]
    if not symbols:
        return lambda given: given == sizes
    text = symbols[0].node.shape_env.produce_guards_expression(sizes, ignore_static=False)
    code = compile(text or "True", "<guards>", "eval")

    @lru_cache(4096)
    def fits(*given: int) -> bool:
        named = {f"t{index}": size for index, size in enumerate(given)}
        try:
            return bool(eval(code, dict(SYMPY_INTERP), {"L": named}))
        except ArithmeticError:
            return False

    least = [2 if isinstance(size, torch.SymInt) else 0 for size in sizes]
    return lambda given: all(map(int.__ge__, given, least)) and fits(*given)


def _layers(path: str, module: nn.Module, total: int, block: bool) -> Iterator[tuple[str, Any]]:
    """A `block` is one of several in a container. It stays whole, unless it holds a stack."""
    inner = [each for each in _within(module) if isinstance(each, _CONTAINERS)]
    if block:
        kinds = (Counter(type(m) for m in each.children() if _children(m)) for each in inner)
        opened = any(count > 1 for counts in kinds for count in counts.values())
    else:
        large = 2 * sum(p.numel() for p in module.parameters()) > total and _children(module)
        opened = bool(inner or large)
    container = isinstance(module, _CONTAINERS)
    if path and not (opened or container):
        yield path, module
        return
    children = _children(module)
    for name, child in children:
        inside = f"{path}.{name}" if path else name
        yield from _layers(inside, child, total, container and len(children) > 1)


def _children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """Without those that merely hold weights."""
    if isinstance(module, nn.MultiheadAttention):
        return []
    hidden = "parametrizations" if is_parametrized(module) else None
    return [(name, child) for name, child in module.named_children() if name != hidden]


def _within(module: nn.Module) -> Iterator[nn.Module]:
    for _, child in _children(module):
        yield child
        yield from _within(child)


@contextmanager
def _marked(model: nn.Module, calls: list[str]) -> Iterator[None]:
    depth = 0
    counts: Counter[str] = Counter()

    def before(path: str, *_: object) -> None:
        nonlocal depth
        if is_dynamo_compiling():  # in a branch of torch.cond, which cannot be cut
            return
        depth += 1
        if depth == 1:
            counts[path] += 1
            calls.append(path if counts[path] == 1 else f"{path}@{counts[path]}")
            pipe_split()

    def after(*_: object) -> None:
        nonlocal depth
        if is_dynamo_compiling():
            return
        depth -= 1
        if not depth:
            pipe_split()

    paths: dict[nn.Module, str] = {}
    for path, module in _layers("", model, sum(p.numel() for p in model.parameters()), False):
        paths.setdefault(module, path)
    with ExitStack() as hooks:
        for module, path in paths.items():
            hook = module.register_forward_pre_hook(partial(before, path), prepend=True)
            hooks.enter_context(hook)
            hooks.enter_context(module.register_forward_hook(after))
        yield


@contextmanager
def _quiet() -> Iterator[None]:
    """Export prints whole graphs when it fails, and advice that is not for the script's author."""
    disabled = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(), redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(disabled)


def _taken_apart(output: Any, leaves: list[Any]) -> Rebuild:
    """It appends what the trace computes, and returns how to put the like together again."""
    if isinstance(output, _TRACED):
        leaves.append(output)
        return next
    if isinstance(output, _PLAIN):
        return lambda values: output
    items, spec = pytree.tree_flatten(output, is_leaf=lambda node: node is not output)
    if not spec.is_leaf():
        parts = [_taken_apart(item, leaves) for item in items]
        return lambda values: pytree.tree_unflatten([part(values) for part in parts], spec)
    if hasattr(output, "__dict__") and (
        dataclasses.is_dataclass(output) or isinstance(output, SimpleNamespace)
    ):
        fields = {name: _taken_apart(value, leaves) for name, value in vars(output).items()}
        shell = copy.copy(output)
        vars(shell).clear()
        return partial(_refilled, shell, fields)
    missing = _Missing(type(output).__name__)
    return lambda values: missing


def _refilled(shell: Any, fields: dict[str, Rebuild], values: Iterator[Any]) -> Any:
    output = copy.copy(shell)
    vars(output).update({name: part(values) for name, part in fields.items()})
    return output


class _Missing:
    """Stands for an object in the output, such as a cache of keys and values."""

    def __init__(self, kind: str) -> None:
        self._kind = kind

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self.__getitem__(name)

    def __getitem__(self, key: object) -> NoReturn:
        raise UsageError(
            f"the loss uses a {self._kind} that the model returns, which a pipeline cannot hand "
            "on. Return its tensors, in a tuple, a dict or a dataclass."
        )
