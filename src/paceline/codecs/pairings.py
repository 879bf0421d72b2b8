"""Which codec goes with which strategy. `join` refuses by it, and the manual shows it."""

from paceline.codecs.base import Codec
from paceline.codecs.collective import Factors
from paceline.coordinator.messages import ExchangeName
from paceline.coordinator.policy import Strategy
from paceline.strategies import DCASGD, EASGD, Sandblaster
from paceline.strategies.background import Background


def why_not(codec: Codec, strategy: Strategy, exchange: ExchangeName) -> str | None:
    """The reason, with the fix, or None if they go together."""
    if exchange == "shared":
        return "nothing travels. Leave out the codec."
    if exchange == "gossip":
        return "peers average their weights whole. Use local-sgd, or leave out the codec."
    if isinstance(strategy, Background):
        return "it quantises by itself. Leave out the codec."
    if isinstance(strategy, EASGD):
        return "the centre must gain exactly what the worker gives up. Use local-sgd."
    if isinstance(strategy, Sandblaster):
        return "its line search needs true gradients. Leave out the codec."
    if isinstance(strategy, DCASGD) or strategy._probes:
        return "it corrects each gradient by its exact values. Use softsync or async."
    if strategy._options().get("overlap") and not codec._dense:
        reason = (
            "its factors are checked against the final gradient, and chosen by all workers' rows"
            if isinstance(codec, Factors)
            else "only a final, finite gradient may change what the codec has saved up"
        )
        return f"{reason}. Leave out overlap=, or use fp16, bf16 or fixed."
    if isinstance(codec, Factors) and strategy._own_optimizer:
        return "a change of the weights has no such factors. Use powersgd."
    if codec._collective and exchange != "allreduce":
        if strategy._own_optimizer:
            return "that codec is an allreduce of its own. Leave out via=server."
        return "that codec is an allreduce of its own. Use sync, with dense gradients."
    if codec._remembers and strategy._policy().max_staleness is not None:
        return (
            "a gradient that is thrown away would take with it what the codec has saved up. Use "
            "fp16, bf16 or fixed, or a strategy that throws nothing away."
        )
    if codec._takes_momentum and strategy._deviates:
        return "it needs the momentum, which that codec keeps on the workers. Use top-k."
    return None
