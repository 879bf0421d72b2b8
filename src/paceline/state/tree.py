"""Nested state without pickle: a skeleton of plain data, and the memory of its leaves.

A skeleton is valid as MessagePack and as strict JSON. Checkpoints hold skeletons, so a kind of
node may be added, but none may change. They also hold the `digest` of a dataset's indices.
"""

import hashlib
import math
import re
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import PosixPath, PurePath
from typing import Any

import msgspec
import numpy as np
import torch
import xxhash
from torch import Tensor

from paceline.coordinator.messages import Blob
from paceline.errors import ProtocolError, UsageError
from paceline.state.devices import current_gpu, on_gpu
from paceline.state.layout import bytes_of, flattened
from paceline.state.stored import CHUNK, Slice, Spool, Stored, read_into

Leaf = Tensor | Stored | np.ndarray
Place = tuple[object, ...]  # the tree's name, then the keys that lead to a node
Put = Callable[[Leaf, Place], Any]  # takes a leaf, and gives the skeleton a name for it
Take = Callable[[Any], Any]  # the bytes of the leaf of that name: slices, or a tensor to keep

DAMAGE = (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)

_DEEPEST = 100
_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, Any] = {"Counter": Counter, "OrderedDict": OrderedDict, "dict": dict}
_COMPRESSED = {"csr": torch.sparse_csr, "csc": torch.sparse_csc}
_DTYPES = {name: kind for name, kind in vars(torch).items() if isinstance(kind, torch.dtype)}
_ARRAY_DTYPE = re.compile(r"[<>|][biufcSU][1-9][0-9]{0,8}")
_SURROGATE = re.compile("[\ud800-\udfff]")


def encode(tree: object, name: str = "the state") -> Blob:
    """Raises `UsageError`, naming the place, for anything but plain data, arrays and tensors."""
    return list(map(bytes, slices_of(tree, name)))


