"""What each codec costs on one core, beside a plain copy, and how many bytes it saves.

    python -m benchmarks.codecs [CODEC ...]

Times are the thread's own, and the least of several rounds. Gradients are Gaussian, each of them
new to the encoder, and `dgc` is past its warm-up.
"""

import argparse
import math
import time
from collections.abc import Callable

import torch

from benchmarks.common import describe_machine, pin, table
from paceline.codecs import as_codec, decoding, kernels
from paceline.codecs.base import Codec, Context

FLOATS = 11_689_512  # as many as ResNet-18 has
WIDE_MLP = [(2048, 784), (2048,), (2048, 2048), (2048,), (10, 2048), (10,)]
FRAMING = 200  # bytes allowed for the message around the payloads
SPREAD = 1e-3  # of the gradients: about 1% of the entries then pass the default threshold
CONTEXT = Context(steps=10**6, momentum=0.9)
SETTLING = 30  # steps until the residuals of the thresholds have filled

CODECS = [
    "fp16",
    "bf16",
    "fixed",
    "fixed:rounding=nearest",
    "fixed:bits=4",
    "fixed:bits=6",
    "1bit",
    "1bit:split=best",
    "threshold",
    "top-k",
    "top-k:values=int8",
    "top-k:ratio=0.001",
    "strom",
    "dgc",
    "dgc:values=sign",
    "dgc:ratio=0.25",
]
ENCODING_TARGETS = {"1bit": 3, "top-k:ratio=0.001": 2.5, "dgc": 4}
DECODING_TARGET = 2
BYTES_TARGETS = {"1bit": 30, "dgc": 600}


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


def row(text: str, gradients: Gradients, rounds: int) -> list[str]:
    codec = as_codec(text)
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
        *(f"{each * 1000:.1f} ({each / copy:.2f}x)" for each in times),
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
