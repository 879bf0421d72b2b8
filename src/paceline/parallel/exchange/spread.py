"""The lead's access to the training state that its group holds, for checkpoints and joiners.

The optimizer's state is with the holders of its parameters, with the lead's optimizers once the
script has looked at it, or in files: before the model has been placed, and after the run.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Set
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from paceline.comm.base import TrainContext
from paceline.comm.held import HeldState
from paceline.coordinator.pauses import Saved
from paceline.errors import UsageError
from paceline.parallel.exchange.holders import GroupHolders
from paceline.parallel.exchange.lead import Lead
from paceline.parallel.exchange.share import State
from paceline.recovery.checkpoint.parts import CheckpointPart, Outline
from paceline.state import tree
from paceline.state.absent import is_absent
from paceline.state.optimizers import keyed
from paceline.state.stored import Spool, loaded
from paceline.torch_internals import tree_leaves

_CPU = torch.device("cpu")


class SpreadState(HeldState):
    """Args:
    settle: gives the holders the script's edits, and ends any micro-batches in flight.
    gather: lets the script read all weights.
    """

    whole = False

    def __init__(
        self,
        context: TrainContext,
        lead: Lead,
        settle: Callable[[], None],
        gather: Callable[[], None],
    ) -> None:
        super().__init__(context.optimizers, context.remote_state)
        self.holders: GroupHolders | None = None  # once the model has been placed
        self._lead, self._settle, self._gather = lead, settle, gather
        replica = context.replica
        self._stepped = {
            entry.name: p
            for entry, p in zip(replica.layout.entries, replica.parameters, strict=False)
        }
        self._names = {id(parameter): name for name, parameter in self._stepped.items()}
        self.in_parts = self._stepped | replica.fixed
        self._in_files: dict[str, State] | None = None

    @property
    def lent(self) -> bool:
        """Whether the script's optimizers have none of their state."""
        return self._remote_state.lent_to(self._fetch)

    @property
    def deferred(self) -> Set[Tensor]:
        """All, if the optimizers save and load each parameter's state as it is."""
        divisible = all(map(_saves_as_it_is, self._optimizers.members))
        return set(self._stepped.values()) if divisible else set()

    def lend(self) -> None:
        self._remote_state.lend(self._fetch)

    def expect(self, dumps: Iterable[list[dict[str, Any]]]) -> None:
        """Their state stays in its files until the model has been placed."""
        if not self.deferred:
            return
        members, self._in_files = self._optimizers.members, {}
        for member, dump in (pair for each in dumps for pair in zip(members, each, strict=True)):
            for key, parameter in keyed(member, dump).items():
                if key in dump["state"]:
                    self._in_files[self._names[id(parameter)]] = dump["state"][key]
        self.lend()

    def hand_out(self) -> None:
        """Give the holders any state that is elsewhere."""
        member, states = self._lead.member, self._in_files
        if not self.lent:
            self._remote_state.end()
            members = self._optimizers.members
            states = {
                name: members[owner].state.pop(self._stepped[name], {})
                for name, owner in member.share.owners.items()
            }
            member.unplaced = states.pop
        elif states is not None:
            member.unplaced = lambda name: loaded(states.pop(name, {}), _CPU)
        if states is not None:
            self._in_files = None
            self._lead.order("scatter_state")
            self.lend()

    def retire(self) -> None:
        """The other processes are about to end. The script may yet look at the state."""
        if not self.lent:
            self._remote_state.end()
        elif self._in_files is None:
            spool = Spool()
            self._in_files = {n: tree.spooled(self._state_of(n), spool) for n in self._stepped}

    def outline(self, with_optimizers: bool, for_joiner: bool = False) -> dict[str, Any]:
        optimizers, keys = self._optimizers, None
        if self.lent and self.deferred:
            self._remote_state.cancel()
            dumps = optimizers.dump()
            self.lend()
            keys = [
                {self._names[id(parameter)]: key for key, parameter in keyed(*pair).items()}
                for pair in zip(optimizers.members, dumps, strict=True)
            ]
        else:  # the script has fetched it, or its optimizer must see it all
            dumps = self.dump_optimizers()
        count = len(self.in_parts) if for_joiner else self._writers
        return {"optimizers": dumps, "parts": Outline(count=count, keys=keys)}

    def gather_for(self, states: Callable[[], object]) -> None:
        try:
            elsewhere = any(map(is_absent, tree_leaves(states())))
        except UsageError:
            elsewhere = True
        if elsewhere:
            self._gather()

    @property
    def _writers(self) -> int:
        return self._lead.mail.size if self.holders else 1

    def save(self, token: str, omitted: Collection[str]) -> Callable[[], list[Saved]]:
        """Each process writes its own."""
        with_state, mail, writers = self.lent, self._lead.mail, range(self._writers)
        if self.holders:
            self._settle()
            self._lead.order("save", token, list(omitted), with_state)
        else:
            model = {name: p for name, p in self.in_parts.items() if name not in omitted}
            states = (with_state and self._in_files) or {}
            self._lead.member.write_part(token, CheckpointPart(model=model, state=states, cuts={}))
        return lambda: [Saved(token, *mail.take(each, ("saved", token))) for each in writers]

    def parts(self, weights: Collection[str]) -> Iterator[CheckpointPart]:
        """One for each parameter, which is fetched when it is asked for."""
        if self.holders:
            self._settle()
        for name, parameter in self.in_parts.items():
            part = CheckpointPart(model={}, state={}, cuts={})
            if name in weights:
                part["model"][name] = self.holders.fetch(name) if self.holders else parameter
            if self.lent and name in self._stepped and (state := self._state_of(name)):
                part["state"][name] = state
            yield part

    def _state_of(self, name: str) -> State:
        if self._in_files is not None:
            return self._in_files.get(name, {})
        assert self.holders
        return self.holders.fetch_state(name)

    def _fetch(self) -> None:
        for optimizer in self._optimizers.members:
            for parameter in (p for group in optimizer.param_groups for p in group["params"]):
                if state := self._state_of(self._names[id(parameter)]):
                    optimizer.state[parameter] = state if self._in_files is None else loaded(state)


def _saves_as_it_is(optimizer: Optimizer) -> bool:
    methods = ("state_dict", "load_state_dict")
    hooks = [f"_optimizer_{name}_{when}_hooks" for name in methods for when in ("pre", "post")]
    own = (getattr(type(optimizer), name) is not getattr(Optimizer, name) for name in methods)
    return not (any(own) or any(getattr(optimizer, name, None) for name in hooks))
