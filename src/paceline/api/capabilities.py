"""Which models and optimizers go with which exchange: one table, consulted at `join`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from torch import nn
from torch.optim import LBFGS, SGD, SparseAdam

from paceline.api.splitting import state_factor
from paceline.codecs.pairings import why_not
from paceline.comm.base import TrainContext
from paceline.comm.server.ownership import largest_share
from paceline.coordinator import packing
from paceline.coordinator.messages import ExchangeName
from paceline.coordinator.policy import Strategy
from paceline.errors import UsageError
from paceline.optim import look_ahead
from paceline.state.optimizers import Optimizers
from paceline.state.replica import Replica
from paceline.strategies import BUILT_IN, EASGD, Auto, Sandblaster, Sync
from paceline.strategies.background import Background
from paceline.worker.placement import Placement, Simulation

Setting = Literal["allreduce", "one server", "several servers", "shared", "gossip"]
_SERVERS: tuple[Setting, ...] = ("one server", "several servers")


@dataclass(frozen=True)
class Restriction:
    applies: Callable[[TrainContext], bool]
    settings: tuple[Setting, ...]
    text: str
    refused: bool = True  # or only remarked on


def _embeddings(replica: Replica) -> list[nn.Embedding | nn.EmbeddingBag]:
    modules = replica.model.modules()
    return [module for module in modules if isinstance(module, nn.Embedding | nn.EmbeddingBag)]


def _uses(context: TrainContext, kind: type) -> bool:
    return any(isinstance(member, kind) for member in context.optimizers.members)


def _lbfgs(context: TrainContext) -> bool:
    return isinstance(context.strategy, Sandblaster)


def _sets(context: TrainContext, option: str) -> bool:
    return any(group.get(option) for group in context.optimizers.groups)


LIMITS = (
    Restriction(
        lambda context: (
            (
                _uses(context, SparseAdam)
                or any(layer.sparse for layer in _embeddings(context.replica))
            )
            and not context.strategy._own_optimizer  # whose pushes are dense
        ),
        ("allreduce",),
        "allreduce cannot carry sparse gradients. Use sync:via=server.",
    ),
    Restriction(
        lambda context: any(layer.max_norm is not None for layer in _embeddings(context.replica)),
        ("allreduce", "shared", "gossip", *_SERVERS),
        "an embedding with max_norm= rewrites its weights in forward, on one worker only. "
        "Normalise them in optimizer.register_step_post_hook instead.",
    ),
    Restriction(
        lambda context: context.strategy._own_optimizer and not context.optimizers.stock,
        ("allreduce", "shared", "gossip", *_SERVERS),
        "under this strategy each worker steps an optimizer of its own, which must be known to "
        "step in place and keep all its state by parameter: one of torch's own but LBFGS, or LARS, "
        "without hooks. Use downpour, whose servers step any optimizer.",
    ),
    Restriction(
        lambda context: _uses(context, LBFGS),
        ("several servers",),
        "LBFGS takes inner products over all parameters, which one server must hold. Use "
        "--servers 1.",
    ),
    Restriction(
        lambda context: not context.optimizers.stock,
        ("several servers",),
        "each server steps the optimizer with the gradients of its own tensors alone. If this "
        "optimizer or its hooks combine several tensors, as in a global norm, use --servers 1.",
        refused=False,
    ),
    Restriction(
        lambda context: any(device.type != "cpu" for device in context.replica.devices),
        ("shared",),
        "this strategy shares the CPU's memory, and the model is on another device. Use async, or "
        "easgd:mode=async.",
    ),
    Restriction(
        lambda context: (
            isinstance(context.strategy, EASGD)
            and context.strategy.momentum > 0
            and any(map(look_ahead.has_momentum, context.optimizers.members))
        ),
        ("shared", *_SERVERS),
        "easgd:momentum= would multiply the optimizer's own momentum. Use one of the two.",
    ),
    Restriction(
        lambda context: not context.optimizers.stock,
        ("shared",),
        "hogwild needs an optimizer that is known to step in place: one of torch's own, without "
        "hooks. Use async.",
    ),
    Restriction(
        lambda context: (
            _lbfgs(context) and (_sets(context, "weight_decay") or _sets(context, "maximize"))
        ),
        _SERVERS,
        "the strategy lbfgs minimises the loss that run.step is given, and would ignore the "
        "optimizer's weight_decay and maximize. Set weight_decay=0, and put both in the loss.",
    ),
    Restriction(
        lambda context: _lbfgs(context) and context.clip_norm is not None,
        _SERVERS,
        "the strategy lbfgs needs true gradients, and limits its steps itself. Remove clip_norm=.",
    ),
    Restriction(
        lambda context: _lbfgs(context) and any(p.is_complex() for p in context.replica.parameters),
        _SERVERS,
        "the strategy lbfgs needs real parameters. Store complex ones with torch.view_as_real.",
    ),
    Restriction(
        _lbfgs,
        _SERVERS,
        "lbfgs makes one update an epoch. The optimizer only names the parameters: its rate, its "
        "schedule and its hooks have no effect.",
        refused=False,
    ),
    Restriction(
        lambda context: (
            context.strategy._looks_ahead
            and not context.strategy._probes
            and not any(map(look_ahead.has_momentum, context.optimizers.members))
        ),
        _SERVERS,
        "look_ahead has no effect here: it follows the momentum of torch's SGD, Adam, AdamW and "
        "RMSprop, and of LARS.",
        refused=False,
    ),
)


def _plain_sgd(context: TrainContext) -> bool:
    members = context.optimizers.members
    usual = not (_sets(context, "dampening") or _sets(context, "maximize"))
    return context.optimizers.stock and usual and all(type(member) is SGD for member in members)


def _codec_refusal(context: TrainContext, exchange: ExchangeName) -> str | None:
    if context.codec is None:
        return None
    if reason := why_not(context.codec, context.strategy, exchange):
        return f"{context.codec.name} does not go with {context.strategy}: {reason}"
    if any(parameter.is_complex() for parameter in context.replica.parameters):
        return "codecs need real parameters. Store complex ones with torch.view_as_real."
    sparse = any(layer.sparse for layer in _embeddings(context.replica))
    if context.codec._takes_momentum and (sparse or not _plain_sgd(context)):
        return (
            f"{context.codec.name} applies the momentum itself, so it needs torch.optim.SGD "
            "without dampening, maximize or hooks, and dense gradients. Use top-k, which suits any."
        )
    return None


def obstacle_to_background(
    replica: Replica, optimizers: Optimizers, split: object, micro_batch: int | None
) -> str | None:
    """What keeps workers from averaging their weights in the background, with the fix."""
    obstacles = {
        "parallel=, whose groups share gradients": split,
        "micro_batch=. Accumulate by counting batches instead": micro_batch,
        "sparse gradients. Use sparse=False": any(layer.sparse for layer in _embeddings(replica)),
        "complex parameters. Store them with torch.view_as_real": any(
            parameter.is_complex() for parameter in replica.parameters
        ),
        "an optimizer that may keep a copy of the weights. Use one of torch's own but LBFGS, or "
        "LARS, without hooks": not optimizers.stock,
    }
    return next((text for text, applies in obstacles.items() if applies), None)


def choose_strategy(
    strategy: Strategy,
    obstacle: str | None,
    place: Placement | Simulation | None,
    remarks: list[str],
) -> Strategy:
    """The one that was asked for, unless that would average in the background and cannot."""
    if not (isinstance(strategy, Background) and place):
        return strategy
    if obstacle and isinstance(strategy, Auto):
        remarks.append(f"auto stays with sync, since its other methods do not go with {obstacle}")
        return Sync(balance=strategy.balance)
    if obstacle:
        raise UsageError(f"{strategy.name} does not go with {obstacle}.")
    if isinstance(place, Placement) and place.job.cluster and place.job.cluster.linked:
        raise UsageError(
            f"a paced run sleeps for its links in every batch, which {strategy.name} would not. "
            "Use paceline simulate, or take bandwidth and latency out of the cluster file."
        )
    return strategy


def require_returnable(context: TrainContext, servers: int) -> None:
    """Each server's part of the optimizer's state comes back in one message, at the very end."""
    state = (
        context.replica.trained_bytes
        * largest_share(context.replica.layout, servers)
        * state_factor(context.optimizers.members)
    )
    if state > packing.LARGEST_MESSAGE and not context.strategy._own_optimizer:
        raise UsageError(
            f"a server would hold about {state:,.0f} bytes of the optimizer's state, and the limit "
            f"is {packing.LARGEST_MESSAGE:,}. Use more --servers, and split any tensor that is "
            "larger than a server's share."
        )


def require_known_policy(strategy: Strategy, exchange: ExchangeName, place: Placement) -> None:
    """Only a coordinator in a lone server's process has run the script, and knows its classes."""
    apart = place.servers * place.job.replicas > 1 or (place.succession and place.succession.etcd)
    if strategy.name not in BUILT_IN and (apart or exchange != "server"):
        raise UsageError(
            f"{strategy.name} is the script's own strategy, so it must go through one server, "
            "which holds the coordinator too. Leave out --servers, --replicas and --etcd."
        )


def way_to_servers(strategy: Strategy) -> str:
    """A sentence for a user of allreduce who has asked for them."""
    if isinstance(strategy, Background):
        return f" Under {strategy.name}:via=server a worker takes the place of a server."
    return f" For servers, use {strategy.name}:via=server."


def choose_exchange(context: TrainContext, servers: int, remarks: list[str]) -> ExchangeName:
    """The first exchange that the strategy allows and the table does not refuse."""
    context.replica.require_separable()
    refusals = []
    for exchange in context.strategy._exchanges():
        setting = _SERVERS[servers > 1] if exchange == "server" else exchange
        limits = [limit for limit in LIMITS if setting in limit.settings and limit.applies(context)]
        if refusal := next((limit.text for limit in limits if limit.refused), ""):
            refusals.append(refusal)
            continue
        if unfit := _codec_refusal(context, exchange):
            refusals.append(unfit)
            continue
        remarks += [limit.text for limit in limits]
        if exchange == "allreduce" and servers > 1:
            remarks.append(
                f"--servers has no effect on allreduce.{way_to_servers(context.strategy)}"
            )
        return exchange
    raise UsageError(refusals[-1])
