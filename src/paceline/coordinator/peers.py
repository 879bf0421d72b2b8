"""What the coordinator and workers say to each other when workers gossip.

    Listening, Peers                    when a pass opens, and when a joiner steps in
    Contribution, Update, Applied       for each push, with its own worker alone
    Gather, Gathered                    when it closes: with the root, and then with the rest

Every worker hears `Gone` for each loss, which ends any wait for that peer.
"""

from paceline.coordinator.messages import Message


class Listening(Message):
    """The worker's model for this pass can be read at its endpoint."""

    endpoint: tuple[str, int]


class PeerList(Message):
    endpoints: dict[int, tuple[str, int]]
    passes: int  # that have been opened, this one included
    lives: dict[int, int]


class Gather(Message):
    """The root is to average all models, or another worker to fetch that mean from it."""

    attempt: int
    root: int


class Gathered(Message):
    attempt: int
