"""Train one PyTorch model on machines that are uneven, unreliable or slowly connected."""

import importlib
from typing import TYPE_CHECKING, Any

from paceline.codecs import (
    BF16,
    DGC,
    FP16,
    Factors,
    Fixed,
    OneBit,
    PowerSGD,
    Quantize,
    Strom,
    Threshold,
    TopK,
)
from paceline.errors import PacelineError, RunFailed, UsageError
from paceline.integrations import enable
from paceline.launcher import engines
from paceline.parallel.splits import Hybrid, Pipeline, TensorSplit
from paceline.strategies import (
    DCASGD,
    EASGD,
    SSP,
    Adaptive,
    Async,
    Auto,
    Backup,
    Delayed,
    DiLoCo,
    Downpour,
    Gossip,
    Hogwild,
    LocalSGD,
    Sandblaster,
    SmoothSwitch,
    Softsync,
    StreamingDiLoCo,
    Sync,
)
from paceline.version import __version__
from paceline.worker.placement import role

if TYPE_CHECKING:
    from paceline.api.joining import join
    from paceline.api.run import Run
    from paceline.cli.function import launch
    from paceline.optim.lars import LARS

__all__ = [
    "BF16",
    "DCASGD",
    "DGC",
    "EASGD",
    "FP16",
    "LARS",
    "SSP",
    "Adaptive",
    "Async",
    "Auto",
    "Backup",
    "Delayed",
    "DiLoCo",
    "Downpour",
    "Factors",
    "Fixed",
    "Gossip",
    "Hogwild",
    "Hybrid",
    "LocalSGD",
    "OneBit",
    "PacelineError",
    "Pipeline",
    "PowerSGD",
    "Quantize",
    "Run",
    "RunFailed",
    "Sandblaster",
    "SmoothSwitch",
    "Softsync",
    "StreamingDiLoCo",
    "Strom",
    "Sync",
    "TensorSplit",
    "Threshold",
    "TopK",
    "UsageError",
    "__version__",
    "enable",
    "join",
    "launch",
    "role",
]

# These need torch, which the command line must not wait for.
_LAZY = {
    "LARS": "optim.lars",
    "join": "api.joining",
    "launch": "cli.function",
    "Run": "api.run",
}


engines.prepare()


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'paceline' has no attribute {name!r}")
    return getattr(importlib.import_module(f"paceline.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return __all__
