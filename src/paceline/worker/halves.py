"""Which half of its update rule each strategy has on its workers."""

from paceline.comm.base import TrainContext
from paceline.strategies import EASGD, Downpour, Gossip, LocalSGD
from paceline.worker.elastic_steps import ElasticSteps
from paceline.worker.local_steps import InnerSteps, LocalSteps, SummedSteps


def local_steps_for(context: TrainContext) -> LocalSteps | None:
    match context.strategy:
        case Downpour():
            return SummedSteps(context)
        case LocalSGD() | Gossip():
            return InnerSteps(context)
        case EASGD():
            return ElasticSteps(context, context.strategy)
    return None
