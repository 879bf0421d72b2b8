"""What a process trains with, without a run around it."""

import torch

from paceline.codecs import as_codec
from paceline.comm.base import TrainContext
from paceline.state.gradients import Gradients
from paceline.state.optimizers import Optimizers
from paceline.state.remote_state import RemoteOptimizerState
from paceline.state.replica import Replica
from paceline.strategies import as_strategy


def context_for(model, strategy, codec=None):
    """With plain SGD at a rate of 1."""
    optimizers = Optimizers(torch.optim.SGD(model.parameters(), lr=1.0), None)
    replica, remote_state = (
        Replica(model, optimizers.groups),
        RemoteOptimizerState(optimizers.members),
    )
    choices = as_strategy(strategy), as_codec(codec)
    return TrainContext(replica, optimizers, Gradients(replica), remote_state, None, True, *choices)
