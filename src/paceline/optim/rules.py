"""Which update rule each strategy has on its servers."""

from paceline.optim.blocks import Blocks
from paceline.optim.compensation import Compensation
from paceline.optim.lbfgs import ShardedLBFGS
from paceline.optim.outer import Outer
from paceline.optim.rule import Rule
from paceline.strategies import DCASGD, EASGD, Adaptive, DiLoCo, LocalSGD, Sandblaster
from paceline.strategies.base import Strategy


def rule_for(strategy: Strategy) -> Rule:
    match strategy:
        case Adaptive():
            return Blocks()
        case DCASGD():
            return Compensation(strategy)
        case DiLoCo():
            return Outer(strategy.outer_lr, strategy.outer_momentum)
        case LocalSGD() | EASGD():
            return Outer()
        case Sandblaster():
            return ShardedLBFGS(strategy.history)
    return Rule()
