"""Where hybrid's trunk ends: at a dense layer through whose input alone the samples go on."""

from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from paceline.errors import UsageError
from paceline.parallel.tensor.dense import Dense, overridden
from paceline.parallel.tensor.trial import LayerCall, StyleTrial, call, traceless
from paceline.parallel.undoing import weights_unwritten
from paceline.parallel.values import Inputs, map_nest, nest_tensors
from paceline.state.devices import is_gpu

_SAMPLES, _SHARE = 5, 2  # of the trials
_TOLERANCE = 0.03  # kernels round differently for another batch size, in bfloat16 too


class Boundary(NamedTuple):
    layer: str
    head: list[str]  # dense layers, from that one on
    trunk: list[str]  # parameters
    inputs: Inputs  # the few samples that showed it


def misshapen(reason: str) -> UsageError:
    return UsageError(
        f"hybrid needs a trunk that treats each sample by itself and feeds only a head of dense "
        f"layers, but {reason}. Use parallel='tensor' or 'pipeline', or none."
    )


def find_boundary(model: nn.Module, inputs: Inputs, layers: Mapping[str, Dense]) -> Boundary:
    """The first that will do after the last convolution. Dense layers before it are trunk."""
    size = next((len(tensor) for tensor in nest_tensors(inputs) if tensor.dim()), 0)
    if not size:
        raise misshapen("the model's inputs have no tensor of samples")
    few, share = (_first(inputs, size, count) for count in (_SAMPLES, _SHARE))
    trial = StyleTrial(model, few, layers, {})
    counts = Counter(call.layer for call in trial.calls)
    reasons = []
    for entry in trial.calls:
        if entry.time < trial.last_convolution:
            continue
        reason = _crossing(trial, entry, counts[entry.layer]) or _unequal(
            model, entry.layer, layers[entry.layer].module, few, share
        )
        if not reason:
            head = dict.fromkeys(call.layer for call in trial.calls if call.time >= entry.time)
            later = {name for name, life in trial.parameters.items() if life.first > entry.time}
            trunk = [name for name, _ in model.named_parameters() if name not in later]
            return Boundary(entry.layer, list(head), trunk, few)
        reasons.append(reason)
    raise misshapen(reasons[0] if reasons else "no nn.Linear follows the last convolution")


def _first(inputs: Inputs, size: int, count: int) -> Inputs:
    """Samples are repeated if there are too few."""
    chosen = [index % size for index in range(count)]
    return map_nest(lambda t: t[chosen] if t.shape[:1] == (size,) else t, inputs)  # type: ignore[no-any-return]


def _crossing(trial: StyleTrial, entry: LayerCall, times: int) -> str | None:
    if times > 1:
        return f"{entry.layer} is called {times} times"
    if len(entry.shape) < 2 or entry.shape[0] != _SAMPLES:
        return f"{entry.layer} gets the shape {list(entry.shape)} from {_SAMPLES} samples"
    for life in (*trial.lives, *trial.parameters.values()):
        if life.first <= entry.time < life.last:
            return f"{life.name} goes around {entry.layer}"
    return None


def _unequal(
    model: nn.Module, name: str, layer: nn.Module, few: Inputs, share: Inputs
) -> str | None:
    """What operators do not show: a mean over samples, or a batch size kept as a number."""
    seen: list[Tensor] = []
    drew = False

    def run(inputs: Inputs, training: bool, given: Tensor | None = None) -> list[Tensor]:
        def forward(x: Tensor) -> Tensor:
            nonlocal drew
            drew = any(not torch.equal(g.get_state(), s) for g, s in zip(streams, states))  # noqa: B905
            seen.append(x.detach().clone())
            for stream in streams:
                stream.manual_seed(0)
            return type(layer).forward(layer, x if given is None else given)  # type: ignore[no-any-return]

        with traceless(model), weights_unwritten(model), overridden({layer: forward}):
            streams = generators(next(layer.parameters()).device)
            states = [stream.get_state() for stream in streams]
            return nest_tensors(call(model if training else model.eval(), inputs))

    expected = run(few, True)
    try:
        outputs = run(share, True, seen[0].requires_grad_())
    except (RuntimeError, ValueError, IndexError) as error:
        return f"it fails when the trunk has fewer samples than {name}: {error}"
    if len(outputs) != len(expected) or not all(map(partial(_close, by=1e-4), outputs, expected)):
        return f"what follows {name} depends on how many samples the trunk had"
    if drew or not _close(seen[1], seen[0].detach()[:_SHARE]):  # dropout or batch norm, perhaps
        seen.clear()
        run(few, False)
        run(share, False)
        if len(seen) == 2 and not drew and not _close(seen[1], seen[0][:_SHARE]):
            return f"a sample's input to {name} depends on the other samples"
    return None


def generators(device: torch.device) -> list[torch.Generator]:
    if not is_gpu(device):
        return [torch.default_generator]
    index = torch.accelerator.current_device_index() if device.index is None else device.index
    return [torch.default_generator, torch.get_device_module(device).default_generators[index]]


def _close(a: Tensor, b: Tensor, by: float = _TOLERANCE) -> bool:
    if a.shape != b.shape:
        return False
    a, b = (t.detach().float().nan_to_num(0, 0, 0) for t in (a, b))
    return bool((a - b).norm() <= by * b.norm())
