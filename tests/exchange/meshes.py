"""Communicators of one process, on real links over loopback."""

import os
from contextlib import ExitStack, contextmanager
from unittest import mock

from paceline.comm.communicator import Communicator
from paceline.net.mesh import Mesh
from paceline.net.secret import new_secret

PROMPTLY = 20  # seconds, after which a wait counts as a hang


@contextmanager
def meshes(size, secret=None, timeout=PROMPTLY, one_host=False):
    secret = secret or new_secret()
    with ExitStack() as stack:
        made = []
        for number in range(size):
            with mock.patch.dict(os.environ, PACELINE_HOST=str(0 if one_host else number)):
                made.append(Mesh("127.0.0.1", secret, timeout))
            stack.callback(made[-1].close)
        yield made


def communicator_of(mesh, endpoints, generation=1, redial=False, root=None):
    others = [endpoint for endpoint in endpoints if endpoint != mesh.endpoint]
    peers = dict(zip(others, mesh.connect(generation, others, redial), strict=True))
    return Communicator(mesh, [peers.get(each) for each in endpoints], generation, root=root)


def connect(members, **options):
    endpoints = [mesh.endpoint for mesh in members]
    communicators = [communicator_of(mesh, endpoints, **options) for mesh in members]
    assert [each.connected().result(PROMPTLY) for each in communicators] == [{}] * len(members)
    return communicators
