"""The *base model*: the frozen parameters that the script makes again whenever it is run.

A checkpoint has only their digests. It stores any parameter for which there is no such evidence.
"""

from collections.abc import Mapping
from typing import Any

from paceline.errors import UsageError
from paceline.state import pretrained, tree
from paceline.state.absent import is_absent
from paceline.state.frozen import LARGE, digest_of, is_dense
from paceline.state.replica import Replica
from paceline.state.stored import Stored


class BaseModel:
    """Args:
    alike: the summary of what all the processes that began the run had built alike, if there
        were several.
    independent: each process has built its own model, and has not inherited one.
    """

    def __init__(self, replica: Replica, alike: str | None, independent: bool) -> None:
        self._replica, self._model, self._frozen = replica, replica.model, replica.frozen
        built, tensors = self._frozen.first or self._frozen.digests(), self._frozen.parameters
        self._built = {n: built[n] for n, p in tensors.items() if is_absent(p) or is_dense(p.data)}
        self._known: dict[str, str] = {}
        self._source: str | None = None
        self._seed = self._frozen.seed
        self._searched = False
        if alike is not None:
            self.doubt(alike)
        if alike is not None and independent:
            # A small tensor may well be computed, and round otherwise on another processor.
            models = pretrained.transformers_in(self._model)
            loaded = {id(parameter) for each in models for parameter in each.parameters()}
            large = sum(tensors[name].nbytes for name in self._built) >= LARGE
            self._known = {
                n: d for n, d in self._built.items() if large or id(tensors[n]) in loaded
            }

    def record(self) -> dict[str, Any]:
        """For a checkpoint, of those that are still as they were built."""
        present = self._frozen.digests()
        if not self._searched:
            self._search({n: d for n, d in self._built.items() if present[n] == d})
        digests = {n: d for n, d in self._known.items() if present.get(n) == d}
        return self.state() | {"digests": digests}

    def state(self) -> dict[str, Any]:
        return {"digests": dict(self._known), "source": self._source, "seed": self._seed}

    def doubt(self, summary: str) -> None:
        """What another process has built otherwise, a resumed script might too."""
        shared = self._frozen.among(summary)
        self._built = {name: digest for name, digest in self._built.items() if name in shared}
        self._known = {name: digest for name, digest in self._known.items() if name in shared}

    def inherit(self, state: Mapping[str, Any]) -> None:
        """What the run knows, from a checkpoint or from the main worker."""
        self._known |= state["digests"]
        self._source = state["source"]

    def require(self, record: Mapping[str, Any]) -> dict[str, Stored]:
        """Raises `UsageError` if the script has built another base model than the checkpoint's.

        Returns copies of those of its tensors that an edited script no longer freezes.
        """
        present, named = self._frozen.digests(), self._replica.named()
        unfrozen = {name: named[name] for name in record["digests"].keys() - present}
        present = present | {name: digest_of(tensor) for name, tensor in unfrozen.items()}
        if wrong := [name for name, digest in record["digests"].items() if present[name] != digest]:
            seed = f"torch's seed was {record['seed']}, and is {self._seed}"
            facts = [f"The run's came from {record['source']}. "] * bool(record["source"])
            facts += [f"At join, {seed}. "] * (not facts and record["seed"] != self._seed)
            raise UsageError(
                f"the checkpoint is of another base model: {len(wrong)} of its "
                f"{len(record['digests'])} frozen tensors differ from the script's, such as "
                f"{wrong[0]}. {''.join(facts)}A checkpoint does not store them, so resume with "
                "the weights that the run began with, or choose another --out."
            )
        return dict(tree.spooled(unfrozen))

    def _search(self, digests: dict[str, str]) -> None:
        self._searched = True
        found: Mapping[str, object]
        if lender := self._replica.lender:  # it has read them from there
            found = dict.fromkeys(digests.keys() & lender.origin.from_files, lender.origin.source)
        else:
            found = pretrained.find_in_files(self._model, self._frozen.parameters, digests)
        self._known |= {name: digests[name] for name in found}
        self._source = ", ".join(sorted(set(map(str, found.values())))) or self._source
