"""How errors are put into words."""

import os
import pwd

import pytest

from paceline.cache import cache_folder
from paceline.errors import UsageError, headline


def test_a_headline_is_the_error_and_not_its_note():
    error = ValueError("two\nlines")
    error.add_note("in batch 3")
    assert headline(error) == "ValueError: two\nlines"
    assert headline(SyntaxError("bad", ("a.py", 1, 1, "x y"))) == "SyntaxError: bad"


def test_a_headline_can_be_sent_whatever_a_file_is_called():
    error = ValueError(os.fsdecode(b"caf\xe9.png"))
    assert headline(error).encode() == rb"ValueError: caf\udce9.png"


def test_a_user_without_a_home_is_told_how_to_get_a_cache(monkeypatch):
    monkeypatch.delenv("HOME", raising=False)
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    with pytest.raises(UsageError, match="Set XDG_CACHE_HOME"):
        cache_folder("timings")
