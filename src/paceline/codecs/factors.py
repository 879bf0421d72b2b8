"""The options of sufficient factors. The protocol is in `comm.coded.factors`."""

from dataclasses import dataclass

from paceline.codecs.base import Codec


@dataclass(frozen=True, kw_only=True)
class Factors(Codec):
    """Send a linear layer's inputs and output errors, where they are smaller than its gradient."""

    name = "factors"
    use = "the model is mostly wide linear layers, batches are small, and you want no loss at all"
    _collective = True
