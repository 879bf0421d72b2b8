"""Learned placement (Mirhoseini et al., 2017), against the cost model in place of real runs.

A policy draws a device for each run of layers in turn. With R the square root of a draw's cost and
B a moving average of R, Adam descends mean((R - B) * grad log p).

The paper's policy is a recurrent network. This one is for a single graph, so it has a logit for
each run and device, plus one for each device given the previous run's.
"""

import numpy as np

from paceline.parallel.placement.prediction import Prediction
from paceline.parallel.placement.search import Landscape

_DRAWS = 8  # for each update
_RATE = 0.1
_MEMORY = 0.7  # of the moving average
_TRUST = 2.0  # the first logit of the device that the start gives a run
_STAY = 1.0  # and that of the previous run's device, since every cut costs a transfer


def reinforce(landscape: Landscape, trials: int, seed: int = 0) -> Prediction | None:
    random = np.random.default_rng(seed)
    runs, devices = landscape.runs, landscape.devices
    logits = np.zeros((runs + devices + 1, devices))  # the last row is for before the first run
    logits[runs:-1] = _STAY * np.eye(devices)
    if landscape.start:
        logits[np.arange(runs), landscape.start] = _TRUST
    mean, square = np.zeros((2, *logits.shape))
    baseline = None
    for update in range(1, trials // _DRAWS + 1):
        draws = np.zeros((_DRAWS, runs), int)
        scores = np.zeros((_DRAWS, *logits.shape))  # grad log p
        previous = np.full(_DRAWS, devices)
        for run in range(runs):
            own = logits[run] + logits[runs + previous]
            odds = np.exp(own - own.max(1, keepdims=True))
            draws[:, run] = (own + random.gumbel(size=own.shape)).argmax(1)
            scores[:, run] = np.eye(devices)[draws[:, run]] - odds / odds.sum(1, keepdims=True)
            scores[np.arange(_DRAWS), runs + previous] += scores[:, run]
            previous = draws[:, run]
        costs = np.sqrt([landscape.cost(tuple(draw)) for draw in draws.tolist()])
        baseline = costs.mean() if baseline is None else baseline
        gradient = np.tensordot(costs - baseline, scores, 1) / _DRAWS
        baseline += (1 - _MEMORY) * (costs.mean() - baseline)
        mean += 0.1 * (gradient - mean)
        square += 0.001 * (gradient**2 - square)
        scale = np.sqrt(square / (1 - 0.999**update)) + 1e-12
        logits -= _RATE * mean / (1 - 0.9**update) / scale
    return landscape.best
