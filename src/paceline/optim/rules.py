"""Which update rule each strategy has on its servers."""

from paceline.core.policies import DCASGD, Sandblaster
from paceline.core.policies.base import Strategy
from paceline.optim.compensation import Compensation
from paceline.optim.lbfgs import ShardedLBFGS
from paceline.optim.rule import Rule


def rule_for(strategy: Strategy) -> Rule:
    match strategy:
        case DCASGD():
            return Compensation(strategy)
        case Sandblaster():
            return ShardedLBFGS(strategy.history)
    return Rule()
