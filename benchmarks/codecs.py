"""What each codec costs on one core, beside a plain copy, and how many bytes it saves.

    python -m benchmarks.codecs [CODEC ...]

Times are the thread's own, and the least of several rounds. Gradients are Gaussian, each of them
new to the encoder, and `dgc` is past its warm-up. `powersgd` and `factors` depend on shapes, so
they are timed on real gradients of the wide MLP, beside a copy of those, as one of two workers.
"""

import argparse
import math
import time
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch.nn.functional import cross_entropy

from benchmarks import workloads
from benchmarks.common import describe_machine, pin, table
from paceline.codecs import as_codec, decoding, kernels
from paceline.codecs.base import Codec, Context
from paceline.codecs.collective import PowerSGD
from paceline.comm.coded.factors import product
from paceline.comm.coded.taps import Taps, pays
from paceline.optim.low_rank import LowRank, orthonormal
from paceline.state.replica import Replica

FLOATS = 11_689_512  # as many as ResNet-18 has
WIDE_MLP = [(2048, 784), (2048,), (2048, 2048), (2048,), (10, 2048), (10,)]
FRAMING = 200  # bytes allowed for the message around the payloads
SPREAD = 1e-3  # of the gradients: about 1% of the entries then pass a threshold of 0.01
DGC = "dgc:ratio=0.001,mask=true"  # as in its paper
CONTEXT = Context(steps=10**6, momentum=0.9)
SETTLING = 30  # steps until the residuals of the thresholds have filled

CODECS = [
    "fp16",
    "bf16",
    "fixed",
    "fixed:rounding=nearest",
    "fixed:bits=4",
    "fixed:bits=6",
    "quantize",
    "quantize:bits=2",
    "quantize:bits=8",
    "1bit",
    "1bit:split=best",
    "threshold:theta=0.01",
    "top-k",
    "top-k:values=int8",
    "top-k:ratio=0.001",
    "strom:theta=0.01",
    DGC,
    f"{DGC},values=sign",
    "dgc:ratio=0.25,mask=true",
    "powersgd",
    "powersgd:rank=2",
    "factors",
]
ENCODING_TARGETS = {"1bit": 3, "top-k:ratio=0.001": 2.5, DGC: 4}
DECODING_TARGET = 2
BYTES_TARGETS = {"1bit": 30, DGC: 600}

Cost = tuple[float, float, int]  # seconds to encode, seconds to decode, and bytes


