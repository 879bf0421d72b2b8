"""Reading a cluster file. docs/clusters.md describes the format."""

import json
import os
import re
import tomllib
from collections import Counter
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from paceline.cluster.description import Cluster, Machine
from paceline.cluster.table import (
    GROUP_KEYS,
    LINK_KEYS,
    Table,
    read_group,
    read_host,
    read_link,
)
from paceline.errors import UsageError

FORMAT = 1
MOST_WORKERS = 10_000
LARGEST_FILE = 4 << 20

# Python's cost for a long number, and tomllib's for a key of many parts, grows with its square.
_OVERLONG = re.compile(
    r"""\b\w{1000}|(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){16}"""
)


def read_cluster(path: str | os.PathLike[str]) -> Cluster:
    """The cluster that a TOML file describes. Any fault in it is a UsageError that names it."""
    text = _text(Path(path))
    try:
        return _cluster(Table(_toml(text), "the top level"))
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
    except RecursionError:
        raise UsageError(f"{path}: its lists or tables are nested too deeply.") from None


def _text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(LARGEST_FILE + 1)
        if len(data) > LARGEST_FILE:
            raise UsageError(
                f"{path} is larger than {LARGEST_FILE >> 20} MiB, the limit for a cluster file."
            )
        return data.decode(json.detect_encoding(data))  # UTF-8, 16 or 32, with or without a BOM
    except FileNotFoundError:
        raise UsageError(f"there is no cluster file {path}.") from None
    except IsADirectoryError:
        raise UsageError(f"{path} is a folder. Name a cluster file, such as lab.toml.") from None
    except OSError as error:
        raise UsageError(f"cannot read the cluster file {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}: line {line} is not UTF-8. Save the file as UTF-8.") from None


def _toml(text: str) -> dict[str, Any]:
    lines = re.split(r"\r\n?|\n", text.rstrip())
    text = "\n".join(lines)
    if overlong := _OVERLONG.search(text):
        number = text.count("\n", 0, overlong.start()) + 1
        raise UsageError(f"line {number} has a number or a key that is far too long.")
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        # The error has no attribute for the line before Python 3.14.
        found = re.search(r"\(at line (\d+), column \d+\)$", str(error))
        number = int(found[1]) if found else len(lines)
        line = lines[number - 1].strip(" \t")[:1000]
        raise UsageError(
            f"line {number}, {line[:100]!r}, is not valid TOML: {error}.{_remedy(line, error)}"
        ) from None


def _remedy(line: str, error: tomllib.TOMLDecodeError) -> str:
    if "\N{NO-BREAK SPACE}" in line:
        return " Replace its no-break space, \\xa0, with a plain one."
    if re.match(r"\[\s*workers\s*\]", line) and str(error).startswith("Cannot"):
        return " Start each of several groups with [[workers]]."
    if re.search(r"=\s*\[?\s*(?:[\d.]+\s*)?[^\W\d]", line) and not str(error).startswith("Cannot"):
        return ' Words and values with units go in quotes, as in latency = "25ms".'
    return ""


def _cluster(top: Table) -> Cluster:
    # The format comes first: a newer file would otherwise be blamed for its new keys.
    if (version := top.whole("format")) > FORMAT:
        raise UsageError(
            f"the file has format {version}, but this paceline reads format {FORMAT}. "
            "Upgrade paceline."
        )
    for key in top.values:
        if key in GROUP_KEYS:
            homes = "[[workers]] or [server]" if key in LINK_KEYS else "[[workers]]"
            raise UsageError(f"the key {key!r} is at the top level. Move it under {homes}.")
    top.allow(["format", "server", "workers"])
    groups = _groups(top)
    if not groups:
        raise UsageError("there are no workers. Add a [[workers]] table with a count.")
    if (total := sum(group.whole("count") for group in groups)) > MOST_WORKERS:
        raise UsageError(
            f"there are {total:,} workers, but the limit is {MOST_WORKERS:,}. Lower a count."
        )
    workers = _ranked([worker for group in groups for worker in read_group(group)])
    server = _server(top)
    if (host := read_host(server)) and all(worker.host != host for worker in workers):
        raise server.wrong("host", "the host of some workers, or left out")
    return Cluster(workers, read_link(server), host)


def _server(top: Table) -> Table:
    values = top.values.get("server", {})
    if not isinstance(values, dict):
        raise top.wrong("server", "one table, written [server]")
    server = Table(values, "[server]")
    server.allow([*LINK_KEYS, "host"])
    return server


def _groups(top: Table) -> list[Table]:
    """The groups in `[[workers]]`, `[workers]` or `[workers.NAME]` tables."""
    workers = top.values.get("workers", [])
    if isinstance(workers, list) and all(isinstance(group, dict) for group in workers):
        return [_group(group, f"[[workers]] table {n}") for n, group in enumerate(workers, 1)]
    if not isinstance(workers, dict):
        raise top.wrong("workers", "tables, such as [[workers]] with count = 4 below it")
    if not any(_is_group(key, value) for key, value in workers.items()):
        return [_group(workers, "[workers]")]
    for key, value in workers.items():
        if not _is_group(key, value):
            raise UsageError(
                f"[workers] has both named groups and the key {key!r}. "
                "Move the key into each [workers.NAME] table that it applies to."
            )
    return [_group({"name": name, **group}, f"[workers.{name}]") for name, group in workers.items()]


def _is_group(key: str, value: object) -> bool:
    """Whether an entry of `[workers]` is a named group, and not a delay under whatever key."""
    return isinstance(value, dict) and key != "delay" and "distribution" not in value


def _group(values: dict[str, Any], title: str) -> Table:
    name = values.get("name")
    if name and isinstance(name, str) and title.startswith("[["):
        title += f" ({name!r})"
    return Table(values, title)


def _ranked(workers: list[Machine]) -> tuple[Machine, ...]:
    workers = sorted(workers, key=lambda worker: worker.join)  # stable, so ties keep file order
    if workers[0].join > 0:
        raise UsageError(
            f"no worker is there at the start: the first joins at {workers[0].join:g} s. "
            "Leave out join for at least one."
        )
    named = [replace(one, name=one.name or f"worker-{rank}") for rank, one in enumerate(workers)]
    [(name, uses)] = Counter(worker.name for worker in named).most_common(1)
    if uses > 1:
        raise UsageError(f"{uses} workers would be called {name!r}. Give each group its own name.")
    return tuple(named)
