"""Takes out what differs between one process and several by design, so that the rest can be seen.

Dropout is off. Batch norm normalises each sample by itself. A sample is augmented under a seed that
follows from its index, and a random tensor in the loop's body has the same values in every row.
"""

import itertools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from paceline.check.patching import Wrapper, wrap, wrap_everywhere
from paceline.check.records import Change
from paceline.state import randomness
from paceline.torch_internals import TensorBase
from paceline.worker.data import generators
from paceline.worker.data.loading import Request, _Source
from paceline.worker.spmd.batch_norm import RunningVariances

_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout")
_SCALE = 128.0
_CALLS = 1000  # of one line get the same values. A loop that draws until it succeeds gets others


class Alike:
    def __init__(self, note: Callable[[Change], None]) -> None:
        self.syncs_batch_norm = False
        self._note = note
        self._rows_alike = False
        self._calls = 0

    def install(self) -> None:
        torch.jit._state.disable()  # TorchScript cannot compile the replacements
        draws: dict[Callable[..., Tensor], list[tuple[object, str]]] = {
            _uniform: [(torch, "rand"), (torch, "rand_like")],
            _normal: [(torch, "randn"), (torch, "randn_like")],
            _normal_around: [(torch, "normal")],
            _integer: [(torch, "randint")],
            lambda u, like, *a, **k: _integer(u, *a, (), **k): [(torch, "randint_like")],
            _bernoulli: [(torch, "bernoulli"), (Tensor, "bernoulli"), (Tensor, "bernoulli_")],
            lambda u, _, a=0.0, to=1.0, **k: k.get("from", a) * (1 - u) + to * u: [
                (Tensor, "uniform_")
            ],
            lambda u, _, *a, **k: _normal_around(u, *a, **k): [(Tensor, "normal_")],
            lambda u, _, lambd=1.0, **k: -u.log() / lambd: [(Tensor, "exponential_")],
        }
        patches: list[tuple[object, str, Wrapper]] = [
            (*place, partial(self._draw, law)) for law in draws for place in draws[law]
        ]
        patches += [(F, name, self._dropout) for name in _DROPOUTS]
        patches += [(F, "scaled_dot_product_attention", self._attention)]
        wrap_everywhere([*patches, (F, "batch_norm", self._batch_norm)])
        wrap(nn.RNNBase, "__init__", self._recurrent)
        wrap(torch.amp.GradScaler, "__init__", self._scaler)
        wrap(RunningVariances, "prepare", self._pool_variances)
        wrap(_Source, "_fetch", self._fetch)
        wrap(_Source, "_samples", self._samples)

    @contextmanager
    def rows(self, alike: bool = True) -> Iterator[None]:
        before, self._rows_alike, self._calls = self._rows_alike, alike, 0
        try:
            yield
        finally:
            self._rows_alike = before

    def _draw(self, law: Callable[..., Tensor], original: Any, *args: Any, **kwargs: Any) -> Any:
        """The values depend only on the calling line and on the place in the last dimension, so
        neither a share's rows nor its padding changes them."""
        caller = sys._getframe(2)
        module = caller.f_globals.get("__name__", "")
        own = module.startswith("paceline.") and not module.startswith("paceline.recipes")
        if own or not self._rows_alike:
            return original(*args, **kwargs)
        self._note("draws")
        with torch.random.fork_rng(devices=[]):
            result = original(*args, **kwargs)
        self._calls += 1
        seeded = torch.Generator().manual_seed(caller.f_lineno + self._calls // _CALLS * 2**20)
        shape = result.shape[-1:] if result.ndim > 1 else ()
        uniform = torch.empty(shape, dtype=torch.float64, device="cpu")
        TensorBase.uniform_(uniform, generator=seeded)
        with torch.no_grad():
            return result.copy_(law(uniform.to(result.device), *args, **kwargs))

    def _dropout(self, original: Any, input: Tensor, p: float = 0.5, *args: Any, **kw: Any) -> Any:
        if p:
            self._note("dropout")
        return original(input, 0.0, *args, **kw)

    def _attention(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.pop("dropout_p", 0) or any(args[4:5]):
            self._note("dropout")
        return original(*args[:4], *[0.0][: len(args[4:])], *args[5:], **kwargs)

    def _recurrent(self, original: Any, layer: nn.RNNBase, *args: Any, **kwargs: Any) -> None:
        original(layer, *args, **kwargs)
        if layer.dropout:
            self._note("dropout")
        layer.dropout = 0.0

    def _scaler(self, original: Any, scaler: Any, *args: Any, **kwargs: Any) -> None:
        """A mean over fewer rows overflows sooner, so workers would skip more first steps."""
        original(scaler, *args, **kwargs)
        if scaler.is_enabled() and scaler._init_scale > _SCALE:
            self._note("scaler")
            scaler._init_scale = _SCALE

    def _batch_norm(self, original: Any, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Unlike the running statistics, a sample's own keep a deep network stable."""
        given = dict(zip(("", " ", "weight", "bias", "training"), args, strict=False)) | kwargs
        if self.syncs_batch_norm or not given.get("training"):
            return original(input, *args, **kwargs)
        self._note("batch norm")
        return F.group_norm(input, 1, given.get("weight"), given.get("bias")).to(input.dtype)

    def _pool_variances(self, original: Any, variances: RunningVariances) -> Any:
        """No layer has added to its running statistics."""
        return original(variances) if self.syncs_batch_norm else {}

    def _fetch(self, original: Any, source: _Source, request: Request) -> Any:
        with self.rows(not request.examines):  # for a `collate_fn` that masks tokens, say
            return original(source, request)

    def _samples(self, original: Any, source: _Source, indices: Any) -> Any:
        own = source._find_generators() if source._generators is None else source._generators
        samples = []
        with self.rows(False):
            for each in [[index] for index in indices] if source._batched else [indices]:
                randomness.seed_cpu(seed := randomness.derive("sample", each))
                with generators.seeded(own, itertools.count(seed + 1)):
                    sample = original(source, each)
                if any(drawn for _, drawn in randomness.origins().values()):
                    self._note("augmentation")
                if not (source._batched and type(sample) is list):  # the dataset makes the batch
                    samples = original(source, indices) if source._batched else sample
                    break
                samples += sample
        randomness.seed_cpu(0)
        return samples


def _uniform(uniform: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return uniform


def _normal(uniform: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return torch.as_tensor(torch.special.ndtri(uniform))


def _normal_around(uniform: Tensor, mean: Any = 0.0, std: Any = 1.0, *args: Any, **kw: Any) -> Any:
    return mean + std * _normal(uniform)


def _integer(uniform: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`low` is optional, and comes before `high` and `size`."""
    named = [kwargs[name] for name in ("low", "high") if name in kwargs]
    low, high = [0, *(each for each in args if not isinstance(each, tuple | list)), *named][-2:]
    return (low + uniform * (high - low)).floor()


def _bernoulli(uniform: Tensor, input: Tensor, p: Any = None, **kwargs: Any) -> Any:
    return uniform < (input if p is None else p)
