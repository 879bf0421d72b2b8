"""The core does no I/O, so that any driver can replay a run."""

import ast
from pathlib import Path

from paceline import coordinator, strategies

FORBIDDEN = {
    *("socket", "select", "selectors", "asyncio", "os", "subprocess"),
    *("time", "datetime", "threading", "multiprocessing", "torch", "numpy"),
}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module


def test_the_core_imports_no_socket_clock_thread_or_torch():
    folders = [Path(package.__file__).parent for package in (coordinator, strategies)]
    paths = [p for folder in folders for p in folder.rglob("*.py")]
    modules = {module for path in paths for module in imports_of(path)}
    assert "msgspec" in modules
    assert not {module.split(".")[0] for module in modules} & FORBIDDEN
    own = {module.split(".")[1] for module in modules if module.startswith("paceline.")}
    assert own == {"coordinator", "strategies", "errors"} and "paceline" not in modules
