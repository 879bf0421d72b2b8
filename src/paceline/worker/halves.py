"""Which half of its update rule each strategy has on its workers."""

from paceline.comm.base import Kit
from paceline.strategies import EASGD, Downpour, Gossip, LocalSGD
from paceline.worker.elastic_steps import ElasticSteps
from paceline.worker.local_steps import InnerSteps, LocalSteps, SummedSteps


def local_steps_for(kit: Kit) -> LocalSteps | None:
    match kit.strategy:
        case Downpour():
            return SummedSteps(kit)
        case LocalSGD() | Gossip():
            return InnerSteps(kit)
        case EASGD():
            return ElasticSteps(kit, kit.strategy)
    return None
