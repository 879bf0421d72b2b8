"""How a recipe fails: with a message that names the cause and the fix, and no traceback."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from paceline.errors import PacelineError


class DataError(PacelineError):
    """A data set is missing, damaged or cannot be fetched."""


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Turn an error that paceline raised on purpose into one line and exit status 1."""
    try:
        yield
    except PacelineError as error:
        print(f"error: {error}", file=sys.stderr)
        raise SystemExit(1) from None
