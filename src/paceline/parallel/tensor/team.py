"""The collectives of a group, and a DeviceMesh over them.

They travel as mail. So a wait ends when a peer is lost, which one inside gloo may not, no socket is
added, and `torch.distributed`'s default group stays the script's.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d
from torch.distributed.device_mesh import DeviceMesh

from paceline.errors import UsageError
from paceline.parallel.base import LEAD, Station
from paceline.parallel.tensor.dense import shard_sizes

_LABEL = "tensor"  # one for all letters, so that processes which part ways notice, and do not hang
_GROUP: Any = "paceline-tensor"  # always the same, since DTensor's caches keep an earlier mesh
_PROBES = 64
_TOLERANCE = 0.1  # unlike processors round differently, in bfloat16 too


class TensorGroup:
    def __init__(self, station: Station) -> None:
        self._mail, self._device = station.mail, station.device
        self.position, self.size = station.mail.position, station.mail.size
        self.waited = 0.0  # seconds, in all
        self._together = False
        self._probes: list[tuple[str, Tensor]] = []
        self._group = _MailProcessGroup(self)
        self.mesh = DeviceMesh(
            station.device.type,
            list(range(self.size)),
            mesh_dim_names=("paceline",),
            _init_backend=False,
            _rank=self.position,
        )
        self.mesh._dim_group_names = [_GROUP]

    @contextmanager
    def together(self) -> Iterator[None]:
        """While all processes run the same code. Only then may there be a collective."""
        c10d._register_process_group(_GROUP, self._group)
        self._together = True
        try:
            yield
        finally:
            self._together = False
            c10d._unregister_process_group(_GROUP)

    def require_together(self) -> None:
        if not self._together:
            raise UsageError(
                "an activation of a split layer was used outside the model's forward, where the "
                "other processes do not take part. Return it from the model, and use the output."
            )

    def post(self, peer: int, what: str, value: object) -> None:
        self._mail.post(peer, _LABEL, (what, value))

    def take(self, peer: int, what: str) -> Any:
        start = time.perf_counter()
        theirs, value = self._mail.take(peer, _LABEL)
        self.waited += time.perf_counter() - start
        if theirs != what:
            raise UsageError(
                f"the processes of a group took different paths through the model: {self.position} "
                f"is at {what}, and {peer} at {theirs}. All must run the same code, so add hooks "
                "and change modules before paceline.join."
            )
        return value

    def from_lead(self, what: str, value: Any) -> Any:
        if self.position != LEAD:
            return self.take(LEAD, what)
        for peer in self._mail.peers:
            self.post(peer, what, value)
        return value

    def trade(self, what: str, pieces: Sequence[Tensor]) -> list[Tensor]:
        """Give each process its piece, and get one from each. They may be changed afterwards."""
        self.require_together()
        for peer in self._mail.peers:
            self.post(peer, what, pieces[peer].detach().to("cpu", copy=True))
        return [
            piece if peer == self.position else self.take(peer, what).to(self._device)
            for peer, piece in enumerate(pieces)
        ]

    def expect_alike(self, name: str, tensor: Tensor) -> None:
        """Note a few values of what every process should have computed alike."""
        if tensor.is_floating_point() and tensor.layout == torch.strided:
            values = tensor.detach().flatten()[:: tensor.numel() // _PROBES | 1]
            self._probes.append((name, values.float().nan_to_num(0, 0, 0)))

    def confirm_alike(self) -> None:
        probes, self._probes = self._probes, []
        mine = torch.cat([torch.empty(0, device=self._device), *(values for _, values in probes)])
        for theirs in self.trade("the end of backward", [mine] * self.size):
            if torch.equal(theirs, mine):
                continue
            if theirs.shape != mine.shape:
                raise _unlike("the shapes of activations")
            others = theirs.split([len(values) for _, values in probes])
            for (name, values), other in zip(probes, others, strict=True):
                if (values - other).norm() > _TOLERANCE * torch.max(values.norm(), other.norm()):
                    raise _unlike(name)

    def part(self, whole: Tensor) -> Tensor:
        """This process's columns, as a view."""
        sizes = shard_sizes(whole.shape[-1], self.size)
        return whole.narrow(-1, sum(sizes[: self.position]), sizes[self.position])

    def gather(self, part: Tensor, width: int) -> Tensor:
        what = f"a gather of {[*part.shape[:-1], width]}"
        return torch.cat(self.trade(what, [part] * self.size), -1).contiguous()

    def scatter_sum(self, what: str, pieces: Sequence[Tensor]) -> Tensor:
        """The sum of all processes' pieces for this one. The order of the terms is fixed."""
        first, *others = self.trade(what, pieces)
        return sum(others, first)

    def allreduce(self, tensor: Tensor) -> Tensor:
        """Every process gets the same bits."""
        what = f"a sum of {list(tensor.shape)}"
        if self.size <= 2:  # the same bytes, in one trip
            return self.scatter_sum(what, [tensor] * self.size)
        mine = self.scatter_sum(what, tensor.flatten().tensor_split(self.size))
        return torch.cat(self.trade(what, [mine] * self.size)).view(tensor.shape)


def _unlike(name: str) -> UsageError:
    return UsageError(
        f"the processes of a group disagree on {name}, which all must compute alike. Draw random "
        "numbers in forward from the global generators, and let it read nothing that the script "
        "changes after paceline.join but modules' attributes and buffers."
    )


class _MailProcessGroup(dist.ProcessGroup):
    """As much of one as DTensor needs for these layers."""

    def __init__(self, team: TensorGroup) -> None:
        super().__init__(team.position, team.size)  # type: ignore[call-arg, arg-type]
        self._team = team

    def allreduce(self, tensors: list[Tensor], options: Any = None) -> Any:  # type: ignore[override]
        for tensor in tensors:
            tensor.copy_(self._team.allreduce(tensor))
        done: torch.futures.Future[list[Tensor]] = torch.futures.Future()
        done.set_result(tensors)
        return c10d._create_work_from_future(done)  # type: ignore[attr-defined]
