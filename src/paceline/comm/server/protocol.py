"""A server's messages at barriers, in pauses and as a new replica. It has no socket or tensor."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from paceline.comm.server.shard import Shard
from paceline.coordinator import messages as m
from paceline.coordinator.pauses import Pause, Paused, Restore, Save
from paceline.errors import headline


class ServerProtocol(ABC):
    """The log and the workers' messages go to the shard. A subclass has the training state."""

    def __init__(
        self,
        address: int,
        shard: Shard,
        shards: int,
        digests: dict[str, str],
        tell: Callable[[m.Message], None],
        frozen: str = "",
    ) -> None:
        self.dismissed = False
        self.from_worker = shard.from_worker
        self._address, self._shard, self._shards = address, shard, shards
        self._number = 0  # of its shard
        self._arrival = m.Arrive("join", digests, frozen=frozen)
        self._tell = tell

    def work(self) -> None:
        self._shard.work()

    def from_coordinator(self, message: m.Message) -> None:
        if isinstance(message, m.Parts | Pause | Save | m.Copy):
            self._shard.work()  # they come after the log so far
        match message:
            case m.Welcome(server_infos):
                self._hold(next(s.shard for s in server_infos if s.address == self._address))
                self._tell(self._arrival)
            case m.Parts(parts):
                self._load(parts)
                self._shard.reload(edited="model" in parts)
            case Pause():
                self._tell(self._paused())
            case Save(token):
                self._save(token)
            case Restore():
                self._restore()
            case m.Copy():
                self._donate()
            case m.Inherit(number, state):
                self._inherit(number, state)
                self._tell(m.Inherited())
            case m.Dismiss():
                self.dismissed = True
            case _:
                self._shard.from_coordinator(message)

    def _hold(self, number: int) -> None:
        self._number = number
        self._shard.hold(number, self._shards)

    def _donate(self) -> None:
        """This may be the shard's last replica, so a failure is only the newcomer's."""
        try:
            self._tell(m.Copied(self._copy()))
            return
        except Exception as error:
            failure = headline(error)
        self._tell(m.Copied([], failure))  # the traceback has let go of the copy's memory

    @abstractmethod
    def _load(self, parts: dict[str, m.Blob]) -> None:
        """Take over what the main worker's script has edited."""

    @abstractmethod
    def _paused(self) -> Paused: ...

    @abstractmethod
    def _save(self, token: str) -> None:
        """Copy its section of a checkpoint, and begin to write that."""

    @abstractmethod
    def _restore(self) -> None:
        """Load the checkpoint that the run resumes from."""

    @abstractmethod
    def _copy(self) -> m.Blob:
        """All that a new replica needs for `_inherit`."""

    @abstractmethod
    def _inherit(self, number: int, state: m.Blob) -> None: ...
