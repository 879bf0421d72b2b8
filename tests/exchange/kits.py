"""What a process trains with, without a run around it."""

import torch

from paceline.codecs import as_codec
from paceline.comm.base import Kit
from paceline.state.gradients import Gradients
from paceline.state.loan import StateLoan
from paceline.state.optimizers import Optimizers
from paceline.state.replica import Replica
from paceline.strategies import as_strategy


def kit_for(model, strategy, codec=None):
    """With plain SGD at a rate of 1."""
    optimizers = Optimizers(torch.optim.SGD(model.parameters(), lr=1.0), None)
    replica, loan = Replica(model, optimizers.groups), StateLoan(optimizers.members)
    choices = as_strategy(strategy), as_codec(codec)
    return Kit(replica, optimizers, Gradients(replica), loan, None, True, *choices)
