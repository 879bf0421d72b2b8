"""The actor that holds a booking's resources and, as a program, the agent that it runs.

The agent is a process of its own because Ray kills an actor's children. Were the fork server one of
them, nothing would be left to end what the script has started.
"""

import os
import subprocess
import sys

import msgspec

from paceline.errors import PacelineError
from paceline.launcher.agent import lend
from paceline.launcher.fork_server import bind_to
from paceline.launcher.ray.messages import Invitation
from paceline.net.head_server_messages import Shutdown
from paceline.net.secret import Secret, new_secret
from paceline.net.shared import host_name


class Room:
    def node(self) -> tuple[str, str]:
        """Its id, and its name."""
        import ray  # the agent has no need of it

        return ray.get_runtime_context().get_node_id(), host_name()

    def lend(self, invitation: bytes, server: bool) -> Shutdown:
        """Ray stores the arguments of an actor's constructor, but not those of its methods."""
        import ray

        role = "server" if server else "worker"
        hidden = {} if ray.get_gpu_ids() else {"CUDA_VISIBLE_DEVICES": ""}  # they are others'
        agent = subprocess.run(
            [sys.executable, "-P", "-m", __name__, role, str(os.getpid())],
            input=invitation,
            stdout=subprocess.PIPE,
            env=os.environ | hidden,
        )
        if agent.returncode:
            return Shutdown(1, f"its agent has ended with status {agent.returncode}")
        return msgspec.json.decode(agent.stdout.splitlines()[-1], type=Shutdown)


def main() -> None:
    bind_to(int(sys.argv[2]))
    server = sys.argv[1] == "server"
    invitation = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=Invitation)
    try:
        tls = None
        if invitation.tls:  # a node may keep its own certificate elsewhere
            os.environ.setdefault("PACELINE_TLS", invitation.tls)
            tls = new_secret().tls
        end = lend(
            invitation.head_server, Secret(invitation.key, tls), int(not server), int(server)
        )
    except PacelineError as error:
        end = Shutdown(1, str(error))
    print(f"\n{msgspec.json.encode(end).decode()}")


if __name__ == "__main__":
    main()
