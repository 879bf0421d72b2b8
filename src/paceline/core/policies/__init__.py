"""Strategies by name. A new one is a file here, a row below, and a row in the policy tests."""

from paceline.core import spec
from paceline.core.policies.adaptive import Adaptive
from paceline.core.policies.asynchronous import Async
from paceline.core.policies.backup import Backup
from paceline.core.policies.base import Strategy
from paceline.core.policies.dc_asgd import DCASGD
from paceline.core.policies.downpour import Downpour
from paceline.core.policies.easgd import EASGD
from paceline.core.policies.gossip import Gossip
from paceline.core.policies.hogwild import Hogwild
from paceline.core.policies.local_sgd import DiLoCo, LocalSGD
from paceline.core.policies.sandblaster import Sandblaster
from paceline.core.policies.smooth_switch import SmoothSwitch
from paceline.core.policies.softsync import Softsync
from paceline.core.policies.ssp import SSP
from paceline.core.policies.sync import Sync

_KINDS: tuple[type[Strategy], ...] = (
    Sync,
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
STRATEGIES = {kind.name: kind for kind in _KINDS}
BUILT_IN = frozenset(STRATEGIES)  # `paceline.experimental` adds a script's own to that table


def as_strategy(value: str | Strategy) -> Strategy:
    return spec.resolve(value, STRATEGIES, "strategy", "'async' or paceline.SmoothSwitch(step=500)")
