"""Strategies by name. A new one is a file here, a row below, and a row in the policy tests."""

from paceline.coordinator import spec
from paceline.coordinator.policy import STRATEGIES, Strategy
from paceline.strategies.adaptive import Adaptive
from paceline.strategies.asynchronous import Async
from paceline.strategies.auto import Auto
from paceline.strategies.backup import Backup
from paceline.strategies.dc_asgd import DCASGD
from paceline.strategies.delayed import Delayed
from paceline.strategies.downpour import Downpour
from paceline.strategies.easgd import EASGD
from paceline.strategies.gossip import Gossip
from paceline.strategies.hogwild import Hogwild
from paceline.strategies.local_sgd import DiLoCo, LocalSGD
from paceline.strategies.sandblaster import Sandblaster
from paceline.strategies.smooth_switch import SmoothSwitch
from paceline.strategies.softsync import Softsync
from paceline.strategies.ssp import SSP
from paceline.strategies.streaming_diloco import StreamingDiLoCo
from paceline.strategies.sync import Sync

_KINDS: tuple[type[Strategy], ...] = (
    Sync,
    Auto,
    Delayed,
    StreamingDiLoCo,
    Async,
    SmoothSwitch,
    Adaptive,
    Backup,
    SSP,
    Softsync,
    DCASGD,
    Downpour,
    LocalSGD,
    DiLoCo,
    EASGD,
    Gossip,
    Hogwild,
    Sandblaster,
)
STRATEGIES.update({kind.name: kind for kind in _KINDS})
BUILT_IN = frozenset(STRATEGIES)  # `paceline.experimental` adds a script's own to that table


def as_strategy(value: str | Strategy) -> Strategy:
    return spec.resolve(value, STRATEGIES, "strategy", "'async' or paceline.SmoothSwitch(step=500)")
