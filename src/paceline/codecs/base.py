"""What a codec must provide. Its options are read by the command, so they do not import torch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from paceline.coordinator import spec

if TYPE_CHECKING:
    from torch import Tensor


class Context(NamedTuple):
    """What an encoder may need to know of the run, and of its tensor's group in the optimizer."""

    steps: int = 0
    momentum: float = 0.0
    nesterov: bool = False


class Encoder(ABC):
    """Encodes one tensor for one sender, step after step, for `codecs.decoding.add`."""

    @abstractmethod
    def encode(self, gradient: Tensor, factor: float, context: Context) -> bytes:
        """Encode `gradient * factor`, and leave the gradient as it is.

        It must be finite, unless the codec is dense, whose payload is then valid but means nothing.
        """

    def state(self) -> dict[str, Any]:
        """All that its later payloads depend on. It may share the encoder's memory."""
        return {}

    def restore(self, state: dict[str, Any]) -> None:  # noqa: B027
        """Copy the state of an encoder like it, which may have been on another device."""


@dataclass(frozen=True)
class Codec(ABC):
    """The options of one codec. `str()` gives its spec string."""

    name: ClassVar[str]
    use: ClassVar[str]
    """When to choose it."""

    _remembers: ClassVar[bool] = False
    """Whether what it leaves out of one gradient goes with a later one."""

    _takes_momentum: ClassVar[bool] = False
    """Whether it applies the optimizer's momentum itself, before encoding."""

    _collective: ClassVar[bool] = False
    """Whether it is a protocol among all workers of an allreduce, and has no encoder."""

    _advisable: ClassVar[bool] = True
    """Whether it learns about as well as no codec at its defaults. The planner advises no other."""

    @property
    def _dense(self) -> bool:
        """Whether it rounds each entry and no more, so that a payload may be thrown away."""
        return not (self._remembers or self._collective)

    @property
    def _sliceable(self) -> bool:
        """Whether `formats.cut` takes its payloads, and a sum of them loses little by the codec."""
        return self._dense

    def __post_init__(self) -> None:
        spec.check_fields(self.name, self)

    def __str__(self) -> str:
        return spec.render(self.name, self)

    def _encoder(self, like: Tensor, seed: int) -> Encoder:
        """For the gradients of a tensor `like` this one, on its device."""
        raise NotImplementedError

    def _reply_encoder(self, like: Tensor, seed: int, senders: int) -> Encoder:
        """For what a server's weights differ by from a worker's, after `senders` gradients.

        It remembers nothing, since that difference holds all that was left out before. It suits any
        scale, and sending the difference again and again must bring it to zero.
        """
        raise NotImplementedError
