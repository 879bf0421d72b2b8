"""Getting the kernels ready, and running them with their bounds checked."""

import hashlib
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import numba
import pytest

from paceline.codecs import as_codec, kernels

from .rows import AWKWARD, ROWS, sent

MODULE = """
from paceline.codecs.kernels.jit import INT, kernel

@kernel(INT)
def double(number):
    return 2 * number
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Imports a module with one kernel, as a new process would."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    (tmp_path / "doubling.py").write_text(MODULE)
    found = importlib.util.spec_from_file_location("doubling", tmp_path / "doubling.py")

    def load():
        monkeypatch.setitem(sys.modules, "doubling", importlib.util.module_from_spec(found))
        found.loader.exec_module(sys.modules["doubling"])
        return sys.modules["doubling"].double

    return load


def test_a_kernel_comes_from_the_cache_unless_that_is_damaged(load, tmp_path):
    assert not load().stats.cache_hits
    assert load().stats.cache_hits
    for path in tmp_path.glob("__pycache__/*.nb?"):
        path.write_bytes(b"")
    assert load()(21) == 42


def test_a_kernel_compiles_where_nothing_can_be_written(load, tmp_path, monkeypatch):
    (tmp_path / "__pycache__").touch()  # unlike permissions, a file stops root too
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "__pycache__"))
    double = load()
    assert double(21) == 42
    assert double.stats.cache_path is None


@pytest.mark.parametrize("text", ROWS)
def test_nothing_is_left_to_compile_after_compile_for(text, monkeypatch):
    families, load, codec = [], kernels._load, as_codec(text)
    monkeypatch.setattr(kernels, "_load", lambda name: families.append(name) or load(name))
    kernels.compile_for(codec)
    ready = set(families)
    for gradient in AWKWARD.values():
        sent(codec._encoder(gradient, 0), gradient)
        sent(codec._reply_encoder(gradient, 0, 2), gradient)
    assert set(families) == ready


def test_no_index_is_out_of_bounds(pytestconfig, tmp_path):
    # numba's cache knows neither whether checks were on, nor when another file has changed.
    sources = b"".join(map(Path.read_bytes, sorted(Path(kernels.__file__).parent.glob("*.py"))))
    cache = pytestconfig.cache.mkdir("checked") if hasattr(pytestconfig, "cache") else tmp_path
    folder = cache / hashlib.sha256(sources).hexdigest()[:16]
    chosen = "kernels and (damage or awkward or diverged or gaps or sample or finest or 1bit_sends)"
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-xq", "-pno:cacheprovider", "-k", chosen, "."],
        cwd=Path(__file__).parent,
        env=os.environ | {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(folder)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
