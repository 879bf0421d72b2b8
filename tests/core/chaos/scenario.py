"""What a seed stands for: a strategy, a shape, data, and the kinds of fault that may strike."""

import dataclasses
from dataclasses import dataclass

from core import harness
from core.allreduce import SUMS

from paceline.strategies import as_strategy

VARIANTS = (
    "sync",
    "sync:via=server",
    "async",
    "smooth-switch:step=2",
    "adaptive",
    "backup",
    "ssp:bound=1",
    "softsync:n=2,look_ahead=true",
    "dc-asgd:adaptive=true",
    "downpour:fetch=3,push=2",
    "local-sgd:steps=2",
    "diloco:steps=4,balance=false",
    "easgd:steps=2",
    "gossip",
    "hogwild",
    "lbfgs",
    "sync:overlap=false",
    "sync:split=false",
    "sync:split=false,via=server",
    "sync:balance=false",
    "async:max_staleness=1",
    "smooth-switch:step=2,wait=false,buffer=mean",
    "smooth-switch:step=3,schedule=linear,count=updates,max_staleness=0",
    "ssp:bound=0,max_staleness=1",
    "downpour:fetch=2,push=3,max_staleness=1",
    "easgd:mode=sync,steps=2",
    "easgd:mode=lock-free,steps=3",
    "gossip:mode=pull,steps=2",
    "hogwild:max_staleness=1",
    "local-sgd:steps=2,via=allreduce",
    "diloco:steps=3,balance=false,via=allreduce",
)
SCALER = {
    "scale": 4.0,
    "growth_factor": 2.0,
    "backoff_factor": 0.5,
    "growth_interval": 3,
    "_growth_tracker": 0,
}


@dataclass
class Scenario(harness.Scenario):
    setup: float = 1.0
    save_steps: int | None = None
    save_seconds: float | None = None
    thrifty: bool = False
    most_inputs: int = 5000  # between two snapshots of the journal
    duplicates: float = 0.0  # the share of numbered messages that are sent twice

    @property
    def saves(self):
        return bool(self.save_steps or self.save_seconds)

    def __str__(self):
        plain = Scenario()
        changed = {k: v for k, v in vars(self).items() if v != getattr(plain, k) or k == "strategy"}
        return ", ".join(f"{key}={value}" for key, value in changed.items())


def draw(seed, rng):
    """Seeds take the variants in turn."""
    local = rng.random() < 0.2
    size = rng.choice([4, 6, 12])
    scenario = Scenario(
        strategy=VARIANTS[seed % len(VARIANTS)],
        workers=rng.choice([1, 2, 2, 3, 3, 3, 4, 4, 4, 5]),
        sizes=(size,) * rng.randint(3, 9) + (rng.randint(1, size),),
        local=tuple(rng.randint(0, 7) for _ in range(5)) if local else None,
        passes=rng.randint(2, 3),
        epochs=1 if local else rng.randint(1, 2),
        prefetch=0 if local else rng.choice([0, 0, 2]),
        attends=rng.random() < 0.3,
        edits=rng.choice([(), ("groups", "keep"), ("model",)]),
        checks_data=not local and rng.random() < 0.3,
        latency=rng.choice([0.01, 0.1, 0.3]),
        slowness=tuple(rng.choice([0.1, 0.3, 0.3, 0.8]) for _ in range(4)),
        save_steps=rng.choice([None, None, 1, 3, 5]),
        save_seconds=rng.choice([None, 2.0]),
        thrifty=rng.random() < 0.2,
        write_time=rng.choice([0.05, 0.5, 2.0]),
        most_inputs=rng.choice([60, 200, 5000]),
        duplicates=rng.choice([0.0, 0.0, 0.1]),
        scaler=SCALER if rng.random() < 0.15 else None,
    )
    return _shape(scenario, rng)


def reshape(scenario, rng):
    """For a run that goes on from a checkpoint."""
    strategy, workers = scenario.strategy, scenario.workers
    if "split=false" not in strategy:  # whose updates depend on the number of workers
        workers = rng.randint(1, 5)
        if rng.random() < 0.25:
            strategy = rng.choice([v for v in VARIANTS if v != "lbfgs" and "split" not in v])
    return _shape(dataclasses.replace(scenario, strategy=strategy, workers=workers), rng)


def _shape(scenario, rng):
    exchange = as_strategy(scenario.strategy)._exchanges()[0]
    served = exchange == "server"
    return dataclasses.replace(
        scenario,
        servers=rng.choice([1, 1, 2, 3]) if served else 0,
        replicas=rng.choice([1, 2, 2]) if served else 1,
        hosts="a" if exchange == "shared" else rng.choice(["a", "ab", "aab", "abcde"]),
        flat=rng.random() < 0.7,
        round_trip=0.0 if exchange == "shared" else rng.choice([0.0, 0.1, 1.0]),
        sums=rng.choice(SUMS),
        clip=served and rng.random() < 0.3,
        peeks=served and rng.random() < 0.15,
        min_workers=rng.randint(1, scenario.workers) if rng.random() < 0.3 else 1,
    )
