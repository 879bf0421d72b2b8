from contextlib import ExitStack

import pytest
from transport.links import Served, tls_file

from paceline.net.secret import Secret


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture(params=["plain", "tls", "self-signed"])
def served(request, stack, tmp_path):
    file = tls_file(tmp_path / "own.pem") if request.param == "tls" else None
    return Served(stack, Secret(b"the secret of this run", file, request.param == "self-signed"))
