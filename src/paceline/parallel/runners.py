"""The runner of each way to split a model."""

from paceline.parallel.base import Runner, Station
from paceline.parallel.splits import Hybrid, Pipeline, Split, TensorSplit


def runner_for(split: Split, station: Station) -> Runner:
    """Each needs another part of torch that is slow to import."""
    match split:
        case Pipeline(schedule="pipedream"):
            from paceline.parallel.pipeline.dream import DreamRunner

            return DreamRunner(split, station)
        case Pipeline():
            from paceline.parallel.pipeline.runner import PipelineRunner

            return PipelineRunner(split, station)
        case TensorSplit():
            from paceline.parallel.tensor.runner import TensorRunner

            return TensorRunner(split, station)
    from paceline.parallel.tensor.hybrid import HybridRunner

    assert isinstance(split, Hybrid)
    return HybridRunner(split, station)
