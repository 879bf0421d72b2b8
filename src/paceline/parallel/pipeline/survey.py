"""How fast the processes of a group are, measured so that noise does not move the cut."""

import math
import re
import socket
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from msgspec.structs import replace

from paceline import linux
from paceline.parallel.base import LEAD, Station
from paceline.parallel.graph import Graph, Values
from paceline.parallel.placement.costs import Device, ModelProfile, pooled
from paceline.parallel.profile import profile

Times = list[list[float]]  # each layer's forward and backward

_ALIKE = 1.25  # speeds within this factor are taken for equal
_ALIKE_CORES = 1.6  # the same, on other cores of one machine, which neighbours slow in turn
_ROUNDS = 3  # of profiling, as long as the speeds are not those expected
_NUMBER = 8  # bytes, at most


def lead(
    station: Station, graph: Graph, inputs: Values, stated: Sequence[Device], halved: bool
) -> tuple[ModelProfile, list[Device]]:
    """The profile is of the fastest device, whose speed is 1. The others call `follow`."""
    mail = station.mail
    expected = [device.speed / max(each.speed for each in stated) for device in stated]
    theirs, cores = [mail.take(peer, "cores") for peer in mail.peers], _cores(station)
    # Processes that take turns on the same cores differ only by the luck of the moment.
    same = cores is not None and all(each == cores for each in theirs)
    beside = cores is not None and all(each and each[::2] == cores[::2] for each in theirs)
    alike = _ALIKE_CORES if beside else _ALIKE
    rounds: list[list[Times]] = []
    while True:
        own = _profile(station, graph, inputs, halved)
        rounds.append([_times(own), *(mail.take(peer, "times") for peer in mail.peers)])
        times = [_least(each) for each in zip(*rounds, strict=True)]
        totals = [sum(map(sum, each)) for each in times]
        speeds = expected if same else settled_speeds(totals, expected, alike)
        again = speeds != expected and len(rounds) < _ROUNDS
        for peer in mail.peers:
            mail.post(peer, "again", again)
        if not again:
            break
    devices = [replace(device, speed=speed) for device, speed in zip(stated, speeds, strict=True)]
    fastest = _least([each for each, speed in zip(times, speeds, strict=True) if speed == 1])
    loss, update = (seconds * speeds[LEAD] for seconds in _chores(station))
    scores = [own.value_bytes[value] for value in own.outputs if value not in own.constants]
    loss *= sum(scores) * all(size > _NUMBER for size in scores)  # or the model computes its loss
    return replace(smoothed(own, fastest), loss=loss, update=update), devices


def follow(station: Station, graph: Graph, inputs: Values) -> None:
    mail, again = station.mail, True
    mail.post(LEAD, "cores", _cores(station))
    while again:
        mail.post(LEAD, "times", _times(_profile(station, graph, inputs)))
        again = mail.take(LEAD, "again")


def settled_speeds(
    seconds: Sequence[float], expected: list[float], alike: float = _ALIKE
) -> list[float]:
    """Those expected if the measurements nearly agree, and otherwise in a few classes."""
    surprise = [max(took, 1e-9) * speed for took, speed in zip(seconds, expected, strict=True)]
    if max(surprise) <= alike * min(surprise):
        return expected
    classes = pooled([max(took, 1e-9) for took in seconds], alike)
    return [2 ** (round(8 * math.log2(min(classes) / took)) / 8) for took in classes]


def smoothed(measured: ModelProfile, times: Times) -> ModelProfile:
    """Layers that look alike and took about as long get the same time."""
    kinds = defaultdict(list)
    for n, layer in enumerate(measured.layers):
        sizes = [measured.value_bytes.get(value) for value in (*layer.inputs, *layer.outputs)]
        name = re.sub(r"\d+", "", layer.name)
        kinds[name, layer.activations, *layer.parameters.values(), None, *sizes].append(n)
    layers = list(measured.layers)
    for alike in kinds.values():
        usual = [statistics.median(times[n][way] for n in alike) for way in (0, 1)]
        for n in alike:
            near = sum(usual) / 1.5 <= sum(times[n]) <= sum(usual) * 1.5
            forward, backward = usual if near else times[n]
            layers[n] = replace(layers[n], forward=forward, backward=backward)
    return replace(measured, layers=tuple(layers))


def _cores(station: Station) -> list[object] | None:
    if station.device.type != "cpu" or station.pace:
        return None
    return [socket.gethostname(), sorted(linux.allowed_cores()), torch.get_num_threads()]


def _profile(station: Station, graph: Graph, inputs: Values, halved: bool = False) -> ModelProfile:
    with station.autocast():
        return profile(graph, inputs, station.pace, halved)


def _chores(station: Station) -> tuple[float, float]:
    """Seconds a byte for the loss and for the step, which may not be tried. So stand-ins are."""
    rows = 512 if station.device.type == "cpu" else 8192
    weight, mean, square = torch.ones(3, rows, 1024, dtype=torch.float32, device=station.device)

    def cross_entropy() -> None:
        torch.ones_like(weight).sub_(weight.log_softmax(1).exp())

    def adam() -> None:
        square.mul_(0.5).addcmul_(weight, weight, value=0.5)
        weight.mul_(0.99).addcdiv_(mean.lerp_(weight, 0.1), (square.sqrt() / 0.9).add_(1e-8))

    def timed(job: Callable[[], None]) -> float:
        start = time.perf_counter()
        job()
        weight[0, 0].item()  # waits for a GPU
        if station.pace:
            station.pace(time.perf_counter() - start)
        return (time.perf_counter() - start) / weight.nbytes

    loss, update = (min(timed(job) for _ in range(3)) for job in (cross_entropy, adam))
    return loss, update * (1 + station.state_factor) / 3


def _times(measured: ModelProfile) -> Times:
    return [[layer.forward, layer.backward] for layer in measured.layers]


def _least(samples: Sequence[Times]) -> Times:
    """Disturbances only ever add time."""
    return [list(map(min, zip(*layer, strict=True))) for layer in zip(*samples, strict=True)]
