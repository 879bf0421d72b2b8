"""Keeps the attributes of the model's modules alike in all processes of a group.

What the script changes goes from the lead to all. What `forward` writes goes to the lead, and from
there to the processes that have not written it themselves. A large write stays where it is until
the script looks at it. If a value cannot travel, the others' copies are *stale*, and reading one is
refused.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from paceline.errors import UsageError
from paceline.parallel import access
from paceline.parallel.base import LEAD, Station
from paceline.parallel.exchange.changes import MISSING, Changed, Changes, Place
from paceline.parallel.exchange.copies import Copies, Unsendable
from paceline.parallel.objects import SHORT, flat
from paceline.parallel.sequential import segments_of
from paceline.state import tree
from paceline.state.replica import Replica

_MOST = 1 << 20  # bytes that a follower sends unasked, of one attribute at a step
_MOST_RELAYED = 1 << 16  # and that the lead passes on
_FIRST_RUNS = 2  # around which large values are read in full

_IN_INIT = "Make it before join, or keep numbers, tensors, containers and plain objects there."
_AS_INPUT = "Return it from forward, or pass it in x."
_IN_BUFFER = "Keep it in a persistent buffer, or hand it on with the layer's output."


class _Value(NamedTuple):
    cache: bool  # whether it is a buffer that is not persistent
    names: list[str]
    form: Any  # encoded, or None if the attribute has been deleted


Entry = _Value | str  # or why there is none
Entries = dict[Place, Entry]


class Attributes:
    """`apart` says that the processes run different modules, and not all of them each."""

    fetch: Callable[[], None]  # on the lead: has the group call `gather`

    def __init__(self, station: Station, replica: Replica, apart: bool) -> None:
        self.running = False
        self.flat: dict[Place, Any] = {}  # the values that are, as of the lead's latest `edits`
        self.edited: list[Place] = []  # the others that were among those, if a trace could differ
        self._mail, self._apart, model = station.mail, apart, replica.model
        self._paths, self.modules = map(list, zip(*model.named_modules(), strict=True))
        persistent = {replica.layout.entries[index].name for index in replica.buffers}
        state: dict[str, Any] = dict([*model.named_modules(), *model.named_parameters()])
        state |= {name: buffer for name, buffer in model.named_buffers() if name in persistent}
        fixed = set(map(id, state.values()))
        self._changes = changes = Changes(self.modules, fixed)
        self._unsent = set(changes.quick())  # the script's edits
        changes.hidden()
        for place, watch in (changes.watches | changes.thorough).items():
            state |= {f"{place}{path}": node for path, node in watch.paths.items()}
            if watch.long or watch.attached:  # every process has made its own
                self._unsent.remove(place)
        trained = set(map(id, replica.parameters)) - fixed
        self._copies = Copies(state, fixed, trained, station.mail.position)
        self._layers = {
            module: segment.name
            for segment in (segments_of(model) if apart else ())
            for outer in segment.modules.values()
            for module in outer.modules()
        }
        self._runs = 0
        self._rested = self._in_loss = False
        self._stale: dict[Place, str] = {}  # with the cause and the fix
        self._read: set[Place] = set()  # of those that have a listener
        self._assigned: set[Place] = set()  # of those that were stale or elsewhere
        self._digests: dict[Place, object] = {}
        self._postponed: set[Place] = set()  # to be sent again after the model has been whole
        self._writers: dict[Place, set[int]] = {}  # in the latest run
        self._elsewhere: dict[Place, int] = {}  # with the process that has the value
        self._listen(place for place, watch in changes.watches.items() if watch.long)

    def edits(self) -> dict[Place, tuple[list[int], Entry]]:
        """On the lead, before a run. Each comes with the processes that must leave it alone."""
        places = self._script_changes()
        if self._rested or self._runs < _FIRST_RUNS:
            places |= self._changes.hidden() | (self._postponed if self._rested else set())
        self._postponed -= places
        found = {
            place: (sorted(writers), self._written_entry(place, _MOST_RELAYED))
            for place, writers in self._writers.items()
            if place not in places and not writers.issuperset(self._mail.peers)
        }
        found |= {place: ([], self._edited_entry(place)) for place in sorted(places)}
        self.edited = [place for place, (_, entry) in found.items() if self._note(place, entry)]
        self._unsent, self._rested = set(), False
        return found

    def imitate(self, edits: dict[Place, tuple[list[int], Entry]]) -> None:
        """On a follower."""
        position = self._mail.position
        self._take({at: entry for at, (spared, entry) in edits.items() if position not in spared})

    def writes(self) -> Entries:
        """After a run. The lead's need not travel, nor any if it has run every module itself."""
        changed = self._changes.quick()
        self._refuse_shared(changed)
        places, self._assigned = changed.keys() | self._assigned, set()
        self._runs += 1
        if self._runs <= _FIRST_RUNS:
            places |= self._changes.hidden()
        if self._mail.position == LEAD or not self._apart:
            return dict.fromkeys(places, "")
        return {place: self._written_entry(place, _MOST) for place in sorted(places)}

    def merge(self, writes: list[Entries]) -> None:
        """On the lead: take what the others have written, in modules where it wrote nothing."""
        own, theirs = {number for number, _ in writes[LEAD]}, Entries()
        self._writers = defaultdict(set)
        for position, entries in enumerate(writes):
            for place, entry in entries.items():
                self._writers[place].add(position)
                if self._apart and place[0] not in own:
                    self._listen([place])
                    if isinstance(entry, str):
                        self._elsewhere[place] = position
                    else:
                        theirs[place] = entry
        self._take(theirs)

    def wanted(self, whole: bool) -> tuple[dict[Place, int], list[Place] | None] | None:
        """On the lead: the arguments for `gather`, if there is any need for that."""
        self._script_changes()
        self._rested |= whole
        missed = sorted(self._changes.hidden() - self._unsent) if whole else None
        self._unsent.update(missed or ())
        large = whole and self._changes.thorough
        return (dict(self._elsewhere), missed) if self._elsewhere or large else None

    def gather(self, wanted: dict[Place, int], missed: list[Place] | None) -> None:
        """Bring the lead up to date. `missed` are edits that it has noticed only now."""
        mail = self._mail
        if mail.position == LEAD:
            for peer in mail.peers:
                entries = mail.take(peer, "attributes")
                self._take({at: entry for at, entry in entries.items() if at not in self._unsent})
            if missed is not None:
                self._changes.hidden()  # from which the script's next edits will differ
            return
        own = set() if missed is None else self._changes.hidden()
        for place in set(missed or ()) - own:
            watch = self._changes.watches.get(place)
            if place in self._read or not (watch and watch.long):
                raise UsageError(
                    f"the script changed {self._name(place)} during an epoch, in a way that shows "
                    "only when all of it is read, and other processes of parallel= went on with "
                    "the old value. Change it between epochs, or make it a tensor and write to "
                    "that without .data."
                )
        places = {at for at, holder in wanted.items() if holder == mail.position}
        places |= own if self._apart else set()
        mail.post(LEAD, "attributes", {place: self._entry(place) for place in sorted(places)})

    @contextmanager
    def in_loss(self) -> Iterator[None]:
        self._in_loss = True
        try:
            yield
        finally:
            self._in_loss = False

    def _script_changes(self) -> set[Place]:
        self._unsent |= self._changes.quick().keys() | self._assigned
        self._assigned = set()
        for place in self._unsent & self._elsewhere.keys():
            raise UsageError(
                f"the script changed what {self._name(place)} held, by another name, while "
                "another process of parallel= had a newer value. Reach it through its module."
            )
        return self._unsent

    def _entry(self, place: Place) -> Entry:
        cache = place[1] in self.modules[place[0]]._non_persistent_buffers_set
        if (value := self._changes.value(place)) is MISSING:
            return _Value(cache, [], None)
        try:
            names, form = self._copies.describe(place, value)
        except Unsendable as stuck:
            return _stuck(stuck)
        return _Value(cache, names, tree.encode(form))

    def _edited_entry(self, place: Place) -> Entry:
        watch = self._changes.watches.get(place)
        if watch and watch.attached:
            return f"holds a result whose gradient would be lost. Detach it. {_AS_INPUT}"
        if watch and (watch.long or watch.large) and self._runs and not self._rested:
            self._postponed.add(place)
            if watch.long:
                return (
                    f"has over {SHORT:,} items, and the script has changed it during an epoch. "
                    "Change it between epochs, or make it a tensor."
                )
        return self._entry(place)

    def _written_entry(self, place: Place, most: int) -> Entry:
        watch = self._changes.watches.get(place)
        if place in self._stale or place in self._elsewhere:
            watch, most = None, 0
        if not most or (watch and (watch.attached or watch.long or watch.nbytes > most)):
            return f"has been written by forward or loss_fn in another process. {_IN_BUFFER}"
        return self._entry(place)

    def _note(self, place: Place, entry: Entry) -> bool:
        """Returns whether a value that is not flat differs from the last, as a trace sees it."""
        before, value = self._digests.pop(place, None), self._changes.value(place)
        if flat(value):
            self.flat[place] = value
            return False
        self.flat.pop(place, None)
        if isinstance(entry, str):
            self._digests[place] = entry
        else:
            shape = getattr(value, "shape", None)
            self._digests[place] = shape if entry.cache else tree.digest(entry.form)
        return self._digests[place] != before

    def _take(self, entries: Entries) -> None:
        for place, entry in entries.items():
            self._elsewhere.pop(place, None)
            self._stale.pop(place, None)
            try:
                if isinstance(entry, str):
                    self._stale[place] = entry
                else:
                    self._set(place, _Value(*entry))
            except Unsendable as stuck:
                self._stale[place] = _stuck(stuck)
        self._listen(entries.keys() & self._stale.keys())
        if entries:
            watches = self._changes.watches
            self._listen(at for at in self._changes.quick() if at in watches and watches[at].long)

    def _set(self, place: Place, entry: _Value) -> None:
        module, key = self.modules[place[0]], place[1]
        if entry.form is None:
            module.__dict__.pop(key, None)
            if key in module._non_persistent_buffers_set:
                module._buffers.pop(key, None)
            return
        leads = self._mail.position == LEAD
        value = self._copies.rebuild(place, entry.names, tree.decode(entry.form), leads)
        if entry.cache:
            module._non_persistent_buffers_set.add(key)
        (module._buffers if entry.cache else module.__dict__)[key] = value
        self._changes.thorough.pop(place, None)

    def _listen(self, places: Iterable[Place]) -> None:
        for place in places:
            access.listen(self.modules[place[0]], place[1], partial(self._used, place))

    def _used(self, place: Place, reads: bool) -> None:
        if not reads:
            if (self._stale.pop(place, None), self._elsewhere.pop(place, None)) != (None, None):
                self._assigned.add(place)
            return
        self._read.add(place)
        module, name = self.modules[place[0]], self._name(place)
        if self._in_loss and LEAD not in self._writers.get(place, (LEAD,)) and self._apart:
            raise UsageError(
                f"loss_fn= reads {name}, which forward writes in another process of the pipeline, "
                "so it would get an old value. Return it from forward."
            )
        if self.running and not self._layers and place[1] in module._non_persistent_buffers_set:
            return  # a trace needs only its shape
        if place in self._elsewhere and not self.running:
            self.fetch()
        if place in self._stale or place in self._elsewhere:
            why = self._stale.get(place) or self._written_entry(place, 0)
            raise UsageError(f"a process of parallel= reads {name}, which {why}")

    def _refuse_shared(self, changed: Changed) -> None:
        users: dict[int, Place] = {}
        for place, ids in changed.items() if self._layers else ():
            for other in {users.setdefault(each, place) for each in ids}:
                layers = [self._layers.get(self.modules[number]) for number, _ in (other, place)]
                if all(layers) and layers[0] != layers[1]:
                    raise UsageError(
                        f"forward or loss_fn changes an object that {self._name(other)} and "
                        f"{self._name(place)} share, and a pipeline may run those layers in "
                        "different processes. Hand the value on with the layer's output, or "
                        "change it in the loop's body."
                    )

    def _name(self, place: Place) -> str:
        return f"the attribute {self._paths[place[0]]}.{place[1]}".replace(" .", " ")


def _stuck(stuck: Unsendable) -> str:
    return f"holds {stuck}, and that cannot reach other processes. {_IN_INIT}"
