"""Where all processes stop between passes, and take over whatever the main worker has changed."""

from collections.abc import Mapping

from paceline.coordinator.messages import Arrive, Blob, Parts, Share, name_of
from paceline.coordinator.outbox import Outbox
from paceline.coordinator.team import Team
from paceline.errors import RunFailed

SERVER_PARTS = ("model", "optimizer", "groups")


def first_difference(one: Mapping[str, str], other: Mapping[str, str]) -> str | None:
    return next((key for key in {**one, **other} if one.get(key) != other.get(key)), None)


def require_alike(traits: Mapping[int, Mapping[str, str]]) -> None:
    """Fail the run, naming the first trait on which two processes differ."""
    require_same({name_of(address): own for address, own in traits.items()})


def require_same(traits: Mapping[str, Mapping[str, str]]) -> None:
    (first, expected), *others = traits.items()
    for name, actual in others:
        if key := first_difference(expected, actual):
            raise RunFailed(
                f"{first} and {name} differ in {key}: "
                f"{expected.get(key, 'absent')} against {actual.get(key, 'absent')}. Every "
                "process must build the same model, settings and dataset; seed any random "
                "split, and pass local=True to run.batches for data that only one worker has."
            )


class Barrier:
    def __init__(self, team: Team, servers: list[int], joining: bool, out: Outbox) -> None:
        self.arrivals: dict[int, Arrive] = {}
        self.main_arrival: Arrive | None = None  # it holds even if that worker dies
        self._team = team
        self._servers = servers
        self._joining = joining
        self._out = out
        self._parts: dict[str, Blob] = {}
        self._digests: dict[str, str] = {}  # of the parts in hand
        self._asked: int | None = None
        self._sent_back: set[int] = set()

    @property
    def complete(self) -> bool:
        servers = len(self._servers) if self._joining else 0
        return len(self.arrivals) == len(self._team.live) + servers

    @property
    def missing(self) -> list[int]:
        expected = [*self._team.live, *(self._servers if self._joining else ())]
        return [address for address in expected if address not in self.arrivals]

    @property
    def edited(self) -> set[str]:
        edited = {name for arrival in self.arrivals.values() for name in arrival.edited}
        if self.main_arrival:  # what it sent before it died still applies, on servers too
            edited |= self._parts.keys() & self.main_arrival.edited
        return edited

    @property
    def frozen(self) -> str:
        """The summary of the frozen parameters that all who are here have alike."""
        words = [set(arrival.frozen.split()) for arrival in self.arrivals.values()]
        return " ".join(sorted(set.intersection(*words)))

    def arrive(self, address: int, arrival: Arrive) -> None:
        self.arrivals[address] = arrival
        if address == self._team.main and (self.main_arrival is None or address in self._sent_back):
            self.main_arrival = arrival
            self._parts = dict(arrival.parts)
            self._digests = {name: arrival.digests[name] for name in arrival.parts}

    def send_back(self, worker: int) -> None:
        """The worker will run more of its script, and come again with newer state."""
        del self.arrivals[worker]
        self._sent_back.add(worker)

    def take(self, address: int, shared: Parts) -> None:
        if address != self._asked:  # an earlier barrier asked, for a worker that then died
            return
        self._asked = None
        self._parts |= shared.parts
        self._digests |= {name: self.arrivals[address].digests[name] for name in shared.parts}

    def lose(self, worker: int) -> None:
        self.arrivals.pop(worker, None)
        if self._asked == worker:
            self._asked = None

    def align(self) -> bool:
        """Once all are here, send each process the parts in which it differs. True when done."""
        main = self._team.elect()
        digests = self.arrivals[main].digests | self._digests
        edited = self.edited
        needs: dict[int, list[str]] = {
            address: [
                name
                for name, digest in arrival.digests.items()
                if name in digests and (digest != digests[name] or name in edited)
            ]
            for address, arrival in self.arrivals.items()
        }
        for names in needs.values() if "model" in edited else ():
            if "weights" in names:  # they are for a comparison, which the edit would spoil
                names.remove("weights")
        if not self._joining:
            changed = [name for name in SERVER_PARTS if name in edited and name in digests]
            needs |= dict.fromkeys(self._servers, changed)
        if self.arrivals[main] is self.main_arrival:
            del needs[main]

        lacking = {name for names in needs.values() for name in names} - self._parts.keys()
        if lacking:
            if self._asked is None:
                self._asked = main
                self._out.send(main, Share(sorted(lacking), self.frozen))
            return False
        for address, names in needs.items():
            if names:
                self._out.send(address, Parts({name: self._parts[name] for name in names}))
        return True
