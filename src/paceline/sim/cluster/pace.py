"""How long a machine takes over each lease. Simulated and paced runs draw the same delays."""

from random import Random

from paceline.sim.cluster.description import Machine


class Pace:
    def __init__(self, machine: Machine, seed: int, rank: int) -> None:
        self._machine = machine
        self._random = Random(f"{seed} {rank}")

    def busy(self, batches: float, measured: float) -> float:
        """For a lease of so many loader `batches`, which took the script `measured` seconds."""
        machine = self._machine
        compute = measured if machine.compute is None else machine.compute * batches
        delay = machine.delay.draw(self._random) if machine.delay and batches else 0.0
        return compute / machine.speed + delay
