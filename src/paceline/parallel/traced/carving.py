"""Cuts a marked trace into layers, each a generated function.

The operations keep their order. Those between two marked modules join the earlier layer as far as
they need its results and no other branch's, and the later one from there on. Layers are merged
where a cut would lose a write: when one writes to memory that another knows by a different name.

`torch.distributed.pipelining` cannot do this in torch 2.13. Its `pipeline()` takes no dynamic
shapes, so a smaller last batch fails. Its private `Pipe._from_traced` takes them, but silently
drops a stage's write to a view of an earlier stage's value, keeps updating a buffer that the script
has rebound, and raises at a marker within `torch.no_grad()`.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.export.graph_signature import InputKind
from torch.fx import Node

from paceline.errors import UsageError
from paceline.parallel.graph import Layer, Values
from paceline.parallel.traced.export import FIX, ROOT, Exported

aten = torch.ops.aten

_MARKER = torch.ops.pippy._pipe_split.default
_REGIONS: dict[str, tuple[int, Callable[..., Any]]] = {  # the number of settings, and their use
    "wrap_with_set_grad_enabled": (1, torch.set_grad_enabled),
    "wrap_with_autocast": (4, torch.autocast),
}
_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)
_UNDECLARED = ("running_mean", "running_var")  # arguments that the norms write, without saying so


class Carved(NamedTuple):
    layers: tuple[Layer, ...]
    inputs: tuple[int, ...]  # the tensors, and then the sizes
    sizes: list[tuple[int, int]]  # of which tensor, along which dim
    outputs: tuple[int, ...]
    places: Sequence[Callable[[Sequence[Any]], Any]]  # each takes one result from the outputs


class _State(NamedTuple):
    """What the trace reads of the model."""

    kind: InputKind
    name: str
    read: Callable[[], Any]


def carve(model: nn.Module, exported: Exported) -> Carved:
    return _Carver(model, exported).carved()


class _Carver:
    def __init__(self, model: nn.Module, exported: Exported) -> None:
        self._calls = exported.calls or ["model"]
        self._graph = fx.Graph()
        self._state: dict[Node, _State] = {}
        self._tensors: list[Node] = []
        self._sizes: dict[tuple[int, int], Node] = {}
        self._arithmetic: set[Node] = set()  # on those sizes. Each layer does what it needs of it
        self._steps: list[Node] = []
        self._regions: dict[Node, tuple[Callable[[], Any], ...]] = {}
        program = exported.program
        names = {id(t): name for name, t in (*model.named_parameters(), *model.named_buffers())}
        given = []
        for spec, old in zip(
            program.graph_signature.input_specs,
            program.graph.find_nodes(op="placeholder"),
            strict=True,
        ):
            given.append(node := self._graph.placeholder(old.name))
            node.meta["val"] = old.meta.get("val")
            if spec.kind == InputKind.USER_INPUT:
                self._tensors.append(node)
            else:
                constant = program.constants.get(spec.target or "")
                self._state[node] = _state(model, names, spec.kind, spec.target or "", constant)
        self._results = [
            self._add(aten.clone.default, (result,), {}) if result in self._state else result
            for result in self._inline(program.graph_module, given, ())
        ]

    def carved(self) -> Carved:
        places = self._places()
        written = self._keep_writes(places)
        groups: dict[int, list[Node]] = {place: [] for place in sorted(set(self._merged))}
        for node, place in places.items():
            groups[self._merged[place]].append(node)
        home = {node: place for place, nodes in groups.items() for node in nodes}
        results = [result for result in dict.fromkeys(self._results) if isinstance(result, Node)]
        if extra := [result for result in results if result in self._arithmetic]:
            groups[max(groups)] += extra
        inputs = [*self._tensors, *self._sizes.values()]
        numbers = {node: number for number, node in enumerate(inputs)}
        layers = []
        for place, nodes in groups.items():
            outputs = [
                node
                for node in nodes
                if node in results or any(home.get(user, place) != place for user in node.users)
            ]
            numbers |= {node: len(numbers) + index for index, node in enumerate(outputs)}
            layers.append(self._layer(self._calls[place], nodes, outputs, numbers, written))
        takers = [
            operator.itemgetter(results.index(r)) if isinstance(r, Node) else partial(_first, r)
            for r in self._results
        ]
        ends = tuple(numbers[result] for result in results)
        return Carved(tuple(layers), tuple(range(len(inputs))), list(self._sizes), ends, takers)

    def _inline(self, module: Any, given: Sequence[Any], regions: tuple[Any, ...]) -> Any:
        """Copy its steps. Those under no_grad or autocast come one by one, so that cuts fit in."""
        known = dict(zip(module.graph.find_nodes(op="placeholder"), given, strict=True))
        for old in module.graph.nodes:
            args: Any = fx.map_arg(old.args, known.__getitem__)
            kwargs = fx.map_arg(old.kwargs, known.__getitem__)
            if old.op == "output":
                return args[0]
            if old.op == "get_attr":
                known[old] = operator.attrgetter(old.target)(module)
            elif old.op == "placeholder" or old.target is aten._assert_tensor_metadata.default:
                continue
            elif region := _REGIONS.get(old.target.__name__):
                count, context = region
                inner = (*regions, partial(context, *args[:count]))
                known[old] = self._inline(args[count], args[count + 1 :], inner)
            elif old.target is operator.getitem and not isinstance(args[0], Node):
                known[old] = args[0][args[1]]
            elif old.target is aten.sym_size.int and args[0] in self._tensors:
                key = self._tensors.index(args[0]), args[1]
                known[old] = self._sizes.setdefault(key, self._graph.placeholder(old.name))
            else:
                args = fx.node.map_aggregate(args, self._held)
                known[old] = node = self._add(old.target, args, kwargs, old.meta.get("val"))
                self._regions[node] = regions
                if args and args[0] in self._state and _in_place(node):
                    known[old] = args[0]  # it is still the model's, and not a value to hand on

    def _held(self, argument: Any) -> Any:
        """A branch of `torch.cond`, say, which generated code cannot spell."""
        if not isinstance(argument, nn.Module):
            return argument
        node = self._graph.placeholder("branch")
        self._state[node] = _State(InputKind.CUSTOM_OBJ, "", lambda: argument)
        return node

    def _add(self, target: Any, args: Any, kwargs: Any, value: Any = None) -> Node:
        node = self._graph.call_function(target, tuple(args), dict(kwargs))
        node.meta["val"] = value
        if isinstance(value, _SYMBOLS) and all(
            source in self._arithmetic or source in self._sizes.values()
            for source in node.all_input_nodes
        ):
            self._arithmetic.add(node)
        else:
            self._steps.append(node)
        return node

    def _places(self) -> dict[Node, int]:
        """For each step in order, the index of its call."""
        runs: list[list[Node]] = [[]]  # before the first call, within it, after it, and so on
        for node in self._steps:
            if node.target is _MARKER:
                runs.append([])
            else:
                runs[-1].append(node)
        last = len(self._calls) - 1
        places = dict.fromkeys(runs[0], 0)
        lineage: list[set[int]] = []  # for each call, itself and those that it depends on

        def sources(node: Node) -> set[int]:
            return {places[source] for source in node.all_input_nodes if source in places}

        for place, (body, glue) in enumerate(zip(runs[1::2], runs[2::2], strict=True)):
            places |= dict.fromkeys(body, place)
            read = {each for node in places if places[node] == place for each in sources(node)}
            lineage.append({place}.union(*(lineage[each] for each in read - {place})))
            fed, end = set(body), 0
            for index, node in enumerate(glue):
                if not sources(node) <= lineage[place]:  # one branch need not wait for another
                    break
                if not fed.isdisjoint(node.all_input_nodes):
                    fed.add(node)
                    end = index + 1
            places |= {node: min(place + (i >= end), last) for i, node in enumerate(glue)}
        return places

    def _keep_writes(self, places: dict[Node, int]) -> set[Node]:
        """Merge calls, so that no write is lost at a cut. Returns the memory that is written."""
        self._merged = list(range(len(self._calls)))
        order = {node: index for index, node in enumerate(places)}
        roots: dict[Node, Node] = {}
        aliases: dict[Node, list[Node]] = defaultdict(list)
        writes: dict[Node, list[Node]] = defaultdict(list)
        for node in (*self._tensors, *self._state, *places):
            source = _viewed(node)
            roots[node] = roots.get(source, node) if source else node
            aliases[roots[node]].append(node)
            for target in _written(node):
                writes[roots[target]].append(node)

        def merge(nodes: list[Node]) -> None:
            spanned = [places[node] for node in nodes]
            first, last = self._merged[min(spanned)], self._merged[max(spanned)]
            self._merged = [first if first <= each <= last else each for each in self._merged]

        def read_after(node: Node, write: Node) -> bool:
            return node in self._results or any(order[user] > order[write] for user in node.users)

        for root, steps in writes.items():
            users = [user for alias in aliases[root] for user in alias.users]
            if root in self._state:
                if (state := self._state[root]).kind == InputKind.CONSTANT_TENSOR:
                    raise UsageError(
                        f"the model's forward writes to {state.name}, a tensor that is not a "
                        f"buffer, so the processes would differ. Use register_buffer. {FIX}"
                    )
                merge(users)
                continue
            for write in steps:
                stale = [a for a in aliases[root] if order.get(a, -1) < order[write]]
                if any(read_after(alias, write) for alias in stale):
                    merge([root, write] if root in places else users)
        for node in places:
            later = (order[write] > order[node] for write in writes.get(roots[node], ()))
            if node.target is aten.view.default and not any(later):
                node.target = aten.reshape.default  # a value that has travelled has other strides
            elif node.target is aten.as_strided.default and roots[node] in places:
                merge([roots[node], node])
        return set(writes)

    def _layer(
        self,
        name: str,
        nodes: list[Node],
        outputs: list[Node],
        numbers: dict[Node, int],
        written: set[Node],
    ) -> Layer:
        graph = fx.Graph()
        values, reads = graph.placeholder("values"), graph.placeholder("state")
        known: dict[Node, Node] = {}
        inputs: list[int] = []
        used: list[Node] = []

        def copy(old: Node) -> Node:
            args, kwargs = fx.map_arg((old.args, old.kwargs), fetch)
            target: Any = old.target
            if regions := self._regions.get(old):
                target = _within(regions, target)
            return graph.call_function(target, tuple(args), dict(kwargs))

        def fetch(old: Node) -> Node:
            if old in known:
                return known[old]
            if old in self._arithmetic:
                known[old] = copy(old)
            elif old in self._state:
                known[old] = graph.call_function(operator.getitem, (reads, len(used)))
                used.append(old)
            else:
                known[old] = graph.call_function(operator.getitem, (values, len(inputs)))
                inputs.append(numbers[old])
            return known[old]

        for node in nodes:
            known[node] = copy(node)
        graph.output(tuple(known[node] for node in outputs))
        forward = fx.GraphModule(nn.Module(), graph).forward
        readers = [self._state[node].read for node in used]

        def function(*given: Any) -> Values:
            results: Values = forward(given, [read() for read in readers])
            return results

        def named(kind: InputKind, among: list[Node]) -> tuple[str, ...]:
            states = (self._state[node] for node in among)
            return tuple(dict.fromkeys(state.name for state in states if state.kind == kind))

        parameters = named(InputKind.PARAMETER, used)
        buffers = named(InputKind.BUFFER, [node for node in used if node in written])
        ends = tuple(numbers[node] for node in outputs)
        return Layer(name, tuple(inputs), ends, parameters, buffers, function)


def _state(
    model: nn.Module, names: dict[int, str], kind: InputKind, target: str, constant: Any
) -> _State:
    path = target.removeprefix(ROOT)
    owner, _, name = path.rpartition(".")
    try:
        read = partial(getattr, model.get_submodule(owner), name)
        if kind in (InputKind.PARAMETER, InputKind.BUFFER):
            return _State(kind, names[id(read())], read)
        if read() is constant:
            return _State(kind, path, read)
    except AttributeError:
        pass
    return _State(kind, path, lambda: constant)


def _first(value: Any, _: object) -> Any:
    return value


def _within(regions: Sequence[Callable[[], Any]], target: Any) -> Callable[..., Any]:
    def within(*args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            for region in regions:
                stack.enter_context(region())
            return target(*args, **kwargs)

    return within


def _written(node: Node) -> Iterator[Node]:
    schema = getattr(node.target, "_schema", None)
    for index, argument in enumerate(schema.arguments if schema else ()):
        if (argument.alias_info and argument.alias_info.is_write) or argument.name in _UNDECLARED:
            value = node.args[index] if index < len(node.args) else node.kwargs.get(argument.name)
            listed = value if isinstance(value, list | tuple) else [value]
            yield from (each for each in listed if isinstance(each, Node))


def _in_place(node: Node) -> bool:
    """Whether it writes to its first argument, and returns that."""
    schema = getattr(node.target, "_schema", None)
    alias = schema.returns[0].alias_info if schema and len(schema.returns) == 1 else None
    return bool(alias and alias.is_write) and next(_written(node), None) is node.args[0]


def _viewed(node: Node) -> Node | None:
    """The value whose memory it may share."""
    source = node.kwargs.get("out", node.args[0] if node.args else None)
    if not isinstance(source, Node) or node.target is aten.lift_fresh_copy.default:
        return None
    schema = getattr(node.target, "_schema", None)
    if node.target is operator.getitem or (schema and any(r.alias_info for r in schema.returns)):
        return source
    pair: Any = node.meta["val"], source.meta.get("val")  # dropout may return its input
    dense = all(isinstance(each, Tensor) and each.layout == torch.strided for each in pair)
    return source if dense and pair[0].untyped_storage() is pair[1].untyped_storage() else None