class Gradients:
    """Windows on one pool of noise, which cost nothing to draw."""

    def __init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)
        self._pool = torch.randn(2 * FLOATS, generator=self._generator).mul_(SPREAD)

    def draw(self, *shape: int) -> torch.Tensor:
        start = 16 * int(torch.randint(FLOATS // 16, (), generator=self._generator))
        return self._pool[start : start + math.prod(shape)].view(shape)


def timed(function: Callable[..., object], *arguments: object) -> tuple[float, object]:
    start = time.thread_time()
    result = function(*arguments)
    return time.thread_time() - start, result


def seconds(codec: Codec, gradients: Gradients, rounds: int) -> list[float]:
    """To copy, encode, encode a reply and decode, taken in turn so that drift touches all alike."""
    out = torch.zeros(FLOATS)
    encoder, replier = codec._encoder(out, 0), codec._reply_encoder(out, 0, 2)
    for _ in range(SETTLING if hasattr(codec, "theta") else 1):
        encoder.encode(gradients.draw(FLOATS), 1.0, CONTEXT)
    results = []
    for _ in range(rounds):
        copy, _ = timed(out.copy_, gradients.draw(FLOATS))
        encode, payload = timed(encoder.encode, gradients.draw(FLOATS), 1.0, CONTEXT)
        reply, _ = timed(replier.encode, gradients.draw(FLOATS), 1.0, CONTEXT)
        decode, _ = timed(decoding.add, payload, out, 0.5)
        results.append((copy, encode, reply, decode))
    return [min(column) for column in zip(*results, strict=True)]


def times_fewer_bytes(codec: Codec, gradients: Gradients) -> float:
    sent = FRAMING
    for shape in WIDE_MLP:
        encoder = codec._encoder(torch.empty(shape), 0)
        for _ in range(SETTLING if hasattr(codec, "theta") else 1):
            payload = encoder.encode(gradients.draw(*shape), 1.0, CONTEXT)
        sent += len(payload)
    return 4 * sum(map(math.prod, WIDE_MLP)) / sent


class Layers:
    """The wide MLP, and what the collective codecs compute for each of its parameters."""

    def __init__(self) -> None:
        self._workload = workload = workloads.build("wide_mlp")
        replica = Replica(workload.model, workload.optimizer.param_groups)
        self.parameters, self.taps = replica.parameters, Taps(replica)
        self.outs = [torch.zeros_like(parameter) for parameter in self.parameters]

    def backward(self, rounds: int) -> Iterator[list[torch.Tensor]]:
        model = self._workload.model
        for x, y in self._workload.loader(rounds, 0, 2):
            model.zero_grad()
            self.taps.install()
            cross_entropy(model(x), y).backward()
            yield [parameter.grad for parameter in self.parameters]
            self.taps.remove()

    def power(self, low_rank: LowRank, index: int, gradient: torch.Tensor) -> Cost | None:
        if not (matrix := low_rank.matrix(index, gradient)):
            return None
        left, p = timed(lambda: orthonormal(matrix.left(gradient, 0.5)))
        right, q = timed(matrix.right, p)
        return left + right, timed(matrix.commit, p, q, q)[0], p.nbytes + q.nbytes

    def factors(self, index: int, gradient: torch.Tensor) -> Cost | None:
        check, block = timed(self.taps.factors, index, gradient)
        if block is None or not pays(2 * len(block), *gradient.shape):
            return None
        return check, timed(product, torch.cat([block, block]), self.outs[index])[0], block.nbytes


def collective_row(text: str, codec: Codec, rounds: int) -> list[str]:
    layers, results = Layers(), []
    cost = partial(layers.power, LowRank(codec)) if isinstance(codec, PowerSGD) else layers.factors
    for gradients in layers.backward(rounds + 1):
        costs = [cost(i, g) or (0.0, 0.0, g.nbytes) for i, g in enumerate(gradients)]
        copy = sum(timed(out.copy_, g)[0] for out, g in zip(layers.outs, gradients, strict=True))
        results.append((copy, *map(sum, zip(*costs, strict=True))))
    copy, *times, sent = map(min, zip(*results, strict=True))
    encode, decode = (in_copies(each, copy) for each in times)
    fewer = sum(out.nbytes for out in layers.outs) / (sent + FRAMING)
    return [f"`{text}`, wide MLP", f"{copy * 1000:.1f}", encode, "", decode, f"{fewer:.1f}x", ""]


def in_copies(seconds: float, copy: float) -> str:
    return f"{seconds * 1000:.1f} ({seconds / copy:.2f}x)"


def row(text: str, gradients: Gradients, rounds: int) -> list[str]:
    codec = as_codec(text)
    if codec._collective:
        return collective_row(text, codec, rounds)
    kernels.compile_for(codec)
    copy, *times = seconds(codec, gradients, rounds)
    fewer = times_fewer_bytes(codec, gradients)
    verdicts = []
    if most := ENCODING_TARGETS.get(text):
        verdicts.append((f"encode {most}x", times[0] <= most * copy))
        verdicts.append((f"decode {DECODING_TARGET}x", times[2] <= DECODING_TARGET * copy))
    if least := BYTES_TARGETS.get(text):
        verdicts.append((f"bytes {least}x", fewer >= least))
    return [
        f"`{text}`",
        f"{copy * 1000:.1f}",
        *(in_copies(each, copy) for each in times),
        f"{fewer:.1f}x",
        ", ".join(f"{target} {'met' if met else 'MISSED'}" for target, met in verdicts),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("codecs", nargs="*", default=CODECS)
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    describe_machine()
    pin(0)
    torch.set_num_threads(1)
    gradients = Gradients()
    table(
        f"Milliseconds for {FLOATS / 1e6:.1f}M floats, and bytes pushed for the wide MLP",
        ["Codec", "Copy", "Encode", "Reply to 2", "Decode", "Fewer bytes", "Targets"],
        (row(text, gradients, options.rounds) for text in options.codecs),
    )


if __name__ == "__main__":
    main()
