"""Which update rule each strategy has on its servers."""

from paceline.core.policies import DCASGD, Adaptive, Sandblaster
from paceline.core.policies.base import Strategy
from paceline.optim.blocks import Blocks
from paceline.optim.compensation import Compensation
from paceline.optim.lbfgs import ShardedLBFGS
from paceline.optim.rule import Rule


def rule_for(strategy: Strategy) -> Rule:
    match strategy:
        case Adaptive():
            return Blocks()
        case DCASGD():
            return Compensation(strategy)
        case Sandblaster():
            return ShardedLBFGS(strategy.history)
    return Rule()