def slices_of(tree: object, name: str = "the state") -> Iterator[bytes | memoryview]:
    """A blob that is never whole. The tree must not change until the last slice has been used."""
    leaves: list[Leaf] = []
    count = 0

    def put(leaf: Leaf, place: Place) -> int | list[int]:
        nonlocal count
        first, count = count, count + (-(-leaf.nbytes // CHUNK) or 1)
        leaves.append(leaf)
        return first if count == first + 1 else list(range(first, count))

    yield msgspec.msgpack.encode(skeleton(tree, name, put))
    for memory in map(memory_of, leaves):
        yield from (memory[start : start + CHUNK] for start in range(0, len(memory) or 1, CHUNK))


def spooled(tree: object, spool: Spool | None = None) -> Any:
    """A copy in a temporary file, with a `Stored` for each dense tensor."""
    return decode(list(map((spool or Spool()).keep, slices_of(tree))), lazy=True)


def require_encodable(tree: object, name: str) -> None:
    skeleton(tree, name, _numbering([]))


def encodable(tree: object) -> bool:
    try:
        require_encodable(tree, "")
    except UsageError:
        return False
    return True


def digest(tree: object, stored: bool = False) -> str:
    """Equal for equal contents. Objects that cannot be encoded count by their type alone.

    One that checkpoints have `stored` is SHA-256. The rest are XXH3, which is several times faster.
    """
    leaves: list[Leaf] = []
    algorithm: Any = hashlib.sha256 if stored else xxhash.xxh3_128
    hasher = algorithm(msgspec.msgpack.encode(_skeleton(tree, _numbering(leaves), (), True)))
    for leaf in leaves:
        hasher.update(memory_of(leaf))
    return str(hasher.hexdigest()[:24])


def decode(blob: Sequence[Slice], lazy: bool = False) -> Any:
    """Tensors come back on the CPU, or on the GPU if they left one and there is one here.

    If it is `lazy`, each dense one is a `Stored`, and takes no memory until it is put in place.
    """
    slices = dict(enumerate(blob[1:]))

    def take(leaf: Any) -> list[Slice]:
        return list(map(slices.pop, leaf if isinstance(leaf, list) else [leaf]))

    try:
        bones = msgspec.msgpack.decode(_joined(blob[:1]))
        return unflatten(bones, take, bool(current_gpu()), lazy)
    except torch.OutOfMemoryError:
        raise
    except (msgspec.DecodeError, *DAMAGE) as error:
        raise ProtocolError(f"encoded state is damaged: {error}") from None


def pack(tree: object, name: str = "the state") -> bytes:
    """As one string of bytes."""
    return msgspec.msgpack.encode(encode(tree, name))


def unpack(data: bytes | memoryview) -> Any:
    return decode(msgspec.msgpack.decode(data))


def skeleton(tree: object, name: str, put: Put) -> Any:
    """The leaves are not copied. Raises as `encode` does."""
    try:
        return _skeleton(tree, put, (name,), False)
    except RecursionError:
        raise UsageError(
            f"{name} contains itself, or is nested more than {_DEEPEST} deep, so it cannot travel "
            "between processes."
        ) from None


def unflatten(bones: Any, take: Take, gpu: bool, lazy: bool = False) -> Any:
    """The tree of a skeleton, in memory of its own. Raises one of `DAMAGE` if that is malformed.

    No number in a skeleton sizes an allocation. So if `take` gives each leaf only once, the tree
    is in proportion to the input.
    """

    def child(node: Any, kind: Any = object) -> Any:
        if not isinstance(value := unflatten(node, take, gpu, lazy and kind is not Tensor), kind):
            raise ValueError(f"a {type(value).__name__} is out of place")
        return value

    match bones:
        case None | bool() | int() | float() | str():
            return bones
        case ["int", str(text)]:
            return int(text, 16)
        case ["float", "inf" | "-inf" | "nan" as text]:
            return float(text)
        case ["str", str(text)]:
            return bytes.fromhex(text).decode(errors="surrogatepass")
        case ["bytes", leaf]:
            return bytes(_joined(take(leaf)))
        case ["complex", real, imaginary]:
            return complex(child(real, float), child(imaginary, float))
        case ["range", start, stop, step]:
            return range(child(start, int), child(stop, int), child(step, int))
        case ["tensor", leaf, str(name), list(shape), bool(left_gpu)] if not name.startswith("q"):
            data = _sized(take(leaf), shape, _DTYPES[name].itemsize)
            if isinstance(data, Tensor):
                whole = data.view(_DTYPES[name]).view(shape).data
                return whole.to(current_gpu()) if left_gpu and gpu else whole
            stored = Stored(_DTYPES[name], torch.Size(shape), data, left_gpu)
            return stored if lazy else stored.load(None if gpu else torch.device("cpu"))
        case ["sparse", indices, values, list(shape)]:
            indices, values = child(indices, Tensor), child(values, Tensor)
            return torch.sparse_coo_tensor(indices, values, shape, check_invariants=True)
        case ["csr" | "csc" as layout, starts, indices, values, list(shape)]:
            starts, indices, values = (child(part, Tensor) for part in (starts, indices, values))
            return torch.sparse_compressed_tensor(
                starts,
                indices,
                values,
                shape,
                layout=_COMPRESSED[layout],
                device=values.device,
                check_invariants=True,
            )
        case ["array", leaf, str(name), list(shape), bool(scalar)] if _ARRAY_DTYPE.fullmatch(name):
            content = _joined(_sized(take(leaf), shape, np.dtype(name).itemsize))
            array = np.frombuffer(content, name).reshape(shape).copy()
            if (
                array.dtype.kind == "U"
                and (np.frombuffer(content, f"{name[0]}u4") > 0x10FFFF).any()
            ):
                raise ValueError("an array of text is not Unicode")
            return array[()] if scalar else array
        case ["deque", items, longest]:
            return deque(child(items, list), longest)
        case ["dtype", str(name)]:
            return _DTYPES[name]
        case ["device", str(name)]:
            return torch.device(name)
        case ["path", name]:
            return PosixPath(child(name, str))
        case [str(kind), list(pairs)] if kind in _MAPPINGS:
            return _MAPPINGS[kind]({child(key): child(value) for key, value in pairs})
        case [str(kind), list(items)] if kind in _SEQUENCES:
            return _SEQUENCES[kind](map(child, items))
    raise ValueError(f"unknown node {bones!r:.60}")


def _skeleton(node: Any, put: Put, place: Place, lenient: bool) -> Any:
    def child(value: Any, *key: object) -> Any:
        return _skeleton(value, put, place + key, lenient)

    if len(place) > _DEEPEST + 1 and not lenient:
        raise RecursionError
    if node is None or type(node) is bool:
        return node
    if type(node) is int:
        return node if abs(node) < 2**63 else ["int", hex(node)]
    if type(node) is float:
        return node if math.isfinite(node) else ["float", repr(node)]
    if type(node) is str:  # a file's name may hold surrogates, which UTF-8 refuses
        whole = node.isascii() or not _SURROGATE.search(node)
        return node if whole else ["str", node.encode(errors="surrogatepass").hex()]
    if type(node) is bytes:
        return ["bytes", put(np.frombuffer(node, np.uint8), place)]
    if type(node) is complex:
        return ["complex", child(node.real), child(node.imag)]
    if type(node) is range:
        return ["range", child(node.start), child(node.stop), child(node.step)]
    if isinstance(node, Stored):
        return ["tensor", put(node, place), _name(node.dtype), list(node.shape), node.on_gpu]
    if isinstance(node, Tensor) and not (node.is_meta or node.is_quantized or node.is_nested):
        shape = list(node.shape)
        if node.layout == torch.strided:
            return ["tensor", put(node, place), _name(node.dtype), shape, on_gpu(node)]
        if node.is_sparse:
            node = node.coalesce()
            parts = child(node.indices(), "indices"), child(node.values(), "values")
            return ["sparse", *parts, shape]
        if node.layout in _COMPRESSED.values():
            named = zip(_compressed(node), ("starts", "indices", "values"), strict=True)
            layout = str(node.layout).removeprefix("torch.sparse_")
            return [layout, *(child(part, name) for part, name in named), shape]
    if isinstance(node, np.ndarray | np.generic) and np.asarray(node).dtype.kind in "biufcSU":
        array = np.asarray(node)
        scalar = isinstance(node, np.generic)
        return ["array", put(array, place), array.dtype.str, list(array.shape), scalar]
    if isinstance(node, Mapping):
        kind = next((name for name, base in _MAPPINGS.items() if isinstance(node, base)), "dict")
        return [kind, [[child(key), child(value, key)] for key, value in node.items()]]
    if isinstance(node, deque):
        return ["deque", child(list(node)), node.maxlen]
    if lenient and isinstance(node, set | frozenset):  # equal sets may differ in their order
        return ["set", sorted(map(digest, node))]
    for kind, base in _SEQUENCES.items():
        if isinstance(node, base):
            return [kind, [child(value, index) for index, value in enumerate(node)]]
    if isinstance(node, torch.dtype):
        return ["dtype", _name(node)]
    if isinstance(node, torch.device | PurePath):
        return ["device" if isinstance(node, torch.device) else "path", child(str(node))]
    if lenient:
        return ["object", type(node).__name__]
    path = str(place[0]) + "".join(f"[{key!r}]" for key in place[1:])
    raise UsageError(
        f"{path} is a {type(node).__name__}, which cannot travel between processes. Use numbers, "
        "strings, lists, dicts, arrays and tensors."
    )


def _compressed(matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """With its indices in order, as a reader demands and some of torch's products neglect."""
    loose = matrix.detach().to_sparse_coo()
    loose = torch.sparse_coo_tensor(
        loose._indices(), loose._values(), loose.shape, check_invariants=False
    )
    matrix = loose.coalesce().to_sparse(layout=matrix.layout)
    if matrix.layout == torch.sparse_csr:
        return matrix.crow_indices(), matrix.col_indices(), matrix.values()
    return matrix.ccol_indices(), matrix.row_indices(), matrix.values()


def _numbering(leaves: list[Leaf]) -> Put:
    def put(leaf: Leaf, place: Place) -> int:
        leaves.append(leaf)
        return len(leaves) - 1

    return put


def memory_of(leaf: Leaf) -> memoryview:
    if isinstance(leaf, Tensor | Stored):
        return flat_bytes(leaf).numpy().data
    return np.ascontiguousarray(leaf).reshape(-1).view(np.uint8).data


def flat_bytes(leaf: Leaf) -> Tensor:
    """On the CPU, and without a copy if it can be."""
    if isinstance(leaf, Stored):
        leaf = leaf.load(torch.device("cpu"))
    if isinstance(leaf, Tensor):
        dense = leaf.detach().cpu().resolve_conj().resolve_neg().contiguous()
        return flattened(dense).view(torch.uint8)
    return torch.from_numpy(np.frombuffer(memory_of(leaf), np.uint8).copy())


def _joined(slices: Sequence[Slice] | Tensor) -> bytearray:
    if isinstance(slices, Tensor):
        return bytearray(bytes_of(slices))
    data = bytearray(sum(map(len, slices)))
    read_into(slices, memoryview(data))
    return data


def _sized(data: Any, shape: list[Any], itemsize: int) -> Any:
    if len(shape) > 64 or not all(type(size) is int and size >= 0 for size in shape):
        raise ValueError(f"{shape!r:.60} is not a shape")
    size = len(data) if isinstance(data, Tensor) else sum(map(len, data))
    if math.prod(shape) * itemsize != size:
        raise ValueError(f"{size} bytes are not {shape} elements of {itemsize}")
    return data


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
