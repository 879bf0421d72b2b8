"""A worker's gradients on their way through a codec, and whether that has been worth it."""

import math
from collections.abc import Iterable
from time import perf_counter
from typing import Any

from torch import Tensor

from paceline.codecs.base import Context, Encoder
from paceline.comm.base import TrainContext
from paceline.coordinator.messages import Contribution
from paceline.state.optimizers import clip_factor, total_squared_norm

_UNJUDGED = 5  # leases, whose times are those of cold memory
_JUDGED = 20


class Compressor:
    def __init__(self, context: TrainContext, seed: int) -> None:
        assert context.codec
        self._context = context
        self._codec = context.codec
        self._seed = seed
        self._encoders: dict[tuple[int, int], Encoder] = {}  # by worker and tensor
        self._totals: dict[int, tuple[float, int]] = {}  # each worker's weight and samples
        self._drafts: dict[int, tuple[bytes, dict[str, Any]]] = {}  # and the state after each
        self._rounds = 0
        self._seconds = 0.0
        self._saved = 0  # bytes

    def draft(self, worker: int, mean: float, index: int, gradient: Tensor) -> bytes:
        """During backward, what a dense codec will make of `gradient * mean` if that stands.

        A random stream moves on only once `encode` has taken the draft.
        """
        start, encoder = perf_counter(), self._encoder(worker, index)
        before = encoder.state()
        payload = encoder.encode(gradient, mean, Context())
        self._drafts[index] = payload, encoder.state()
        encoder.restore(before)
        self.spent(seconds := perf_counter() - start)
        self._context.clocks.computing -= seconds  # the piece's time has them too
        return payload

    def drop_drafts(self, indices: Iterable[int] | None = None) -> None:
        """Those of gradients that have changed, or all of them once the lease is over."""
        for index in list(self._drafts if indices is None else indices):
            self._drafts.pop(index, None)

    def encode(self, contribution: Contribution) -> dict[int, bytes]:
        """Encode a lease's gradient, and set the contribution's unit to that of the payloads."""
        context, held, start = self._context, self._context.gradients.held, perf_counter()
        indices = [index for index in contribution.touched if index in held]
        if not indices:
            return {}
        # What a worker pushes after steps of its own is in the right units already.
        factor = mean = 1.0
        if not context.strategy._steps_locally:
            mean, share = contribution.unit / contribution.weight, self._share(contribution)
            factor, contribution.unit = mean * share, contribution.weight / share
        if context.clip_norm is not None and self._codec._takes_momentum:
            # A share of a batch is noisier than the whole, by the root of their ratio.
            limit = context.clip_norm / math.sqrt(contribution.batches or 1.0)
            squared = total_squared_norm([held[index] for index in indices])
            factor *= clip_factor(squared * mean**2, limit)
        contexts = [
            Context(
                context.optimizers.steps, group.get("momentum", 0.0), group.get("nesterov", False)
            )
            for group in context.optimizers.groups
        ]
        payloads = {}
        for index in indices:
            if held[index].is_sparse:
                held[index] = held[index] * factor
            elif index in self._drafts and not context.gradients.amended:
                payloads[index], after = self._drafts[index]
                self._encoder(contribution.worker, index).restore(after)
            else:
                coding = contexts[context.replica.layout.entries[index].group or 0]
                encoder = self._encoder(contribution.worker, index)
                payloads[index] = encoder.encode(held[index], factor, coding)
        self.spent(perf_counter() - start)
        return payloads

    def state(self, worker: int) -> dict[str, Any]:
        encoders = {i: each.state() for (w, i), each in self._encoders.items() if w == worker}
        weight, samples = self._totals.get(worker, (0.0, 0))
        return {"seed": self._seed, "weight": weight, "samples": samples, "encoders": encoders}

    def restore(self, worker: int, state: dict[str, Any]) -> None:
        if not state:
            return
        self.forget(worker)
        self._seed = state["seed"]
        self._totals[worker] = state["weight"], state["samples"]
        for index, saved in state["encoders"].items():
            self._encoder(worker, index).restore(saved)

    def forget(self, worker: int) -> None:
        self._encoders = {key: each for key, each in self._encoders.items() if key[0] != worker}

    def spent(self, seconds: float) -> None:
        self._seconds += seconds
        self._context.clocks.coding += seconds

    def judge(self, wire_bytes: int, bytes_per_second: float) -> str | None:
        """Take what a round has sent and received. Says, once, if the codec does not pay."""
        self._rounds += 1
        self._saved += 2 * self._context.replica.layout.size - wire_bytes
        if self._rounds == _UNJUDGED:
            self._seconds, self._saved = 0.0, 0
        if self._rounds != _UNJUDGED + _JUDGED or self._context.paced:
            return None
        cost, gain = self._seconds / _JUDGED, self._saved / bytes_per_second / _JUDGED
        if cost <= gain:
            return None
        return (
            f"{self._codec} takes {cost * 1000:.3g} ms a step, and saves "
            f"{max(gain, 0) * 1000:.3g} ms on this link of {bytes_per_second * 8e-6:,.0f} Mbit/s. "
            "The run would be faster without it."
        )

    def _share(self, contribution: Contribution) -> float:
        """About the weight that its mean will have in the update.

        What is left out must be saved at that weight, or it would later be delivered at another.
        The other workers' weights are not known yet, so their samples count as its own do.
        """
        if self._codec._dense or not self._context.strategy._lockstep:
            return 1.0
        weight, samples = self._totals.get(contribution.worker, (0.0, 0))
        weight, samples = weight + contribution.weight, samples + contribution.samples
        self._totals[contribution.worker] = weight, samples
        return contribution.share * contribution.weight / contribution.samples / (weight / samples)

    def _encoder(self, worker: int, index: int) -> Encoder:
        if (worker, index) not in self._encoders:
            seed = hash((self._seed, worker, index)) % 2**63
            like = self._context.replica.live(index)
            self._encoders[worker, index] = self._codec._encoder(like, seed)
        return self._encoders[worker, index]
